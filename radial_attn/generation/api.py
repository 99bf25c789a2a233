"""`generate` and `generate_batch`: check everything, load once, then make each video."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from radial_attn import __version__
from radial_attn.adapters.diffusers.api import Handle, apply, parallelize
from radial_attn.errors import InputError, one_line
from radial_attn.generation.failures import explain
from radial_attn.generation.loading.modular import is_modular
from radial_attn.generation.options import Options, of_type
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.job import Job, make_job
from radial_attn.generation.run.batch import BatchItem, batch_items
from radial_attn.generation.run.kernel_building import building_kernels
from radial_attn.generation.run.pipeline import load_pipeline
from radial_attn.generation.run.pixel_watch import PixelWatch
from radial_attn.generation.run.render import render
from radial_attn.generation.run.stopwatch import Seconds
from radial_attn.generation.run.truncation import saying_what_is_cut
from radial_attn.io.files import check_no_overlap, check_writable, make_folder, output_path
from radial_attn.io.prompts import Prompt, read_prompts
from radial_attn.io.video_writer import ENCODER_FLAGS, Sound, VideoStream, check_video_output, write_video
from radial_attn.runtime.report.report import Report

logger = logging.getLogger(__name__)
_BUILT_IN_PROMPT = "a red ball"
_OUTPUT = "output.mp4"


@dataclass(frozen=True)
class GeneratedVideo:
    """A video that has been written.

    Attributes:
        frames: uint8 `[frames, height, width, 3]`, as they were before they were encoded.
        report: What its attention calls did.
        seconds: The time of each stage, from loading to writing.
        sound: The audio's `samples` and `rate`, if the model generates audio.
        query_picture: The picture that `query` asked for, unless no call ran sparse.
        choices_picture: Likewise for `choices`.
    """

    frames: np.ndarray
    path: Path
    prompt: str
    seed: int
    fps: float
    report: Report
    seconds: Seconds
    sound: Sound | None = None
    query_picture: Path | None = None
    choices_picture: Path | None = None

    @property
    def denoising_seconds(self) -> float:
        """From the transformer's first call to the end of its last, including any compilation."""
        return self.seconds.denoising

    @property
    def total_seconds(self) -> float:
        return self.seconds.total


@dataclass(frozen=True)
class BatchResult:
    """The files that were made or already existed. `failed` maps a line of the prompt file to its error."""

    made: list[Path]
    already_there: list[Path]
    failed: dict[int, str]
    seconds: float


def generate(prompt: str | None = None, **options: Any) -> GeneratedVideo | None:
    """Make one video from a checkpoint, and write it to a file. Progress goes to the logger `radial_attn`.

    Args:
        prompt: What the video shows. Only the built-in model has a default.
        **options: The flags of `radial-attn generate`, with underscores, such as `model`, `output` and `lora`. They
            include the settings of `apply`, except `preset` and `family`, which come from the checkpoint.

    Returns:
        The video. Under torchrun, only rank 0 gets it, and the others get None.

    Raises:
        InputError: An option, a file or the model cannot be used. This is found before the weights load if it can be.
        RadialError: The model produced NaN, or the file could not be written.

    Example:
        >>> video = generate("a red ball", output="ball.mp4", height=64, width=64, frames=9)
        >>> video.frames.shape
        (9, 64, 64, 3)
    """
    started, ranks, given = time.perf_counter(), Ranks.from_environment(), Options.of(**options)
    text = checked_prompt(prompt, given)
    endings = {flag: f"-{flag}.png" for flag in ("query", "choices") if getattr(given, flag)}
    with ExitStack() as stack:
        with building_kernels() as build:
            job = make_job(given, ranks, build)
            watch = None if given.query is None else PixelWatch(given.query, job, ranks.count)
            if given.choices and job.settings.tolerance is None:
                fix = "leave it out" if job.settings.mask.needs_layer else "give --quality or --tolerance"
                raise InputError(f"--choices draws what the heads choose under a tolerance; {fix}")
            path = given.output or Path(_OUTPUT)
            if ranks.leads:
                path = stack.enter_context(output_path(given.output, _OUTPUT, [*endings.values()]))
            pictures = {flag: path.parent / (path.stem + ending) for flag, ending in endings.items()}
            if ranks.leads:
                beside = {f"--output for --{flag}": picture for flag, picture in pictures.items()}
                check_outputs(given, job, {"--output": path, **beside})
            stack.enter_context(ranks.joined())
            loaded = _Loaded.of(job, ranks, watch)
        with saying_what_is_cut(loaded.pipe, named_prompts(text, job) if ranks.leads else {}):
            video = loaded.make(text, given.seed, path, started)
        video = video and _with_pictures(video, pictures, watch)
        if given.save_calibration is not None:
            loaded.handle.save_calibration(given.save_calibration)
    return video


def _with_pictures(video: GeneratedVideo, pictures: Mapping[str, Path], watch: PixelWatch | None) -> GeneratedVideo:
    """Draw the pictures, which are keyed by the flags that asked for them."""
    if watch is not None and watch.draw(video.frames, pictures["query"]):
        video = replace(video, query_picture=pictures["query"])
    if "choices" in pictures and video.report.choices is not None:
        video.report.choices.draw(pictures["choices"])
        video = replace(video, choices_picture=pictures["choices"])
    for flag in pictures:
        if getattr(video, f"{flag}_picture") is None:
            logger.warning("no call ran sparse, so there is no picture for --%s", flag)
    return video


def generate_batch(
    prompt_file: str | os.PathLike[str], on_video: Callable[[GeneratedVideo], None] | None = None, **options: Any
) -> BatchResult:
    """Make a video for each line of a file, skipping those that an earlier call finished.

    Args:
        prompt_file: A text file with one prompt a line.
        on_video: Called with each video as soon as it is written.
        **options: As for `generate`, but `output` is a folder.

    Returns:
        What became of each line. A prompt that fails does not stop the others.

    Raises:
        InputError: The file, an option or the model cannot be used.

    Example:
        >>> _ = Path("prompts.txt").write_text("a red ball")
        >>> len(generate_batch("prompts.txt", height=64, width=64, frames=9).made)
        1
    """
    started, ranks, given = time.perf_counter(), Ranks.from_environment(), Options.of(**options)
    if given.save_calibration is not None:
        raise InputError("--save-calibration saves one video's measurements; give --prompt, not --prompt-file")
    if given.query is not None or given.choices:
        flag = "--choices" if given.choices else "--query"
        raise InputError(f"{flag} works on one video; give --prompt, not --prompt-file")
    prompts, job, folder = read_prompts(Path(prompt_file)), make_job(given, ranks), given.output or Path("videos")
    if ranks.leads:
        if folder.suffix.lower() in ENCODER_FLAGS and not folder.is_dir():
            raise InputError(f"with --prompt-file, --output names a folder, not a video such as {folder.name!r}")
        make_folder(folder)
        check_outputs(given, job, {"--output": folder / "trial.mp4"})
    shared = {"model": job.checkpoint.source if given.model else None, **job.to_dict()}
    items = batch_items(prompts, given.seed, folder, shared, _conditions(job, given))
    with ranks.joined():
        finished = ranks.from_leader([ranks.leads and item.claim() for item in items])
        waiting = [item for item, done in zip(items, finished, strict=True) if not done]
        failed = _make_all(waiting, job, ranks, on_video)
    made = [item.path for item in waiting if item.prompt.line not in failed]
    already_there = [item.path for item, done in zip(items, finished, strict=True) if done]
    return BatchResult(made, already_there, failed, time.perf_counter() - started)


def checked_prompt(text: str | None, options: Options) -> str:
    of_type("prompt", text, str | None, "one string (generate_batch makes several videos)")
    prompt = Prompt(_BUILT_IN_PROMPT if text is None and options.model is None else text or "")
    if not prompt.text.strip():
        raise InputError("there is no prompt; give --prompt or --prompt-file")
    if prompt.fault:
        raise InputError(f"cannot use --prompt: {prompt.fault}")
    return prompt.text


def named_prompts(prompt: str, job: Job, name: str = "the prompt") -> dict[str, str]:
    """The prompt and the negative prompt, keyed by the names that the truncation warning uses."""
    return {name: prompt, "the negative prompt": job.arguments.get("negative_prompt", "")}


def check_outputs(options: Options, job: Job, outputs: Mapping[str, Path]) -> None:
    """Raise if an output or the calibration file is unwritable or would overwrite an input."""
    written = {**outputs, "--save-calibration": options.save_calibration}
    check_no_overlap(written, (options.image, options.last_image, options.video, *job.files()))
    check_video_output(outputs["--output"], job.fps, job.task.makes_sound)
    for path in filter(None, written.values()):
        check_writable(path)


@dataclass(frozen=True)
class _Loaded:
    """A loaded and patched pipeline."""

    job: Job
    ranks: Ranks
    pipe: Any
    handle: Handle

    @classmethod
    def of(cls, job: Job, ranks: Ranks, watch: PixelWatch | None = None) -> "_Loaded":
        if ranks.leads:
            logger.info("Loading %s", job.summary())
        pipe = load_pipeline(job)
        pipe.set_progress_bar_config(desc="Denoising", unit="step", disable=not ranks.leads)
        handle = apply(pipe, **{**vars(job.settings), "pattern": watch or job.settings.pattern})
        return cls(job, ranks, pipe, parallelize(pipe, ring_degree=job.ring_degree) if ranks.count > 1 else handle)

    def make(self, prompt: str, seed: int, path: Path, started: float) -> GeneratedVideo | None:
        job, loading = self.job, time.perf_counter() - started
        with closing(VideoStream(path, job.fps)) as stream:
            result = render(self.pipe, job, prompt, seed, decode=self.ranks.leads, on_frames=stream.add)
            if result.frames is None:
                return None
            rendered = time.perf_counter()
            write_video(result.frames, path, job.fps, result.sound, stream if result.streamed else None)
        seconds = replace(result.seconds, loading=loading, writing=time.perf_counter() - rendered)
        report = replace(self.handle.report(), model=job.checkpoint.preset.name)
        report = replace(report, settings=replace(report.settings, pattern=job.settings.pattern))  # not a `PixelWatch`
        return GeneratedVideo(result.frames, path, prompt, seed, job.fps, report, seconds, result.sound)


def _make_all(
    items: list[BatchItem], job: Job, ranks: Ranks, on_video: Callable[[GeneratedVideo], None] | None
) -> dict[int, str]:
    """Make these videos, and return the errors by line number."""
    failed = {item.prompt.line: item.prompt.fault for item in items if item.prompt.fault}
    for line, fault in failed.items() if ranks.leads else ():
        logger.error("line %d: %s", line, fault)
    usable, loaded = [item for item in items if not item.prompt.fault], None
    for number, item in enumerate(usable, 1):
        started = time.perf_counter()
        if loaded is None:
            with building_kernels() as build:
                build(job.attention)
                loaded = _Loaded.of(job, ranks)
        if ranks.leads:
            logger.info("Video %d of %d, from line %d", number, len(usable), item.prompt.line)
        try:
            texts = named_prompts(item.prompt.text, job, f"the prompt on line {item.prompt.line}")
            with saying_what_is_cut(loaded.pipe, texts if ranks.leads else {}):
                video = loaded.make(item.prompt.text, item.seed, item.path, started)
            if video is not None:
                item.write_record(_outcome(video))
        except Exception as error:
            if ranks.count > 1:  # the other ranks are waiting in a collective that this one will never enter
                raise
            failed[item.prompt.line] = explain(error) or one_line(error)
            logger.error("line %d: %s", item.prompt.line, failed[item.prompt.line])
            if not is_modular(type(loaded.pipe)):
                loaded.pipe.maybe_free_model_hooks()  # an offloaded model may have been left on the GPU
        else:
            if video is not None and on_video is not None:
                on_video(video)
    return failed


def _conditions(job: Job, options: Options) -> dict[str, Any]:
    """What affects a batch's videos but is not hashed into their file names."""
    checkpoint = job.checkpoint
    conditions = {
        "dtype": str(job.placement.dtype).removeprefix("torch."),
        "device": job.placement.device.type,
        "tile_vae": checkpoint.family.loading.tile_vae if job.tile_vae is None else job.tile_vae,
    }
    if options.model:  # the Hub's client names a model's folder after its commit
        conditions["weights"] = checkpoint.fingerprint() if checkpoint.is_local else checkpoint.folder.name
    return conditions


def _outcome(video: GeneratedVideo) -> dict[str, Any]:
    return {
        "radial_attn": __version__,
        "denoising_seconds": round(video.denoising_seconds, 3),
        "seconds": {stage: round(seconds, 3) for stage, seconds in asdict(video.seconds).items()},
        "report": video.report.to_dict(),
    }

"""`compare`: generate one seed with dense attention and with each sparse setting, and score the differences."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from radial_attn import __version__
from radial_attn.adapters import Handle, apply
from radial_attn.backends import Problem, choose_backend
from radial_attn.benchmark.video_metrics import Similarity, similarity
from radial_attn.errors import InputError, true_or_false
from radial_attn.generation.api import check_outputs, checked_prompt, named_prompts
from radial_attn.generation.loading.lora.adapter import remove_distilled_loras
from radial_attn.generation.options import Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.job import Job, make_job
from radial_attn.generation.run.pipeline import load_pipeline
from radial_attn.generation.run.render import render
from radial_attn.generation.run.truncation import saying_what_is_cut
from radial_attn.io.files import output_path, read_json, write_json
from radial_attn.io.video_writer import write_video
from radial_attn.masks import RADIAL
from radial_attn.plotting.panels import comparison_video
from radial_attn.runtime.report.report import Report
from radial_attn.runtime.route import STOCK_BACKEND
from radial_attn.runtime.settings import Settings

logger = logging.getLogger(__name__)
COMPARISON_VERSION = 1
_BESIDE = (".json", "-recall.png", "-choices.png")  # the endings of the files that go with the video
_SHARED = ("compile", "measure")  # the same in all runs, so that their times are comparable
_DENSE = {"pattern": RADIAL, "dense_steps": 1.0}


@dataclass(frozen=True)
class Trial:
    """One setting's video, scored against the dense one. Its seconds include any compiling."""

    name: str
    scores: Similarity
    denoising_seconds: float
    report: Report

    @property
    def why_dense(self) -> str | None:
        """Why this setting skipped nothing, so that its scores say nothing about sparse attention. Otherwise None."""
        return _why_dense(self.report)


@dataclass(frozen=True)
class Comparison:
    """One seed with dense attention and with each setting.

    Attributes:
        scores: PSNR and SSIM of the first setting's video against the dense one.
        denoising_seconds: Under `"dense"`, and the first setting's under `"radial"`, with any compiling.
        report: The report of the first setting's run, with its recall map.
        files: The videos side by side, the JSON record, the recall map unless no call ran sparse, and under a
            tolerance the picture of the heads' choices.
        trials: Every setting, the first included.
        floor: The scores of a second dense video that differs only in rounding, unless that was left out.
    """

    scores: Similarity
    denoising_seconds: dict[str, float]
    report: Report
    files: list[Path]
    trials: list[Trial] = field(default_factory=list)
    floor: Similarity | None = None


def compare(
    prompt: str | None = None, *, also: Sequence[Mapping[str, Any]] = (), floor: bool = True, **options: Any
) -> Comparison:
    """Make one video with sparse and with dense attention, write them side by side, and measure the difference.

    The dense video is made without any LoRA from `distill`.

    Args:
        prompt: What the video shows. Only the built-in model has a default.
        also: More settings to score against the same dense video, each as keywords of `apply`.
        floor: Whether to make a second dense video with another kernel, which shows what rounding alone changes.
        **options: As for `generate`. The other files go beside `output`. By default that is `compare.mp4`, with a
            number if the name is taken.

    Raises:
        InputError: An option, a file or the model cannot be used, or the process is one of several.

    Example:
        >>> size = {"height": 64, "width": 64, "frames": 33, "steps": 4}
        >>> result = compare("a red ball", backend="reference", also=[{"quality": "fast"}], **size)
        >>> [trial.name for trial in result.trials]
        ['quality balanced, backend reference', 'quality fast']
    """
    ranks, given = Ranks.from_environment(), Options.of(**{**options, "measure": True})
    true_or_false("floor", floor)
    if ranks.count > 1:
        raise InputError("compare runs in one process; start it without torchrun")
    if given.query is not None:
        raise InputError("compare draws no --query picture; use generate for that")
    prompt, settings = checked_prompt(prompt, given), _all_settings(given.settings, also)
    jobs = [make_job(given, ranks)]
    jobs += [make_job(replace(given, settings=one, save_calibration=None), ranks) for one in settings[1:]]
    with output_path(given.output, "compare.mp4", _BESIDE) as video_path:
        return _compare(prompt, given, [*map(_name, settings, jobs)], jobs, floor, video_path)


def _compare(
    prompt: str, given: Options, names: list[str], jobs: list[Job], floor: bool, video_path: Path
) -> Comparison:
    """`names` and `jobs` have one entry for each setting."""
    job = jobs[0]
    json_path, map_path, choices_path = (video_path.parent / (video_path.stem + ending) for ending in _BESIDE)
    beside = {"--output for the scores": json_path, "--output for the recall map": map_path}
    beside["--output for the choices"] = choices_path
    for one in jobs:
        check_outputs(given, one, {"--output": video_path, **beside})
    if json_path.exists() and not _holds_scores(json_path):
        raise InputError(
            f"the scores would replace {str(json_path)!r}, which is no comparison; choose another --output"
        )

    logger.info("Loading %s", job.summary())
    runner = _Runner(load_pipeline(job), job, prompt, given.seed)
    # Dense runs last, so that a bad setting fails early and the baseline's time includes no kernel compilation.
    with saying_what_is_cut(runner.pipe, named_prompts(prompt, job)):
        runs = [runner.run(name, **vars(own.settings)) for name, own in zip(names, jobs, strict=True)]
    remove_distilled_loras(runner.pipe, job.loras)
    dense = runner.run("dense", compile=job.settings.compile, **_DENSE)  # exact, whatever the others' backend
    twin = runner.rounded_otherwise(dense) if floor else None

    shown = [(run.name + (" (ran dense)" if _why_dense(run.report) else ""), run.frames) for run in runs]
    write_video(comparison_video(dense.frames, shown, twin.frames if twin else None), video_path, job.fps)
    trials = [Trial(run.name, similarity(dense.frames, run.frames), run.seconds, run.report) for run in runs]
    first, written = trials[0], [video_path, json_path]
    seconds = {"dense": dense.seconds, "radial": first.denoising_seconds}
    rounding = None if twin is None else similarity(dense.frames, twin.frames)
    records = [_record(trial, own) for trial, own in zip(trials, jobs, strict=True)]
    record = {"radial_attn": __version__, "model": given.model, "prompt": prompt, "seed": given.seed, **job.to_dict()}
    record |= {**records[0], "denoising_seconds": seconds, "also": records[1:]}
    write_json(json_path, COMPARISON_VERSION, {**record, "floor": rounding and _json_scores(rounding)})
    for table, path in ((first.report.recall, map_path), (first.report.choices, choices_path)):
        if table is not None:
            table.draw(path)
            written.append(path)
    if given.save_calibration is not None:
        runs[0].handle.save_calibration(given.save_calibration)
    return Comparison(first.scores, seconds, first.report, written, trials, rounding)


def _holds_scores(path: Path) -> bool:
    try:
        return "psnr_by_frame" in read_json(path)
    except (OSError, ValueError):
        return False


def _why_dense(report: Report) -> str | None:
    if report.sparse_calls:
        return None if report.saved_flops else "its mask keeps every block at this size"
    if report.settings.always_dense:
        return "dense_steps or dense_last_steps is 1.0, which keeps every step dense"
    notes = (note.removeprefix("attention ran dense because ") for note in report.notes)
    return "; ".join(notes) or "its dense steps and dense layers cover the whole run"


def _all_settings(first: Mapping[str, Any], also: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    if not isinstance(also, list | tuple) or not all(isinstance(one, Mapping) for one in also):
        raise InputError(f"also must be a list of settings, such as [{{'quality': 'fast'}}], not {also!r}")
    own = {setting.name for setting in fields(Settings)}.difference(_SHARED)
    if shared := {name for one in also for name in one} - own:
        raise InputError(f"--also takes only settings of attention that may differ between runs, not {min(shared)!r}")
    common = {name: first[name] for name in _SHARED if name in first}
    settings = [first, *({name: value for name, value in one.items() if value is not None} | common for one in also)]
    if any(one.get("pattern") == "dense" for one in settings):
        raise InputError("compare makes the dense video itself; leave out --pattern dense")
    return settings


def _name(settings: Mapping[str, Any], job: Job) -> str:
    """A short label that names the method, and lists the settings that differ from the defaults."""
    usual = {**vars(Settings()), "pattern": RADIAL}
    changed = {name: value for name, value in settings.items() if name not in _SHARED and value != usual[name]}
    if job.settings.quality is None:
        changed.pop("quality", None)  # --pattern radial has overridden it
    words = [name.replace("_", " ") + ("" if value is True else f" {value}") for name, value in changed.items()]
    if not changed.keys() & {"pattern", "quality", "tolerance"}:
        method = RADIAL if job.settings.is_radial else str(job.settings.pattern)  # a LoRA may have brought it
        words.insert(0, f"quality {job.settings.quality}" if job.settings.quality else method)
    return ", ".join(words)


@dataclass(frozen=True)
class _Run:
    name: str
    frames: np.ndarray
    seconds: float
    report: Report
    handle: Handle


@dataclass(frozen=True)
class _Runner:
    """Generates one prompt and seed under different attention settings."""

    pipe: Any
    job: Job
    prompt: str
    seed: int

    def run(self, name: str, **settings: Any) -> _Run:
        self.pipe.set_progress_bar_config(desc=name, unit="step")
        with apply(self.pipe, **settings) as handle:
            made = render(self.pipe, self.job, self.prompt, self.seed)
        assert made.frames is not None
        report = replace(handle.report(), model=self.job.checkpoint.preset.name)
        return _Run(name, made.frames, made.seconds.denoising, report, handle)

    def rounded_otherwise(self, dense: _Run) -> _Run:
        """Run dense again on a different kernel: diffusers' if `dense` used ours, and ours if it used diffusers'."""
        place, config = self.job.placement, self.job.checkpoint.preset.config
        if dense.report.dense_backend != STOCK_BACKEND:  # `reference` runs no dense step itself
            return self.run("floor", backend="reference", compile=self.job.settings.compile, **_DENSE)
        ours = choose_backend("auto", Problem(place.device, place.dtype, config["attention_head_dim"])).name
        every_block = {"pattern": "adaptive", "density": 1.0, "dense_steps": 0, "dense_layers": 0}
        return self.run("floor", backend=ours, compile=self.job.settings.compile, **every_block)


def _record(trial: Trial, job: Job) -> dict[str, Any]:
    return {
        "name": trial.name,
        "attention": job.to_dict()["attention"],
        "why_dense": trial.why_dense,
        **_json_scores(trial.scores),
        "denoising_seconds": trial.denoising_seconds,
        "report": trial.report.to_dict(),
    }


def _json_scores(scores: Similarity) -> dict[str, Any]:
    """JSON has no infinity, so the PSNR of equal pictures is null."""
    whole, *by_frame = (value if math.isfinite(value) else None for value in (scores.psnr, *scores.psnr_by_frame))
    return {**vars(scores), "psnr": whole, "psnr_by_frame": by_frame}

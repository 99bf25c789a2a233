"""`finetune` and `distill`: check everything, fill the cache, train, and report."""

import logging
import os
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from tqdm import tqdm

from radial_attn.adapters import apply
from radial_attn.errors import InputError, RadialError
from radial_attn.generation.loading.checkpoint import open_model
from radial_attn.generation.loading.components import load_model
from radial_attn.generation.ranks import Ranks
from radial_attn.runtime.report.report import Report
from radial_attn.training.distillation import Distillation
from radial_attn.training.flow_matching import FlowMatching
from radial_attn.training.job import TrainingJob, make_training_job
from radial_attn.training.options import DistillOptions, TrainingOptions
from radial_attn.training.processes import deterministic_if, make_accelerator
from radial_attn.training.run_folder import Progress, RunFolder
from radial_attn.training.trainer import Objective, Trainer, add_lora

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    """A finished run.

    Attributes:
        lora: The file of the LoRA.
        size: The height, width and frames that it was trained at.
        steps: The total number of steps, including those of earlier calls.
        report: What attention did in this call's steps. Like `step_seconds`, it is empty if none were left to do.
        step_seconds: The time of each step in this call.
        peak_gib: The most GPU memory that they used, or None.
        held_out_loss: Before and after training, or None if nothing was held out. For `distill` it is the distance from
            dense: the relative L2 error of the velocity.
    """

    lora: Path
    size: tuple[int, int, int]
    steps: int
    report: Report
    step_seconds: list[float]
    peak_gib: float | None
    held_out_loss: tuple[float, float] | None


def finetune(clips: str | os.PathLike[str], **options: Any) -> TrainingResult | None:
    """Train a LoRA that lets Wan or HunyuanVideo make longer video. After an interruption, the same call resumes.

    Args:
        clips: A folder of videos with their captions.
        **options: The flags of `radial-attn finetune`, with underscores, such as `model`, `output` and `steps`.

    Returns:
        The result. Under torchrun, every rank but the first gets None.

    Raises:
        InputError: An option, a clip, the model or the output folder cannot be used.
        RadialError: The gradient was not finite, or the GPU ran out of memory. The last checkpoint is kept.

    Example:
        >>> finetune("clips", height=32, width=32, frames=5, steps=1, rank=2, backend="reference").lora.name
        'pytorch_lora_weights.safetensors'
    """
    given, ranks = TrainingOptions.of(clips, **options), Ranks.from_environment()
    job = make_training_job(given, open_model(given.model), ranks)
    return _run(job, FlowMatching(job, given, ranks), ranks)


def distill(prompt_file: str | os.PathLike[str], **options: Any) -> TrainingResult | None:
    """Train a LoRA with which Wan or HunyuanVideo, run sparse, matches itself run dense. The same call resumes.

    Args:
        prompt_file: A text file with one prompt a line.
        **options: The flags of `radial-attn distill`, with underscores, such as `model`, `density` and `steps`.

    Returns:
        The result. Under torchrun, every rank but the first gets None.

    Raises:
        InputError: An option, a prompt, the model or the output folder cannot be used.
        RadialError: A result was not finite, or the GPU ran out of memory. The last checkpoint is kept.

    Example:
        >>> _ = Path("prompts.txt").write_text("a red ball")
        >>> distill("prompts.txt", size="256x256x1", videos=1, sampling_steps=1, steps=1, output="sparse").size
        (256, 256, 1)
    """
    given, ranks = DistillOptions.of(prompt_file, **options), Ranks.from_environment()
    job = make_training_job(given, open_model(given.model), ranks)
    return _run(job, Distillation(job, given, ranks), ranks)


def _run(job: TrainingJob, objective: FlowMatching | Distillation, ranks: Ranks) -> TrainingResult | None:
    options, folder = job.options, RunFolder(job.options.output)
    with ExitStack() as stack:
        if ranks.leads:
            stack.enter_context(folder.held(objective.cache.folder))
        identity = {**job.identity(), **objective.identity()}
        progress = folder.progress(identity)
        if progress and progress.step > options.steps:
            raise InputError(f"the run in {str(folder.path)!r} has done {progress.step} steps; raise --steps")
        if ranks.leads:
            logger.info("%s\n  %s", _opening(job, progress), objective.summary())

        stack.enter_context(deterministic_if(options.deterministic))
        accelerator = make_accelerator(job.placement.device, ranks)
        accelerator.wait_for_everyone()
        try:
            objective.fill_cache()
            accelerator.wait_for_everyone()
            result = _train(job, objective, accelerator, folder, identity, progress)
        except torch.OutOfMemoryError as error:
            more = "" if job.record.distilled else ", or --tile-vae if it was encoding"
            raise RadialError(
                f"the GPU ran out of memory; try a smaller height or width, fewer frames{more}"
            ) from error
        if ranks.count > 1:
            accelerator.wait_for_everyone()
            accelerator.end_training()
    return result if ranks.leads else None


def _train(
    job: TrainingJob,
    objective: Objective,
    accelerator: Accelerator,
    folder: RunFolder,
    identity: dict[str, Any],
    progress: Progress | None,
) -> TrainingResult:
    """Train from `progress` to the last step."""
    steps, device, leads = job.options.steps, job.placement.device, accelerator.is_main_process
    model = _with_lora(job)
    handle = apply(model, **vars(job.settings))
    trainer = Trainer(model, objective, accelerator, job.options.learning_rate, job.record.distilled)

    def save(progress: Progress) -> None:
        if leads:
            folder.save_state(trainer.state(), identity, progress)
            if progress.step:
                folder.save_lora(trainer.lora(), job.record, progress.step)

    if progress is None:
        progress = Progress(0, trainer.held_out_loss())
        save(progress)  # fail now if the disk is full
    else:
        trainer.restore(folder.load_state(), progress.step)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)

    seconds = []
    with tqdm(desc="Training", initial=progress.step, total=steps, unit="step", disable=not leads) as bar:
        for step in range(progress.step, steps):
            started = time.perf_counter()
            handle.set_step(step, steps)
            loss = trainer.step(step, job.batch_size)  # reading the loss waits for the GPU
            seconds.append(time.perf_counter() - started)
            progress = replace(progress, step=step + 1)
            if progress.step % job.options.save_every == 0 and progress.step < steps:
                save(progress)
            bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
            bar.update()
    save(progress)

    report, record = replace(handle.report(), model=job.checkpoint.preset.name), job.record
    peak = torch.cuda.max_memory_allocated(device) / 2**30 if seconds and device.type == "cuda" else None
    before, after = progress.loss_before, trainer.held_out_loss()
    losses = None if before is None or after is None else (before, after)
    if leads and losses and losses[1] > losses[0]:
        warnings.warn(
            "the LoRA does worse than no LoRA on what was held out; raise --steps, or start afresh with a lower "
            "--learning-rate",
            stacklevel=2,
        )
    return TrainingResult(
        folder.lora, (record.height, record.width, record.frames), steps, report, seconds, peak, losses
    )


def _with_lora(job: TrainingJob) -> Any:
    model, options = load_model(job.checkpoint, job.expert, job.placement.dtype), job.options
    layers = job.training.layers + (
        f"|{job.training.feed_forward}" if job.record.distilled and job.training.feed_forward else ""
    )
    add_lora(model, layers, options.rank, options.seed)
    if options.gradient_checkpointing:
        model.enable_gradient_checkpointing()
    return model.to(job.placement.device).train()


def _opening(job: TrainingJob, progress: Progress | None) -> str:
    name, place, start = job.checkpoint.preset.name, job.placement, f", from step {progress.step}" if progress else ""
    what = f"Distilling {name} at" if job.record.distilled else f"Tuning {name} to"
    return f"{what} {job.size} on {place.device}, {place.dtype}{start}"

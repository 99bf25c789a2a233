"""`finetune`: check everything, encode the clips, train, and report."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from tqdm import tqdm

from radial_attn.errors import InputError, RadialError
from radial_attn.generation.loading.checkpoint import open_model
from radial_attn.generation.ranks import Ranks
from radial_attn.runtime.report.report import Report
from radial_attn.training.cache import Cache
from radial_attn.training.dataset import Dataset, read_dataset
from radial_attn.training.encoding import fill_cache
from radial_attn.training.job import TrainingJob, make_training_job
from radial_attn.training.options import TrainingOptions
from radial_attn.training.run_folder import Progress, RunFolder
from radial_attn.training.trainer import Trainer

logger = logging.getLogger(__name__)
_BARRIER_TIMEOUT = timedelta(hours=12)  # one process may have many clips to encode while the others have none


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
        held_out_loss: Before and after training, or None if no clip was held out.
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
    job, folder = make_training_job(given, open_model(given.model), ranks), RunFolder(given.output)
    cache = Cache(job)
    dataset = read_dataset(job, cache, ranks)
    with ExitStack() as stack:
        if ranks.leads:
            stack.enter_context(folder.held(cache.folder))
        identity = {**job.identity(), **dataset.identity()}
        progress = folder.progress(identity)
        if progress and progress.step > given.steps:
            raise InputError(f"the run in {str(folder.path)!r} has done {progress.step} steps; raise --steps")
        if ranks.leads:
            logger.info("%s", _opening(job, dataset, progress))

        stack.enter_context(_training_mode(given.deterministic))
        accelerator = _accelerator(job, ranks)
        accelerator.wait_for_everyone()
        fill_cache(job, cache, dataset.held_out + dataset.training, ranks)
        accelerator.wait_for_everyone()
        result = _train(Trainer(job, cache, accelerator), dataset, folder, identity, progress)
        if ranks.count > 1:
            accelerator.wait_for_everyone()
            accelerator.end_training()
    return result if ranks.leads else None


def _train(
    trainer: Trainer, dataset: Dataset, folder: RunFolder, identity: dict[str, Any], progress: Progress | None
) -> TrainingResult:
    """Train from `progress` to the last step."""
    job, leads = trainer.job, trainer.accelerator.is_main_process
    steps, device = job.options.steps, job.placement.device

    def save(progress: Progress) -> None:
        if leads:
            folder.save_state(trainer.state(), identity, progress)
            if progress.step:
                folder.save_lora(trainer.lora(), job.record, progress.step)

    if progress is None:
        progress = Progress(0, trainer.held_out_loss(dataset.held_out))
        save(progress)  # fail now if the disk is full
    else:
        trainer.restore(folder.load_state(), progress.step)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)

    seconds = []
    with tqdm(desc="Training", initial=progress.step, total=steps, unit="step", disable=not leads) as bar:
        for step in range(progress.step, steps):
            started = time.perf_counter()
            trainer.handle.set_step(step, steps)
            loss = trainer.step(step, dataset.training)  # reading the loss waits for the GPU
            seconds.append(time.perf_counter() - started)
            progress = replace(progress, step=step + 1)
            if progress.step % job.options.save_every == 0 and progress.step < steps:
                save(progress)
            bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
            bar.update()
    save(progress)

    report, record = replace(trainer.handle.report(), model=job.checkpoint.preset.name), job.record
    peak = torch.cuda.max_memory_allocated(device) / 2**30 if seconds and device.type == "cuda" else None
    before, after = progress.loss_before, trainer.held_out_loss(dataset.held_out)
    losses = None if before is None or after is None else (before, after)
    return TrainingResult(
        folder.lora, (record.height, record.width, record.frames), steps, report, seconds, peak, losses
    )


def _opening(job: TrainingJob, dataset: Dataset, progress: Progress | None) -> str:
    place, start = job.placement, f", from step {progress.step}" if progress else ""
    return (
        f"Tuning {job.checkpoint.preset.name} to {job.size} on {place.device}, {place.dtype}{start}\n"
        f"  clips: {len(dataset.training)} to train on, {len(dataset.held_out)} held out"
    )


def _accelerator(job: TrainingJob, ranks: Ranks) -> Accelerator:
    on_cpus = ranks.count > 1 and job.placement.device.type == "cpu"
    handlers = [
        InitProcessGroupKwargs(backend="gloo" if on_cpus else None, timeout=_BARRIER_TIMEOUT),
        DistributedDataParallelKwargs(broadcast_buffers=False),
    ]
    # The job has chosen the device and the precision, whatever accelerate's own configuration says.
    return Accelerator(
        device_placement=False, mixed_precision="no", dynamo_backend="no", cpu=on_cpus, kwargs_handlers=handlers
    )


@contextmanager
def _training_mode(deterministic: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RadialError(
            "the GPU ran out of memory; try a smaller height or width, fewer frames, or --tile-vae if it was encoding"
        ) from error
    finally:
        if deterministic:
            torch.use_deterministic_algorithms(before)

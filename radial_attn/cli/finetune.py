"""`radial-attn finetune`."""

import inspect
import statistics
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument

from radial_attn import training
from radial_attn.cli.command import Flags, flag, with_flags
from radial_attn.cli.flags import DEVICE, KERNELS, MASK, MODEL, SIZE
from radial_attn.training.options import TrainingOptions

_FLAGS: dict[str, Flags] = {
    "Model and files": {
        "clips": Annotated[
            Path, Argument(metavar="CLIPS", help="The folder of videos and their captions.", show_default=False)
        ],
        "model": MODEL,
        "expert": flag(int | None, "Which of Wan 2.2's two experts to train.", metavar="1|2"),
        "output": flag(Path, "The folder for the LoRA and its checkpoint.", "--output", "-o"),
        "cache": flag(Path | None, "The folder for encoded clips, by default OUTPUT/cache."),
    },
    "Size": {
        **SIZE,
        "frames": flag(int | None, "The number of frames to train on. Default: twice the model's own."),
        "fps": flag(float | None, "The frame rate to which clips are resampled. Default: the model's own."),
    },
    "Training": {
        "steps": flag(int, "The number of optimiser steps. Raise it to train further."),
        "batch_size": flag(int | None, "The number of clips in a step. Default: one for each process."),
        "learning_rate": flag(float, "The learning rate of the AdamW optimiser."),
        "rank": flag(int, "The rank of the LoRA."),
        "flow_shift": flag(float | None, "The timestep shift. A larger one trains on noisier latents."),
        "seed": flag(int, "The seed of the LoRA's initial weights, the clip order and the noise."),
        "held_out": flag(int | None, "The number of validation clips. Default: a tenth, from 1 to 4."),
        "save_every": flag(int, "The number of steps between checkpoints."),
    },
    "Attention": {
        **MASK,
        "pattern": flag(str, "The mask. radial is the model's own.", metavar="radial|dense|wan|hunyuan"),
        **KERNELS,
    },
    "Device and memory": {
        **DEVICE,
        "gradient_checkpointing": flag(bool, "Save memory by recomputing activations in the backward pass."),
        "deterministic": flag(bool, "Make GPU runs reproducible bit for bit. It is slower.", "--deterministic"),
    },
}


@with_flags(_FLAGS, {"clips": inspect.Parameter.empty, **vars(TrainingOptions)})
def finetune(**flags: Any) -> None:
    """Train a LoRA that lets Wan or HunyuanVideo make longer video.

    Each video in CLIPS has its caption in a .txt file of the same name, or in metadata.csv. After an interruption, the
    same command resumes from the last checkpoint.
    """
    if (result := training.finetune(**flags)) is None:
        return
    if result.step_seconds:
        warm = result.step_seconds[1:] or result.step_seconds  # the first step compiles kernels
        typer.echo(f"{result.report}\nA step took {statistics.median(warm):.2f} s (median of {len(warm)})")
    if result.peak_gib is not None:
        typer.echo(f"Peak GPU memory in training was {result.peak_gib:.1f} GiB")
    if result.held_out_loss is not None:
        typer.echo("Held-out loss: {:.5g} before, {:.5g} after".format(*result.held_out_loss))
    typer.echo(f"Wrote {typer.format_filename(result.lora)}: {'x'.join(map(str, result.size))}, {result.steps} steps")

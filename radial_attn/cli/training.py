"""The flags and the closing lines that `finetune` and `distill` share."""

import inspect
import statistics
from dataclasses import MISSING, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from radial_attn.cli.command import Flags, flag
from radial_attn.cli.flags import DENSITY, KERNELS, MASK, MODEL
from radial_attn.training.options import SharedOptions

if TYPE_CHECKING:
    from radial_attn.training import TrainingResult

FILES: Flags = {
    "model": MODEL,
    "expert": flag(int | None, "Which of Wan 2.2's two experts to train.", metavar="1|2"),
    "output": flag(Path, "The folder for the LoRA and its checkpoint.", "--output", "-o"),
    "cache": flag(Path | None, "The folder for the training examples, by default OUTPUT/cache."),
}
TRAINING: Flags = {
    "steps": flag(int, "The number of optimiser steps. Raise it to train further."),
    "batch_size": flag(int | None, "The number of examples in a step. Default: one for each process."),
    "learning_rate": flag(float, "The optimiser's learning rate."),
    "rank": flag(int, "The rank of the LoRA."),
    "seed": flag(int, "The seed of the LoRA's initial weights, and of the random choices in training."),
    "held_out": flag(int | None, "The number of clips or prompts for validation. Default: a tenth, from 1 to 4."),
    "save_every": flag(int, "The number of steps between checkpoints."),
}
ATTENTION: Flags = {**MASK, "density": DENSITY, **KERNELS}
MEMORY: Flags = {
    "gradient_checkpointing": flag(bool, "Save memory by recomputing activations in the backward pass."),
    "deterministic": flag(bool, "Make GPU runs reproducible bit for bit. It is slower.", "--deterministic"),
}


def defaults_of(options: type[SharedOptions]) -> dict[str, Any]:
    return {f.name: inspect.Parameter.empty if f.default is MISSING else f.default for f in fields(options)}


def print_result(result: "TrainingResult | None", loss_name: str) -> None:
    """Under torchrun, only the first process has a result."""
    if result is None:
        return
    if result.step_seconds:
        warm = result.step_seconds[1:] or result.step_seconds  # the first step compiles kernels
        typer.echo(f"{result.report}\nA step took {statistics.median(warm):.2f} s (median of {len(warm)})")
    if result.peak_gib is not None:
        typer.echo(f"Peak GPU memory in training was {result.peak_gib:.1f} GiB")
    if result.held_out_loss is not None:
        typer.echo("{}: {:.5g} before, {:.5g} after".format(loss_name, *result.held_out_loss))
    typer.echo(f"Wrote {typer.format_filename(result.lora)}: {'x'.join(map(str, result.size))}, {result.steps} steps")

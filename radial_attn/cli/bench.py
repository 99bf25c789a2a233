"""`radial-attn bench`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from radial_attn.cli.console import say, table
from radial_attn.cli.flags import DENSITY, DEVICE, MASK, SIZE, Flags, chosen_rows, flag, with_flags
from radial_attn.errors import InputError, positive_number, whole_number
from radial_attn.families import Preset, named_preset
from radial_attn.generation.options import Dtype
from radial_attn.io.files import check_writable, write_json

if TYPE_CHECKING:
    import torch

    from radial_attn.benchmark.attention import Shape, ShapeResult
    from radial_attn.benchmark.denoising import ModelResult

FORMAT_VERSION = 1
_MAX_HEADS = 4096
_GPU_SHAPES = ("hunyuan", "wan", "wan-480p", "wan-720p", "hunyuan-720p")
_SHAPE_CHANGES: Flags = {
    "heads": flag(int | None, "Replace the shape's number of heads."),
    **MASK,
    **DENSITY,
    "pattern": flag(str | None, "Replace the shape's mask.", metavar="wan|hunyuan|adaptive"),
}
RUN: Flags = {
    **SIZE,
    "steps": flag(int | None, "The number of denoising steps."),
    "guidance": flag(float | None, "The guidance scale. At 1, a step has no second forward."),
}
_FLAGS: dict[str, Flags] = {
    "One attention call": {
        "shape": flag(
            list[str] | None,
            f"A name such as {', '.join(_GPU_SHAPES)} or small, or FRAMESxTOKENS[+TEXT] such as 21x1560. "
            "It may be repeated.",
        ),
        **_SHAPE_CHANGES,
        "backward": flag(bool, "Time the forward and the backward pass together.", "--backward"),
        "seconds": flag(float, "How long each contender runs on each shape."),
    },
    "A whole denoising run": {
        "model": flag(str | None, "Time denoising on this preset's full-size transformer, with random weights."),
        **RUN,
    },
    "Both": {
        "only": flag(list[str] | None, "Time only this row of the table, and the baseline. It may be repeated."),
        "dtype": DEVICE["dtype"],
        "json_file": flag(Path | None, "Also write the results to this file.", "--json"),
    },
}


@with_flags(_FLAGS, {"seconds": 2.0})
def bench(
    shape: list[str] | None,
    backward: bool,
    seconds: float,
    model: str | None,
    height: int | None,
    width: int | None,
    frames: int | None,
    steps: int | None,
    guidance: float | None,
    only: list[str] | None,
    dtype: Dtype | None,
    json_file: Path | None,
    **changes: Any,
) -> None:
    """Time attention against dense attention and peers, or with --model a whole denoising run."""
    import torch

    from radial_attn.backends.machine import default_device, default_dtype
    from radial_attn.benchmark.attention import CONTENDERS, default_contenders, measure_shape
    from radial_attn.benchmark.environment import describe_system

    positive_number("--seconds", seconds)
    if json_file is not None:
        check_writable(json_file)
    device = default_device()
    precision = getattr(torch, dtype.value) if dtype else default_dtype(device)
    system = describe_system(device)
    changes = {name: value for name, value in changes.items() if value is not None}
    heading = f"{system['device']}, torch {system['torch']}, Triton {system['triton']}, {precision}"

    results: list[dict[str, Any]] = []

    def record(result: ShapeResult | ModelResult, text: str) -> None:
        typer.echo(f"\n{text}" if results else f"{heading}\n\n{text}")
        results.append(asdict(result))
        if json_file is not None:  # after each table, so that an interrupted run keeps what it measured
            kind = "attention" if model is None else "denoising"
            report = {"kind": kind, "system": system, "dtype": str(precision), "results": results}
            write_json(json_file, FORMAT_VERSION, report)

    if model is not None:
        if shape or changes or backward:
            raise InputError("--model times a preset as it is; leave out --shape, --backward and the mask's options")
        run = _measure_model(sized_preset(model, (height, width, frames), steps, guidance), only, device, precision)
        record(run, _model_table(run))
        return
    for name, value in {"a video's size": height or width or frames, "--steps": steps, "--guidance": guidance}.items():
        if value is not None:
            raise InputError(f"{name} goes with --model; for attention alone, use --shape")
    contenders = chosen_rows(only, CONTENDERS) if only else default_contenders(device)
    names = shape or (_GPU_SHAPES if device.type == "cuda" else ("small",))
    for name, one in {name: _shape(name, changes) for name in names}.items():
        result = measure_shape(name, one, contenders, device, precision, seconds, backward)
        record(result, _shape_table(result))


def _shape(name: str, changes: dict[str, Any]) -> Shape:
    from radial_attn.benchmark.attention import SHAPES, Shape

    if name in SHAPES:
        shape = SHAPES[name]
    else:
        video, plus, text = name.partition("+")
        try:
            frames, tokens = map(int, video.split("x"))
            shape = Shape(frames, tokens, int(text) if plus else 0, heads=24, pattern="wan")
        except ValueError:
            raise InputError(
                f"unknown shape {name!r}; use FRAMESxTOKENS[+TEXT] or one of {', '.join(SHAPES)}"
            ) from None
    shape = replace(shape, **changes)
    if whole_number("--heads", shape.heads) > _MAX_HEADS:
        raise InputError(f"--heads must be at most {_MAX_HEADS:,}, not {shape.heads:,}")
    shape.blocks()  # refuses a bad one before any is timed
    return shape


def sized_preset(name: str, size: Sequence[int | None], steps: int | None, guidance: float | None) -> Preset:
    """The preset, with the values of the flags in `RUN` in place of its own. `size` is height, width and frames."""
    from radial_attn.layout.block_layout import check_tokens

    preset, (height, width, frames) = named_preset(name), size
    preset = replace(
        preset, height=height or preset.height, width=width or preset.width, frames=frames or preset.frames
    )
    check_tokens(preset.grid().tokens)
    return replace(
        preset,
        steps=preset.steps if steps is None else whole_number("--steps", steps),
        guidance=preset.guidance if guidance is None else positive_number("--guidance", guidance),
    )


def _measure_model(preset: Preset, only: Sequence[str] | None, device: torch.device, dtype: torch.dtype) -> ModelResult:
    from radial_attn.benchmark.denoising import VARIANTS, measure_model

    variants = chosen_rows(only, VARIANTS)
    if device.type != "cuda":
        raise InputError("--model builds a full-size transformer, and torch sees no GPU; time --shape small instead")
    return measure_model(preset, variants, device, dtype, lambda variant: say(f"timing {variant}"))


def _shape_table(result: ShapeResult) -> str:
    shape = result.shape
    text = f" + {shape.text_tokens}" if shape.text_tokens else ""
    title = (
        f"{result.name}: {shape.frames} x {shape.tokens_per_frame}{text} tokens, {shape.heads} heads of "
        f"{shape.head_dim}, {shape.pattern} pattern, density {result.density:.3f}"
    ) + (", forward and backward" if result.backward else "")
    rows = [
        (
            t.contender,
            f"{t.ms:.2f}",
            f"{t.tflops:.1f}",
            f"{t.speedup:.2f}x",
            f"{t.error:.1e}",
            _or(t.extra_memory, ".1%"),
        )
        for t in result.timings
    ]
    lines = table(title, [("", "ms", "TFLOP/s", "speed-up", "error", "extra memory"), *rows], result.skipped)
    if result.choosing_ms is None:
        return lines
    return (
        f"{lines}\n  Ordering, choosing and summarising take {result.choosing_ms:.2f} ms of that, or "
        f"{result.choosing_ms / result.timings[0].ms:.1%} of a dense call.\n"
        "  This error is against dense attention, on noise. `radial-attn fidelity` measures it on real activations."
    )


def _model_table(result: ModelResult) -> str:
    title = (
        f"{result.name} at {'x'.join(map(str, result.size))}, random weights. Denoising time is computed: one timed "
        f"forward of each kind, for {result.steps} steps of {result.forwards_per_step} each"
    )
    header = "", "warm-up steps", "warm-up s", "sparse s", "denoising s", "speed-up", "peak GiB", "backend"
    rows = [
        (
            run.variant,
            str(run.warmup_steps),
            f"{run.dense_s:.2f}",
            _or(run.sparse_s, ".2f"),
            f"{run.denoising_s:.0f}",
            f"{run.speedup:.2f}x",
            _or(run.peak_gib, ".2f"),
            run.backend or "-",
        )
        for run in result.runs
    ]
    return table(title, [header, *rows], result.skipped)


def _or(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)

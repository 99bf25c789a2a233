"""`radial-attn bench`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from radial_attn.cli.command import Flags, flag, with_flags
from radial_attn.cli.console import say, table
from radial_attn.cli.flags import DEVICE, JSON_FILE, MASK, RUN, chosen_rows, pop_run_flags, preset_with
from radial_attn.errors import InputError, positive_number, whole_number
from radial_attn.generation.options import Dtype
from radial_attn.io.files import check_writable, write_json

if TYPE_CHECKING:
    from radial_attn.benchmark.attention import Shape, ShapeResult
    from radial_attn.benchmark.denoising import ModelResult

FORMAT_VERSION = 1
_MAX_HEADS = 4096
_GPU_SHAPES = ("hunyuan", "wan", "wan-480p", "wan-720p", "hunyuan-720p")
_FLAGS: dict[str, Flags] = {
    "One attention call": {
        "shape": flag(
            list[str] | None, f"{', '.join(_GPU_SHAPES)}, small, or FRAMESxTOKENS[+TEXT] such as 21x1560. Repeatable."
        ),
        "heads": flag(int | None, "Override the shape's number of heads."),
        **MASK,
        "pattern": flag(str | None, "Override the shape's mask.", metavar="wan|hunyuan|adaptive"),
        "density": flag(
            float | None,
            "The largest fraction of blocks to compute, or with --tolerance a ceiling on the mean. Default for "
            "adaptive: 0.15.",
        ),
        "tolerance": flag(
            float | None,
            "Time adaptive attention under this tolerance. With --density, also show what its check costs.",
        ),
        "backward": flag(bool, "Time the forward and the backward pass together.", "--backward"),
        "seconds": flag(float, "How long to time each kernel on each shape."),
    },
    "A whole denoising run": {
        "model": flag(str | None, "Time denoising on this preset's full-size transformer, with random weights."),
        **RUN,
        "warmup_density": flag(float | None, "The levels' ceiling in the warm-up, as --density is theirs after it."),
        "blocks": flag(int | None, "Time only this many blocks of each kind, and scale their time to the whole model."),
    },
    "Both": {
        "only": flag(list[str] | None, "Time only this row of the table, and the baseline. Repeatable."),
        "dtype": DEVICE["dtype"],
        "json_file": JSON_FILE,
    },
}


@with_flags(_FLAGS, {"seconds": 2.0})
def bench(
    shape: list[str] | None,
    backward: bool,
    seconds: float,
    model: str | None,
    blocks: int | None,
    only: list[str] | None,
    dtype: Dtype | None,
    json_file: Path | None,
    **flags: Any,
) -> None:
    """Time the kernels against dense attention and other libraries, or with --model a whole denoising run."""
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
    run = pop_run_flags(flags)
    changes = {name: value for name, value in flags.items() if value is not None}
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
        if shape or changes.keys() - {"density", "warmup_density"} or backward:
            raise InputError("--model times a preset as it is; leave out --shape, --backward and the mask's options")
        from radial_attn.benchmark.denoising import VARIANTS, measure_model
        from radial_attn.benchmark.first_blocks import FEWEST_BLOCKS

        preset, variants = preset_with(model, run), chosen_rows(only, VARIANTS)
        if blocks is not None:
            whole_number("--blocks", blocks, minimum=FEWEST_BLOCKS)
        if device.type != "cuda":
            raise InputError(
                "--model builds a full-size transformer, and torch sees no GPU; time --shape small instead"
            )
        timed = measure_model(preset, variants, device, precision, lambda row: say(f"timing {row}"), blocks, **changes)
        return record(timed, _model_table(timed))
    if blocks is not None or "warmup_density" in changes:
        raise InputError("--blocks and --warmup-density go with --model; leave them out to time attention alone")
    for name in run:
        what = f"--{name}" if name in ("steps", "guidance") else "a video's size"
        raise InputError(f"{what} goes with --model; for attention alone, use --shape")
    contenders = chosen_rows(only, CONTENDERS) if only else default_contenders(device, flags["tolerance"])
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
    shape = replace(replace(shape, pattern="adaptive") if "tolerance" in changes else shape, **changes)
    if whole_number("--heads", shape.heads) > _MAX_HEADS:
        raise InputError(f"--heads must be at most {_MAX_HEADS:,}, not {shape.heads:,}")
    shape.blocks()  # raises for an invalid shape before any timing starts
    return shape


def _shape_table(result: ShapeResult) -> str:
    shape = result.shape
    text = f" + {shape.text_tokens}" if shape.text_tokens else ""
    method = f"{shape.pattern} pattern" if shape.tolerance is None else f"tolerance {shape.tolerance:g}"
    title = (
        f"{result.name}: {shape.frames} x {shape.tokens_per_frame}{text} tokens, {shape.heads} heads of "
        f"{shape.head_dim}, {method}, density {result.density:.3f}"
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
    return "\n  ".join([lines, *_adaptive_notes(result)]) if shape.pattern == "adaptive" else lines


def _adaptive_notes(result: ShapeResult) -> Iterator[str]:
    def cost(ms: float) -> str:
        return f"{ms:.2f} ms, or {ms / result.timings[0].ms:.2%} of a dense call."

    if result.shape.tolerance is not None and result.shape.density is None:
        yield "Noise has no blocks to spare, so this times a call that falls back to dense. --density caps it."
    elif result.shape.tolerance is not None:
        yield f"A row that says alone runs at a density of {result.shape.density:g}, with no tolerance."
    if result.choosing_ms is not None:
        yield f"Ordering, choosing and summarising take {cost(result.choosing_ms)}"
    if result.check_ms is not None:
        yield f"The check takes another {cost(result.check_ms)}"
    yield "This error is against dense attention, on noise. `radial-attn fidelity` measures it on real activations."


def _model_table(result: ModelResult) -> str:
    title = (
        f"{result.name} at {'x'.join(map(str, result.size))}, random weights. Denoising time is computed: one timed "
        f"forward of each kind, for {result.steps} steps of {result.forwards_per_step} each"
    ) + (f", scaled from the first {result.blocks} blocks of each kind" if result.blocks else "")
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
    notes = [
        f"  {run.variant} is capped at a density of {run.ceiling:.3f}"
        + (
            ", after a dense warm-up."
            if run.warmup_ceiling is None
            else f", and {run.warmup_ceiling:.3f} in the warm-up."
        )
        for run in result.runs
        if run.ceiling is not None
    ]
    why = (
        "Random weights attend like noise, on which a tolerance runs dense. So each level pays for its probes, and is "
        "capped, by default at the density that its tolerance takes on V-JEPA 2, a video encoder. Your model may take "
        "more."
    )
    return "\n".join([table(title, [header, *rows], result.skipped), *([why, *notes] if notes else ())])


def _or(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)

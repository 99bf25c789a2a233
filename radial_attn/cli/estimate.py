"""`radial-attn estimate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from radial_attn.cli.command import Flags, flag, with_flags
from radial_attn.cli.console import say, table
from radial_attn.cli.flags import ATTENTION, DEVICE, JSON_FILE, QUALITY, RUN, parse_steps, pop_run_flags, preset_with
from radial_attn.errors import InputError
from radial_attn.generation.options import Dtype
from radial_attn.io.files import check_writable, write_json

FORMAT_VERSION = 1
_SECONDS = 0.5  # for each part that is timed
_BASIS = (
    "A tolerance's density depends on the weights. These densities and ranges rest on what it took on V-JEPA 2, a "
    "video encoder and not a diffusion model. Your model may take more; the report of a run has the true density."
)
_FLAGS: dict[str, Flags] = {
    "Main options": {"quality": QUALITY, "model": flag(str | None, "The name of a preset."), **RUN},
    "Attention": ATTENTION,
    "The machine": {
        "fp8": flag(bool, "Include the speed-up of fp8 linear layers.", "--fp8-linears"),
        "gpu": flag(bool, "Time one transformer block on this GPU, if there is one.", "--gpu/--no-gpu"),
        "dense_backend": flag(str | None, "diffusers' backend for the dense baseline, such as sage.", metavar="NAME"),
        "dtype": DEVICE["dtype"],
        "json_file": JSON_FILE,
    },
}


@with_flags(_FLAGS, {"backend": "auto", "gpu": True})
def estimate(
    model: str | None,
    fp8: bool,
    gpu: bool,
    dense_backend: str | None,
    dtype: Dtype | None,
    json_file: Path | None,
    **flags: Any,
) -> None:
    """Predict the speed-up of a --quality level or other setting, without downloading weights.

    Without --quality, --tolerance, --pattern or --density, it shows every quality level and the radial mask. What a
    tolerance gains depends on the weights, so it gets a range.
    """
    import torch

    from radial_attn.adapters.fp8 import check_fp8
    from radial_attn.backends.machine import default_device, default_dtype
    from radial_attn.benchmark.estimate import schedule
    from radial_attn.benchmark.estimate.calculated import CalculatedCosts
    from radial_attn.benchmark.estimate.measured import MeasuredCosts
    from radial_attn.benchmark.estimate.workload import Costs, Workload

    if model is None:
        raise InputError("give --model the name of a preset; `radial-attn estimate --help` lists them")
    preset = preset_with(model, pop_run_flags(flags))
    settings = _named_settings(parse_steps(flags))
    if json_file is not None:
        check_writable(json_file)
    work, device = Workload.of(preset), default_device()
    costs: Costs = CalculatedCosts(work)
    if gpu and device.type == "cuda" and work.family.benchmark is not None:
        if fp8:
            check_fp8(device)
        precision = getattr(torch, dtype.value) if dtype else default_dtype(device)
        costs = MeasuredCosts(work, device, precision, dense_backend or "native", _SECONDS)
        say("Timing one block and its attention")
    elif dense_backend or dtype:
        raise InputError(
            "--dense-backend and --dtype apply only where a block is timed, which takes a GPU and a Wan or "
            "HunyuanVideo preset; leave them out"
        )
    with torch.no_grad():
        rows = schedule.estimate(work, costs, settings, fp8)

    run = {"size": (preset.height, preset.width, preset.frames), "steps": preset.steps, "guidance": preset.guidance}
    title = (
        f"{preset.name} at {preset.height}x{preset.width}x{preset.frames} ({work.grid.tokens:,} tokens), "
        f"{preset.steps} steps, guidance {preset.guidance:g}: {costs.source}"
    )
    cells = [
        (
            row.setting,
            "dense" if row.density is None else f"{row.density:.3f}",
            f"{row.seconds:.1f}",
            f"{row.attention_seconds / row.seconds:.0%}",
            f"{row.speedup:.2f}x",
            "{:.2f}x to {:.2f}x".format(*row.speedup_range) if row.speedup_range else "-",
        )
        for row in rows
    ]
    typer.echo(table(title, [("", "density", "denoising s", "in attention", "speed-up", "range"), *cells], {}))
    for note in dict.fromkeys(row.note for row in rows if row.note):
        typer.echo(f"  {', '.join(row.setting for row in rows if row.note == note)}: {note}")
    if any(row.speedup_range for row in rows):
        typer.echo(_BASIS)
    typer.echo("Loading, text encoding, compiling and decoding come on top, and gain nothing.")
    if json_file is not None:
        record = {"kind": "estimate", "model": preset.name, **run, "source": costs.source}
        write_json(json_file, FORMAT_VERSION, {**record, "results": [asdict(row) for row in rows]})


def _named_settings(flags: dict[str, Any]) -> dict[str, Any]:
    from radial_attn.generation.request.job import attention_settings
    from radial_attn.masks.adaptive.levels import LEVELS

    given = {name: value for name, value in flags.items() if value is not None}
    if given.keys() & {"quality", "tolerance", "pattern", "density", "decay_factor", "block_size", "warmup_density"}:
        settings = attention_settings(given)
        settings = settings.or_default_level() if "warmup_density" in given else settings
        if settings.tolerance is not None:
            return {f"tolerance {settings.tolerance:g}": settings}
        return {given.get("pattern") or settings.quality or "radial": settings}
    levels = {level: attention_settings({**given, "quality": level}) for level in reversed(list(LEVELS))}
    return {"radial": attention_settings({**given, "pattern": "radial"}), **levels}

"""`radial-attn estimate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from radial_attn.cli.command import Flags, flag, with_flags
from radial_attn.cli.console import say, table
from radial_attn.cli.flags import ATTENTION, DEVICE, JSON_FILE, QUALITY, RUN, parse_steps, pop_run_flags, preset_with
from radial_attn.errors import InputError
from radial_attn.families import PRESETS
from radial_attn.generation.options import Dtype, Offload, check_linears
from radial_attn.io.files import check_writable, write_json

FORMAT_VERSION = 1
_SECONDS = 0.5  # for each part that is timed
_BASIS = (
    "A tolerance's density depends on the weights. These densities and ranges rest on what it took on V-JEPA 2, a "
    "video encoder and not a diffusion model. Your model may take more; the report of a run has the true density."
)
_MEMORY_BASIS = (
    "This is what torch allocates, and a card needs a few GiB more. Activations come from running one block with no "
    "data; attention's and the decoder's memory are scaled from an H200's. LoRAs and image encoders are left out."
)
_UNMEASURED = "their time has not been measured, and generate prints it for your GPU"
_FLAGS: dict[str, Flags] = {
    "Main options": {"quality": QUALITY, "model": flag(str | None, "The name of a preset."), **RUN},
    "Attention": ATTENTION,
    "The machine": {
        "int8": flag(bool, "Include the speed-up of int8 linear layers.", "--int8-linears"),
        "fp8": flag(bool, "Include the speed-up of fp8 linear layers.", "--fp8-linears"),
        "gpu": flag(bool, "Time one transformer block on this GPU, if there is one.", "--gpu/--no-gpu"),
        "dense_backend": flag(str | None, "diffusers' backend for the dense baseline, such as sage.", metavar="NAME"),
        "dtype": DEVICE["dtype"],
        "json_file": JSON_FILE,
    },
    "Memory": {
        "offload": flag(Offload, "The offloading of generate."),
        "weight_bits": flag(float | None, "The mean bits of a weight, such as 8 for an int8 or fp8 file."),
        "vae_dtype": flag(Dtype | None, "The VAE's precision. Wan's is float32 by default."),
    },
}


@with_flags(_FLAGS, {"backend": "auto", "gpu": True, "offload": Offload.none})
def estimate(
    model: str | None,
    int8: bool,
    fp8: bool,
    gpu: bool,
    dense_backend: str | None,
    dtype: Dtype | None,
    json_file: Path | None,
    offload: Offload,
    weight_bits: float | None,
    vae_dtype: Dtype | None,
    **flags: Any,
) -> None:
    """Predict the speed-up and the peak memory of a --quality level or other setting, without downloading weights.

    Without --quality, --tolerance, --pattern or --density, it shows every quality level and the radial mask. What a
    tolerance gains depends on the weights, so it gets a range.
    """
    import torch

    from radial_attn.adapters.linears.api import check_device
    from radial_attn.backends.machine import default_device, default_dtype
    from radial_attn.benchmark.estimate import schedule
    from radial_attn.benchmark.estimate.calculated import CalculatedCosts
    from radial_attn.benchmark.estimate.measured import MeasuredCosts
    from radial_attn.benchmark.estimate.memory import MemoryModel
    from radial_attn.benchmark.estimate.workload import Costs, Workload

    if model is None:
        raise InputError("give --model the name of a preset; `radial-attn estimate --help` lists them")
    if "/" in model or (model not in PRESETS and Path(model).is_dir()):
        raise InputError(
            f"estimate takes the name of a preset, not the checkpoint {model!r}; give its architecture, from "
            f"`radial-attn estimate --help`, unless it was trained with VSA or SLA, as FastWan was: {_UNMEASURED}"
        )
    check_linears(int8_linears=int8, fp8_linears=fp8)
    linears = "int8" if int8 else "fp8" if fp8 else None
    preset = preset_with(model, pop_run_flags(flags))
    settings = _named_settings(parse_steps(flags))
    if weight_bits is not None and not 1 <= weight_bits <= 32:
        raise InputError(f"--weight-bits must be from 1 to 32, not {weight_bits:g}; give 8 for an int8 or fp8 file")
    if json_file is not None:
        check_writable(json_file)
    work, device = Workload.of(preset), default_device()
    costs: Costs = CalculatedCosts(work)
    precision = torch.bfloat16
    if gpu and device.type == "cuda" and work.family.benchmark is not None:
        precision = getattr(torch, dtype.value) if dtype else default_dtype(device)
        if linears:
            check_device(linears, device, precision if int8 else torch.bfloat16)
        costs = MeasuredCosts(work, device, precision, dense_backend or "native", _SECONDS)
        say("Timing one block and its attention")
    elif dense_backend or dtype:
        raise InputError(
            "--dense-backend and --dtype apply only where a block is timed, which takes a GPU and a Wan or "
            "HunyuanVideo preset; leave them out"
        )
    with torch.no_grad():
        rows = schedule.estimate(work, costs, settings, linears)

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

    memories, memory_run = {}, None
    if MemoryModel.covers(work):
        bits = weight_bits or (8 if linears else 8 * precision.itemsize)
        for_vae = getattr(torch, vae_dtype.value) if vae_dtype else None
        memory = MemoryModel(work, offload.value, bits, for_vae, precision)
        memories = {row.setting: asdict(memory.of(settings.get(row.setting))) for row in rows}
        vae = str(memory.vae_dtype).removeprefix("torch.")
        memory_run = {"offload": offload.value, "weight_bits": bits, "vae_dtype": vae, "basis": _MEMORY_BASIS}
        _print_memory(f"offload {offload.value}, weights of {bits:g} bits, the VAE in {vae}", memories)
    else:
        typer.echo(f"Peak memory is calculated for Wan and HunyuanVideo, and not for {work.family.name}.")
    if json_file is not None:
        record = {"kind": "estimate", "model": preset.name, **run, "source": costs.source, "memory": memory_run}
        results = [{**asdict(row), "memory_gib": memories.get(row.setting)} for row in rows]
        write_json(json_file, FORMAT_VERSION, {**record, "results": results})


def _print_memory(conditions: str, memories: dict[str, dict[str, float | None]]) -> None:
    cells = [(name, *("-" if gib is None else f"{gib:.1f}" for gib in own.values())) for name, own in memories.items()]
    typer.echo(table(f"\nPeak GiB on the GPU, with {conditions}", [("", *memories["stock"]), *cells], {}))
    typer.echo(_MEMORY_BASIS)
    if memories["stock"]["decoding"] is None:
        typer.echo("This model's decoder has not been measured, and is left out of the peak.")
    elif any(own["peak"] == own["decoding"] for own in memories.values()):
        typer.echo("Decoding sets the peak. If it does not fit, generate decodes in tiles, which need less.")


def _named_settings(flags: dict[str, Any]) -> dict[str, Any]:
    from radial_attn.generation.request.job import attention_settings
    from radial_attn.masks.adaptive.levels import LEVELS
    from radial_attn.masks.trained import TrainedMask

    given = {name: value for name, value in flags.items() if value is not None}
    if given.keys() & {"quality", "tolerance", "pattern", "density", "decay_factor", "block_size", "warmup_density"}:
        settings = attention_settings(given)
        if isinstance(settings.mask, TrainedMask):
            raise InputError(f"estimate covers neither VSA nor SLA: {_UNMEASURED}")
        settings = settings.or_default_level() if "warmup_density" in given else settings
        if settings.tolerance is not None:
            return {f"tolerance {settings.tolerance:g}": settings}
        return {given.get("pattern") or settings.quality or "radial": settings}
    levels = {level: attention_settings({**given, "quality": level}) for level in reversed(list(LEVELS))}
    return {"radial": attention_settings({**given, "pattern": "radial"}), **levels}

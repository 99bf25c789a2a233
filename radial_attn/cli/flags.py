"""The flags that several commands share, and the parsing of their values.

Each key is the keyword of the function that the command calls. Spellings with underscores are those of the original
Radial Attention scripts.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from radial_attn.cli.command import Flags, flag
from radial_attn.errors import InputError, positive_number, whole_number
from radial_attn.families import Preset, named_preset
from radial_attn.generation.options import Dtype, flag_name

_STEPS = "COUNT|FRACTION"

QUALITY = flag(
    str | None,
    "How close to stay to dense attention. The levels are a --tolerance of 0.045, 0.03 and 0.012. Default: balanced, "
    "unless another flag asks for the radial mask.",
    metavar="fast|balanced|best",
)
MODEL = flag(
    str | None, "A folder, Hugging Face id or preset name. Default: a small built-in model.", "--model", "--model_id"
)
JSON_FILE = flag(Path | None, "Also write the results to this file.", "--json")
SIZE: Flags = {
    "size": flag(str | None, "Height, width and frames in one, such as 480x832x81.", metavar="HEIGHTxWIDTHxFRAMES"),
    "height": flag(int | None, "The height of the video in pixels."),
    "width": flag(int | None, "The width of the video in pixels."),
    "frames": flag(int | None, "The number of video frames.", "--frames", "--num_frames"),
}
RUN: Flags = {
    **SIZE,
    "steps": flag(int | None, "The number of denoising steps."),
    "guidance": flag(float | None, "The guidance scale. At 1, each step runs one forward pass instead of two."),
}
MASK: Flags = {
    "pattern": flag(
        str | None,
        "The kind of attention. radial is the model's published fixed mask. adaptive chooses blocks from Q and K in "
        "each call. dense skips nothing. A model that was trained with VSA or SLA runs that, and needs no flag.",
        metavar="radial|adaptive|dense|wan|hunyuan",
    ),
    "decay_factor": flag(
        float | None, "Scales the radial mask's band width. Smaller is sparser.", "--decay-factor", "--decay_factor"
    ),
    "block_size": flag(int | None, "The side of an attention block in tokens. Default: 128.", metavar="128|64"),
}
DENSITY = flag(
    float | None, "The largest fraction of blocks to compute. It replaces --decay-factor. Default for adaptive: 0.15."
)
KERNELS: Flags = {
    "dense_layers": flag(int | None, "How many of the first layers run dense.", "--dense-layers", "--dense_layers"),
    "backend": flag(str, "The kernel, such as hopper, triton or int8. See `radial-attn doctor`.", metavar="NAME"),
    "compile": flag(bool, "Use torch.compile on the transformer blocks. Worth it for long runs only.", "--compile"),
}
ATTENTION: Flags = {
    "tolerance": flag(
        float | None,
        "The relative error that an attention call may have, such as 0.03. Each head gets the blocks that it needs.",
    ),
    **MASK,
    "density": flag(
        float | None,
        "The largest fraction of blocks to compute. With --quality or --tolerance it is a ceiling on the mean. Alone, "
        "it sizes the radial mask in place of --decay-factor. Default for --pattern adaptive: 0.15.",
    ),
    "dense_steps": flag(
        str | None,
        "How many of the first steps are the warm-up, which runs dense or at a quarter of the tolerance.",
        "--dense-steps",
        "--dense_timesteps",
        metavar=_STEPS,
    ),
    "warmup_density": flag(float | None, "With adaptive attention, like --density for the --dense-steps. 1 is dense."),
    "dense_last_steps": flag(str | None, "How many of the last steps run dense.", metavar=_STEPS),
    **KERNELS,
}
DEVICE: Flags = {
    "device": flag(str | None, "The device, such as cuda:1 or cpu. Default: a GPU if there is one."),
    "dtype": flag(Dtype | None, "The precision. Default: bfloat16 on a GPU and float32 on a CPU."),
    "tile_vae": flag(bool | None, "Run the VAE in tiles. Default: set by the model.", "--tile-vae/--no-tile-vae"),
}


def picture_flag(default: str) -> Any:
    return flag(Path | None, f"A .png, .svg or .pdf file. Default: {default}, numbered if it exists.", "--output", "-o")


def parse_pixel(query: str | None) -> tuple[int, int, int] | None:
    if query is None:
        return None
    try:
        x, y, frame = map(int, query.split(","))
    except ValueError:
        raise InputError(f"--query takes three whole numbers, X,Y,FRAME, such as 400,240,40, not {query!r}") from None
    return x, y, frame


def parse_steps(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags with `--dense-steps` and `--dense-last-steps` as an int (a count) or a float (a fraction)."""
    return flags | {name: _count_or_fraction(name, flags[name]) for name in ("dense_steps", "dense_last_steps")}


def _count_or_fraction(name: str, text: str | None) -> int | float | None:
    if text is None:
        return None
    with suppress(ValueError):
        if text.isdigit():
            return int(text)
        if 0 <= float(text) <= 1:
            return float(text)
    raise InputError(f"{flag_name(name)} takes a count such as 12, or a fraction of the run such as 0.25, not {text!r}")


def chosen_rows(only: Sequence[str] | None, known: Collection[str]) -> list[str]:
    for name in only or ():
        if name not in known:
            raise InputError(f"unknown row {name!r} for --only; choose from {', '.join(known)}")
    return list(only or known)


def pop_run_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the flags of `RUN`, and return those that were given."""
    return {name: value for name in RUN if (value := flags.pop(name, None)) is not None}


def preset_with(name: str, run: dict[str, Any]) -> Preset:
    """The named preset, with its size, steps and guidance overridden by the result of `pop_run_flags`."""
    from radial_attn.layout.block_layout import check_tokens

    preset = replace(named_preset(name), **run)
    check_tokens(preset.grid().tokens)
    whole_number("--steps", preset.steps)
    positive_number("--guidance", preset.guidance)
    return preset

"""`radial-attn mask`."""

from pathlib import Path
from typing import Any

import typer

from radial_attn.cli.command import Flags, flag, with_flags
from radial_attn.cli.flags import DENSITY, MASK, SIZE, parse_pixel, picture_flag
from radial_attn.errors import InputError
from radial_attn.io.files import output_path

_FLAGS: dict[str, Flags] = {
    "Size": {
        "model": flag(str, "A preset's name, a folder or a Hugging Face id. It sets every default below."),
        **SIZE,
        "latent_frames": flag(int | None, "The number of latent frames. With --tokens-per-frame it replaces the size."),
        "tokens_per_frame": flag(int | None, "The number of tokens in one latent frame."),
        "text_tokens": flag(int | None, "The number of text tokens that join self-attention."),
    },
    "Mask": {**MASK, "pattern": flag(str | None, "The name of the mask.", metavar="wan|hunyuan"), "density": DENSITY},
    "Output": {
        "query": flag(
            str | None, "Draw the tokens that this pixel attends to, not the block mask.", metavar="X,Y,FRAME"
        ),
        "output": picture_flag("mask.png"),
        "save": flag(Path | None, "Also write the layout to this file, for BlockLayout.load."),
    },
}


@with_flags(_FLAGS, {"model": "wan2.1-1.3b", "block_size": 128})
def mask(model: str, query: str | None, output: Path | None, save: Path | None, **flags: Any) -> None:
    """Draw the radial mask for a video size or for token counts."""
    from radial_attn.generation.mask_picture import draw_radial_mask
    from radial_attn.runtime import Settings

    settings = Settings(**{name: flags[name] for name in _FLAGS["Mask"]})
    size = flags["height"], flags["width"], flags["frames"]
    counts = flags["latent_frames"], flags["tokens_per_frame"]
    if counts.count(None) == 1:
        raise InputError("--latent-frames and --tokens-per-frame go together; give both")
    if None not in counts and (*size, query) != (None,) * 4:
        raise InputError(
            "token counts replace --size, --height, --width and --frames, which --query needs; give one kind"
        )
    pixel, given = parse_pixel(query), None if None in counts else counts
    with output_path(output, "mask.png") as picture:
        typer.echo(draw_radial_mask(model, settings, picture, save, size, given, flags["text_tokens"], pixel))
    for path in filter(None, (picture, save)):
        typer.echo(f"Wrote {path}")

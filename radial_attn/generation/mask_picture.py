"""The picture that `radial-attn mask` draws, for a video size or for token counts."""

from dataclasses import replace
from pathlib import Path

from radial_attn.errors import InputError, whole_number
from radial_attn.families import PRESETS
from radial_attn.generation.loading.checkpoint import read_checkpoint
from radial_attn.generation.request.sizes import token_of, whole_latent_frames
from radial_attn.io.files import check_no_overlap, check_writable
from radial_attn.plotting import figures
from radial_attn.runtime.settings import Settings


def draw_radial_mask(
    model: str,
    settings: Settings,
    output: Path,
    save: Path | None,
    size: tuple[int | None, int | None, int | None],
    counts: tuple[int, int] | None,
    text_tokens: int | None,
    query: tuple[int, int, int] | None,
) -> str:
    """Write the picture, and with `save` the layout. Returns the two lines that describe them.

    Args:
        size: Height, width and frames, with None for the preset's.
        counts: In place of a size, the latent frames and the tokens in each.
        query: The x, y and frame of a pixel, to draw what it sees in place of the block mask.
    """
    figures.check_picture_output(output)
    if save is not None:
        check_writable(save)
    checkpoint = None if model in PRESETS else read_checkpoint(model)
    check_no_overlap({"--output": output, "--save": save}, checkpoint.files() if checkpoint else ())
    preset = checkpoint.preset if checkpoint else PRESETS[model]
    settings = settings.filled_from(preset.settings)

    if counts is None:
        own = preset.height, preset.width, preset.frames
        height, width, frames = (default if given is None else given for given, default in zip(size, own, strict=True))
        preset = replace(preset, height=height, width=width, frames=whole_latent_frames(frames, preset))
        grid, heading = preset.grid(), f"{preset.name}, {height}x{width}x{preset.frames}: "
    else:
        frames, frame = whole_number("--latent-frames", counts[0]), whole_number("--tokens-per-frame", counts[1])
        grid, heading = replace(preset.grid(), frames=frames, tokens_per_frame=frame, columns=None), ""
    if text_tokens is not None:
        grid = replace(grid, text_tokens=whole_number("--text-tokens", text_tokens, minimum=0))
    place = None if query is None else token_of(query, preset, grid)

    if (layout := settings.mask.prepare(grid, settings).layout) is None:
        raise InputError(
            f"the blocks of {settings.pattern!r} depend on the video; draw adaptive attention's with generate --query"
        )
    if layout.heads is not None:
        raise InputError(f"the pattern {settings.pattern!r} has no one layout for all heads, so it cannot be drawn")
    heading += f"{grid.frames:,} latent frames x {grid.tokens_per_frame:,} tokens"
    heading += f" + {grid.text_tokens:,} text" if grid.text_tokens else ""
    aims = (("decay", settings.decay_factor), ("target", settings.density))
    aim = "".join(f"{name} {value:g}, " for name, value in aims if value is not None)
    detail = f"{settings.pattern} pattern, {aim}blocks of {settings.block_size}: density {layout.density:.3f}"
    if query is None or place is None or grid.columns is None:
        figure = figures.draw_mask(layout, grid, f"{heading}\n{detail}")
    else:
        seen = figures.seen_by(layout, grid, place[0], place[1] * grid.columns + place[2])
        title = f"{heading}\nthe pixel at x,y,frame = {','.join(map(str, query))} sees {seen.mean():.0%} of the video"
        figure = figures.draw_query(seen.reshape(grid.frames, -1, grid.columns), place, title)
    figures.save_picture(figure, output)
    if save is not None:
        layout.save(save)
    return f"{heading}\n{detail}"

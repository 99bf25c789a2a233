"""The size of a video: its defaults, and the rules that a model sets for it."""

import math
import warnings

from radial_attn.errors import InputError, check_video_size, whole_number
from radial_attn.families import Preset
from radial_attn.grid import TokenGrid, ceil_div
from radial_attn.layout.block_layout import check_tokens
from radial_attn.runtime import Settings

_MAX_FRAME_PIXELS = 8192 * 16_384  # ffmpeg holds no frame of twice as many


def whole_latent_frames(frames: int, preset: Preset) -> int:
    """A count that the VAE can make, rounded as the pipeline would round it."""
    rounded = preset.whole_frames(whole_number("--frames", frames))
    if rounded != frames:
        group = preset.vae_clip[0] if preset.vae_clip else preset.vae_stride[0]
        rule = f"{group}n + {rounded % group}"
        warnings.warn(f"{preset.name} makes {rule} frames, so {frames} becomes {rounded}", stacklevel=2)
    return rounded


def picture_size(
    height: int | None, width: int | None, preset: Preset, source: tuple[int, int] | None
) -> tuple[int, int]:
    """The height and width. What is not given is the preset's, or keeps the shape of a `source` (height, width)."""
    if source is None or _has_one_size(preset):
        return preset.height if height is None else height, preset.width if width is None else width

    def snap(side: float) -> int:
        return max(1, round(side / preset.size_step)) * preset.size_step

    shape = source[0] / source[1]
    if height is not None:
        return height, snap(height / shape) if width is None else width
    if width is not None:
        return snap(width * shape), width
    area = preset.height * preset.width
    return snap(math.sqrt(area * shape)), snap(math.sqrt(area / shape))


def check_size(height: int, width: int, frames: int, preset: Preset, settings: Settings) -> None:
    """Refuse now what the pipeline would refuse, or fail on, after loading."""
    check_video_size(height, width, frames)
    grid = preset.grid(height, width, frames)
    check_tokens(grid.tokens)
    if _has_one_size(preset) and (height, width) != (preset.height, preset.width):
        raise InputError(f"this model only makes {preset.height}x{preset.width}; leave out --height and --width")
    if preset.transformer_class.startswith("LTX2") and min(height, width) < (least := 2 * preset.vae_stride[1]):
        raise InputError(f"{preset.name}'s decoder needs at least {least} pixels a side, not {height}x{width}")
    limit = preset.config.get("rope_max_seq_len") or math.inf
    if max(grid.frames, height // preset.size_step, width // preset.size_step) > limit:
        raise InputError(
            f"this model has positions for at most {(limit - 1) * preset.vae_stride[0] + 1:,} frames and "
            f"{limit * preset.size_step:,} pixels a side, not {height}x{width}x{frames}; ask for less"
        )
    # This refuses what is too large to hold, and the radial masks keep their result for the first forward.
    settings.mask.loaded(settings).prepare(grid, settings)
    if height * width > _MAX_FRAME_PIXELS:
        raise InputError(
            f"the size is too large: a frame may have {_MAX_FRAME_PIXELS:,} pixels, not {height}x{width}; ask for less"
        )


def _has_one_size(preset: Preset) -> bool:
    return bool(preset.config.get("use_learned_positional_embeddings"))


def token_of(query: tuple[int, int, int], preset: Preset, grid: TokenGrid) -> tuple[int, int, int]:
    """The latent frame, row and column of the token that holds a pixel."""
    x, y, frame = query
    if not (0 <= x < preset.width and 0 <= y < preset.height and 0 <= frame < preset.frames):
        raise InputError(
            f"--query {x},{y},{frame} lies outside the video; X, Y and FRAME run from 0 to "
            f"{preset.width - 1}, {preset.height - 1} and {preset.frames - 1}"
        )
    # Counted from the end, because the first latent frame holds one frame of video and the others hold several.
    stride = preset.vae_stride[0]
    if preset.vae_clip is not None:  # each clip begins with such a frame
        clips, within = divmod(frame, preset.vae_clip[0])
        latent = clips * ceil_div(preset.vae_clip[0], stride) + ceil_div(within, stride)
        return latent, y // preset.size_step, x // preset.size_step
    from_end = (preset.frames - 1) // stride - ceil_div(frame, stride)
    latent = grid.frames - 1 - from_end // (preset.config.get("patch_size_t") or 1)
    return latent, y // preset.size_step, x // preset.size_step

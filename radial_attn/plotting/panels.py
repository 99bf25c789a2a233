"""The video that `compare` writes: the runs side by side, and under each one its difference from the dense run."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageChops, ImageDraw

GAIN = 4  # differences are amplified, because most would be too dark to see


def comparison_video(
    dense: np.ndarray, others: Sequence[tuple[str, np.ndarray]], floor: np.ndarray | None
) -> np.ndarray:
    """Videos are uint8 `[frames, height, width, 3]`. The difference of the `floor` goes under the dense video."""
    above = [("dense", dense), *others]
    below = [("", dense) if floor is None else (f"rounding alone, x{GAIN}", floor)]
    below += [(f"difference, x{GAIN}", video) for _, video in others]
    columns = [
        np.concatenate([_titled(*top), _titled(name, _difference(dense, video))], axis=1)
        for top, (name, video) in zip(above, below, strict=True)
    ]
    return np.concatenate(columns, axis=2)


def _difference(dense: np.ndarray, other: np.ndarray) -> np.ndarray:
    pairs = zip(map(Image.fromarray, dense), map(Image.fromarray, other), strict=True)
    return np.stack([np.asarray(ImageChops.difference(a, b).point(lambda value: GAIN * value)) for a, b in pairs])


def _titled(title: str, video: np.ndarray) -> np.ndarray:
    frames, height, width, _ = video.shape
    half = max(8, height // 48 * 2)  # even, as the codecs need
    strip = Image.new("RGB", (width, 2 * half))
    draw = ImageDraw.Draw(strip)
    size = 1.4 * half * min(1, 0.95 * width / max(1, draw.textlength(title, font_size=1.4 * half)))
    draw.text((width / 2, half), title, anchor="mm", font_size=max(1, size))
    return np.concatenate([np.broadcast_to(np.asarray(strip), (frames, 2 * half, width, 3)), video], axis=1)

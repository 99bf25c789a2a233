"""Converting images of more than 8 bits a channel to 8 bits. An unusable image raises `ValueError`."""

from typing import Any

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    COMPRESSION,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    SAMPLEFORMAT,
)

_SIGNED, _WHITE_IS_ZERO, _PLANES, _UNCOMPRESSED = 2, 0, 2, 1  # values that those tags take
_NEARLY_BLACK = 16  # of 255. A camera's 12-bit values stay below it when they are saved in 16 bits as they are.
_UNDERSHOOT = 0.25  # of white. Sharpening leaves values a little below black.


def in_8_bits(image: Image.Image, tags: Any) -> Image.Image:
    """Rescale the values, which Pillow's `convert` would clip. `tags` are a TIFF's tags, and otherwise empty."""
    bits, is_signed = tags.get(BITSPERSAMPLE, (8,))[0], tags.get(SAMPLEFORMAT, (1,))[0] == _SIGNED
    is_compressed = tags.get(COMPRESSION, _UNCOMPRESSED) != _UNCOMPRESSED
    # Pillow opens these two kinds, and scrambles their values.
    if bits > 8 and len(image.getbands()) > 1 and tags.get(PLANAR_CONFIGURATION) == _PLANES and not is_compressed:
        raise ValueError(f"it keeps each {bits}-bit channel in a plane of its own")
    if image.mode in ("I", "F") and is_compressed and tags.prefix == b"MM":
        raise ValueError(f"its {bits}-bit values are both big-endian and compressed")

    if image.mode == "F":
        levels = _float_levels(np.nan_to_num(np.asarray(image)))
    elif image.mode.startswith("I") or is_signed:
        levels = _integer_levels(np.asarray(image), bits if tags else 16, is_signed)
    else:
        levels = None
    if levels is not None:
        image = Image.fromarray(255 - levels if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO else levels)
    elif bits > 8 and np.asarray(image.convert("RGB")).max() < _NEARLY_BLACK:  # Pillow has kept the top 8 bits
        raise ValueError(f"its values fill so little of their {bits} bits that it would be nearly black")
    return image


def _float_levels(values: np.ndarray) -> np.ndarray:
    """Map 0 to 1 onto 0 to 255. Highlights may exceed 1, but most non-zero values must not."""
    if values.min() < -_UNDERSHOOT:
        raise ValueError(f"its floating-point values run from {values.min():g}, where black is 0")
    if (values > 1).sum() > (values > 0).sum() / 2:
        raise ValueError(f"its floating-point values run to {values.max():g}, where white is 1")
    return (values.clip(0, 1) * 255).round().astype(np.uint8)


def _integer_levels(values: np.ndarray, bits: int, is_signed: bool) -> np.ndarray:
    # Whatever the file says, Pillow reads 32-bit values as signed and 8-bit values as unsigned.
    values = values.astype(f"{'i' if is_signed else 'u'}{values.itemsize}").astype(np.int64)
    if values.min() < 0:
        raise ValueError(f"its values run from {values.min()}, where black is 0")
    used, top = bits - is_signed, int(values.max())
    if bits == 32:  # programs save 8-bit and 16-bit pictures in their usual integer type
        used = next(depth for depth in (8, 16, used) if top < 2**depth)
    levels = (values.clip(max=2**used - 1) * 256 >> used).astype(np.uint8)
    if top and levels.max() < _NEARLY_BLACK:
        raise ValueError(f"its values run to {top:,}, where white is {2**used - 1:,}, so it would be nearly black")
    return levels

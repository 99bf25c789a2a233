"""Reading a picture as a viewer shows it."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageCms, ImageOps

from radial_attn.errors import InputError, one_line
from radial_attn.io.bit_depth import in_8_bits

_ROUNDING = 1  # of 255. The many profiles of sRGB differ by this much.
_DISPLAY_GAMMA = 2.2


def read_image(path: Path) -> Image.Image:
    """The picture upright, in 8-bit sRGB, and on white where it is transparent."""
    refusal = f"cannot read an image from {str(path)!r}"
    if not path.is_file():
        raise InputError(f"{refusal}: there is no such file")
    try:
        with Image.open(path) as file:
            image = in_8_bits(ImageOps.exif_transpose(file), getattr(file, "tag_v2", {}))
            alpha = image.convert("RGBA").getchannel("A")
            colours = Image.merge("RGBA", (*_in_srgb(image, file.info, path).split(), alpha))
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), colours).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{refusal} ({one_line(error)}); give a PNG or JPEG of 8 bits a channel") from error


def fill(image: Image.Image, height: int, width: int) -> Image.Image:
    """Scale and centre-crop to the video's size, where a pipeline would stretch."""
    return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)


def _in_srgb(image: Image.Image, info: dict[Any, Any], path: Path) -> Image.Image:
    """Convert to sRGB through the ICC profile or a PNG's gamma. An image that is already sRGB is unchanged."""
    plain = shown = image.convert("RGBA").convert("RGB")
    if icc := info.get("icc_profile"):
        try:
            shown = _through_profile(image if image.mode == "CMYK" else plain, icc)
        except (ImageCms.PyCMSError, ValueError) as error:
            warnings.warn(
                f"the colour profile of {str(path)!r} is unusable ({error}), so sRGB is assumed", stacklevel=2
            )
    elif (gamma := info.get("gamma")) and "srgb" not in info:
        shown = plain.point(lambda level: round(255 * (level / 255) ** (1 / (gamma * _DISPLAY_GAMMA))))
    return shown if np.asarray(ImageChops.difference(shown, plain)).max() > _ROUNDING else plain


def _through_profile(image: Image.Image, icc: bytes) -> Image.Image:
    """`image` is in RGB or CMYK."""
    profile = ImageCms.getOpenProfile(io.BytesIO(icc))
    space = profile.profile.xcolor_space.strip()
    if space == "GRAY" and (grey := image.convert("L")).convert(image.mode).tobytes() == image.tobytes():
        image = grey
    elif space != image.mode:
        raise ValueError(f"it is for {space}, and the picture is in {image.mode}")
    converted = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    assert converted is not None
    return converted

"""Deep TIFFs and colour profiles."""

import struct
from pathlib import Path

import numpy as np
import pytest
import skimage
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from radial_attn import InputError
from radial_attn.io.image import read_image

RAMP = np.tile(np.arange(0, 256, 17), (4, 1))
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def read_tiff(tmp_path, values, **layout):
    tifffile.imwrite(tmp_path / "a.tiff", values, **layout)
    return np.asarray(read_image(tmp_path / "a.tiff")).astype(int)


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("i4", 255), ("u4", 255), ("i4", 2**16 - 1), ("i4", 2**31 - 1), ("u4", 2**32 - 1), ("i2", 2**15 - 1),
     ("u2", 2**16 - 1), (">u2", 2**16 - 1), (">i4", 255), ("f4", 1)],
)  # fmt: skip
def test_a_deep_grey_tiff_gives_its_picture(tmp_path, dtype, white):
    assert np.abs(read_tiff(tmp_path, (RAMP * white / 255).astype(dtype)) - RAMP[..., None]).max() <= 1


def test_a_deep_tiff_in_colour_or_with_white_at_zero(tmp_path):
    colour = np.stack([RAMP, 255 - RAMP, RAMP // 2], -1)
    assert np.array_equal(read_tiff(tmp_path, (colour * 257).astype("u2")), colour)
    assert np.array_equal(read_tiff(tmp_path, (RAMP * 257).astype("u2"), photometric="miniswhite")[..., 0], 255 - RAMP)


@pytest.mark.parametrize(
    ("values", "layout", "cause"),
    [
        (RAMP.astype("u2"), {}, "run to 255, where white is 65,535"),
        ((RAMP * 16).astype("u2"), {}, "nearly black"),
        ((RAMP * 4).astype("i4"), {}, "nearly black"),
        (np.stack([RAMP] * 3, -1).astype("u2"), {}, "nearly black"),
        ((RAMP - 128).astype("i2"), {}, "run from -128"),
        ((RAMP / 127.5 - 1).astype("f4"), {}, "run from -1"),
        ((RAMP * (RAMP > 200)).astype("f4"), {}, "run to 255, where white is 1"),
        (np.stack([RAMP * 257] * 3).astype("u2"), {"photometric": "rgb", "planarconfig": "separate"}, "a plane"),
        ((RAMP / 255).astype(">f4"), {"compression": "zlib"}, "big-endian"),
    ],
)
def test_a_deep_tiff_that_would_be_misread_is_refused(tmp_path, values, layout, cause):
    with pytest.raises(InputError, match=cause):
        read_tiff(tmp_path, values, **layout)


def test_a_linear_picture_is_lighter_whatever_its_profile_is_called(tmp_path):
    curve = SRGB.index(b"para")  # all three channels share it
    linear = SRGB[: curve + 8] + struct.pack(">HHI", 0, 0, 2**16) + SRGB[curve + 16 :]
    assert "sRGB".encode("utf-16-be") in linear
    Image.new("RGB", (4, 4), (55,) * 3).save(tmp_path / "a.png", icc_profile=linear)
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == pytest.approx((128,) * 3, abs=1)


@pytest.mark.parametrize(("gamma", "seen"), [(100_000, 127), (45_455, 55)])
def test_a_png_with_no_profile_follows_its_gamma(tmp_path, gamma, seen):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", gamma))
    Image.new("RGB", (4, 4), (55,) * 3).save(tmp_path / "a.png", pnginfo=chunks)
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (seen,) * 3


def test_a_photo_in_srgb_keeps_every_bit():
    """A batch's file names come from these bytes."""
    path = Path(skimage.data_dir, "astronaut.png")
    with Image.open(path) as photo:
        assert photo.info["icc_profile"] and read_image(path).tobytes() == photo.tobytes()

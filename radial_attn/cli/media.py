"""Reading the image or video that a generation starts from."""

from contextlib import closing
from itertools import islice
from pathlib import Path

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageOps

from radial_attn.errors import InputError, one_line


def read_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, and on white where it is transparent."""
    _check_file(path, "an image")
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read an image from {str(path)!r} ({one_line(error)}); give a PNG or JPEG") from error


def read_video(path: Path, max_frames: int) -> tuple[list[Image.Image], float | None]:
    """The first frames of a video, and its frame rate if it states one."""
    _check_file(path, "a video")
    refusal = InputError(
        f"cannot read a video from {str(path)!r}: ffmpeg finds no frames in it; give an MP4 or the like"
    )
    try:
        with closing(imageio_ffmpeg.read_frames(str(path.resolve()))) as reader:
            stream = next(reader)
            frames = [Image.frombytes("RGB", stream["size"], data) for data in islice(reader, max_frames)]
    except (OSError, RuntimeError) as error:
        raise refusal from error
    if not frames:
        raise refusal
    return frames, stream.get("fps") or None


def fill(image: Image.Image, height: int, width: int) -> Image.Image:
    """Scale and centre-crop to the video's size, where a pipeline would stretch."""
    return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)


def _check_file(path: Path, kind: str) -> None:
    if not path.is_file():
        raise InputError(f"cannot read {kind} from {str(path)!r}: there is no such file")

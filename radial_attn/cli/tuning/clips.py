"""The folder of training clips: finding them, reading their captions and decoding their frames."""

import subprocess
import warnings
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from radial_attn.cli.lora_record import LoraRecord
from radial_attn.cli.prompts import read_caption
from radial_attn.errors import InputError
from radial_attn.files import file_sha256

_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".flv", ".gif")


@dataclass(frozen=True)
class Clip:
    """`digest` is of the video's bytes."""

    path: Path
    digest: str
    caption: str


def find_videos(folder: Path) -> dict[Path, Path | None]:
    """Each video in and under a folder, with its caption file. Hidden files, such as macOS adds, are passed over."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {str(folder)!r}; give one that holds videos and their .txt captions")
    files = sorted(
        path
        for path in folder.rglob("*")
        if not path.is_dir() and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    captions = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    videos = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not videos:
        raise InputError(f"{str(folder)!r} holds no videos; their names end in {', '.join(_SUFFIXES)}")
    if spare := sorted(captions.keys() - {*videos, *(video.with_suffix("") for video in videos)}):
        others = f" and {len(spare) - 1} more" if spare[1:] else ""
        warnings.warn(f"no video goes with {str(captions[spare[0]])!r}{others}", stacklevel=2)
    return {video: captions.get(video.with_suffix("")) or captions.get(video) for video in videos}


def caption_of(video: Path, file: Path | None) -> str:
    if file is None:
        raise InputError(f"{str(video)!r} has no caption; write one in {video.with_suffix('.txt').name!r}")
    return read_caption(file)


def digest_of(video: Path) -> str:
    if not video.is_file():
        raise InputError(f"cannot read {str(video)!r}: it is a broken link or not a regular file; remove it")
    try:
        return file_sha256(video)
    except OSError as error:
        raise InputError(f"cannot read {str(video)!r}: {error.strerror}") from error


def check_video(video: Path, size: LoraRecord) -> float | None:
    """Raise unless `decode` will succeed. Returns the clip's own frame rate, if it states one."""
    _decode(video, size, 16, 16)
    with closing(imageio_ffmpeg.read_frames(str(video.resolve()))) as reader:
        return next(reader).get("fps") or None


def decode(video: Path, size: LoraRecord) -> np.ndarray:
    """The clip's start, resampled in time, scaled and centre-cropped: uint8 `[frames, height, width, 3]`."""
    return _decode(video, size, size.height, size.width)


def _decode(video: Path, size: LoraRecord, height: int, width: int) -> np.ndarray:
    cover = f"'ceil(max({width},{height}*dar))':'ceil(max({height},{width}/dar))'"
    filters = f"fps={size.fps},scale={cover}:flags=lanczos,format=rgb24,crop={width}:{height}"
    source = (imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-nostdin", "-xerror", "-i", f"file:{video}")
    done = subprocess.run(
        (*source, "-an", "-vf", filters, "-frames:v", str(size.frames), "-f", "rawvideo", "-"), capture_output=True
    )
    count = len(done.stdout) // (height * width * 3)
    if done.returncode != 0 or count == 0 or (count < size.frames and done.stderr.strip()):
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0].rpartition("] ")[2]
        raise InputError(f"cannot read {str(video)!r} ({cause or 'it has no frames'}); replace or remove it")
    if count < size.frames:
        raise InputError(
            f"{str(video)!r} is too short: it has {count} frames at {size.fps:g} a second, and {size.frames} are "
            "needed; remove it, or lower --frames"
        )
    return np.frombuffer(done.stdout, np.uint8).reshape(count, height, width, 3)

"""The folder of training clips: finding them, reading their captions and decoding their frames."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from radial_attn.errors import InputError
from radial_attn.generation.loading.lora.record import LoraRecord
from radial_attn.io.files import file_sha256
from radial_attn.io.prompts import Prompt, read_caption
from radial_attn.io.video_reader import Video
from radial_attn.training.captions import key_of, listed_captions

_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".flv", ".gif")


@dataclass(frozen=True)
class Clip:
    """`digest` is the SHA-256 of the video file."""

    path: Path
    digest: str
    caption: str


def find_videos(folder: Path) -> dict[Path, Path | Prompt | None]:
    """Each video in and under a folder, with its caption file, or else its caption from a list."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {str(folder)!r}; give one that holds videos and their .txt captions")
    files = sorted(_files_under(folder))
    videos = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not videos:
        raise InputError(f"{str(folder)!r} holds no videos; their names end in {', '.join(_SUFFIXES)}")
    listed, lists = listed_captions(files)
    captions = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt" and path not in lists}
    spare = [str(captions[stem]) for stem in sorted(captions.keys() - {*videos, *(v.with_suffix("") for v in videos)})]
    spare += sorted(listed.keys() - set(map(key_of, videos)))
    if spare:
        others = f" and {len(spare) - 1} more" if spare[1:] else ""
        warnings.warn(f"no video goes with {spare[0]!r}{others}", stacklevel=2)
    return {
        video: captions.get(video.with_suffix("")) or captions.get(video) or listed.get(key_of(video))
        for video in videos
    }


def _files_under(folder: Path) -> Iterator[Path]:
    """Walk a folder, following links but visiting each folder once, and skipping hidden files."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in visited else sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in names if real not in visited and not name.startswith("."))
        visited.add(real)


def caption_of(video: Path, source: Path | Prompt | None) -> str:
    if isinstance(source, Path):
        return read_caption(source)
    if source is None or not source.text:
        raise InputError(f"{str(video)!r} has no caption; write one in {video.with_suffix('.txt').name!r}")
    if source.fault:
        raise InputError(f"cannot use the caption of {str(video)!r}, on line {source.line}: {source.fault}")
    return source.text


def digest_of(video: Path) -> str:
    if not video.is_file():
        raise InputError(f"cannot read {str(video)!r}: it is a broken link or not a regular file; remove it")
    try:
        return file_sha256(video)
    except OSError as error:
        raise InputError(f"cannot read {str(video)!r}: {error.strerror}") from error


def check_video(video: Path, size: LoraRecord) -> float | None:
    """Raise unless `decode` will succeed. Returns the clip's own frame rate, if it states one."""
    opened = Video.open(video)
    _whole_clip(opened, size, 16, 16)
    return opened.fps


def decode(video: Path, size: LoraRecord) -> np.ndarray:
    """The clip's start, resampled in time, scaled and centre-cropped: uint8 `[frames, height, width, 3]`."""
    return _whole_clip(Video.open(video), size, size.height, size.width)


def _whole_clip(video: Video, size: LoraRecord, height: int, width: int) -> np.ndarray:
    frames = video.read(size.frames, size.fps, (height, width))
    if len(frames) < size.frames:
        raise InputError(
            f"{str(video.path)!r} is too short: it has {len(frames)} frames at {size.fps:g} a second, and "
            f"{size.frames} are needed; remove it, or lower --frames"
        )
    return frames

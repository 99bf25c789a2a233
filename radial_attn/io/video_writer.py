"""Encoding a video with ffmpeg. If that fails, the frames are saved as `.npy` and any existing file is kept."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
import wave
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import imageio_ffmpeg
import numpy as np

from radial_attn.errors import InputError, RadialError, one_line
from radial_attn.io.files import check_writable, replacing

logger = logging.getLogger(__name__)

# Players assume BT.709 for HD video, but ffmpeg converts to BT.601 by default.
_BT709 = (
    "-vf",
    "scale=out_color_matrix=bt709:out_range=tv:flags=bicubic+accurate_rnd,format=yuv420p,"
    "setparams=colorspace=bt709:color_primaries=bt709:color_trc=bt709:range=tv",
)
# x264 would start only once it has 40 frames, which is half of a video that is still being decoded.
_H264 = ("-c:v", "libx264", "-crf", "16", "-rc-lookahead", "10", *_BT709)
_GIF_FPS_LIMIT, _GIF_FPS_IN_BROWSERS = 100, 50  # a GIF counts hundredths of a second, and browsers want at least two
ENCODER_FLAGS = {
    ".mp4": (*_H264, "-movflags", "+faststart"),
    ".mov": _H264,
    ".mkv": _H264,
    ".webm": ("-c:v", "libvpx-vp9", "-crf", "24", "-b:v", "0", *_BT709),
    ".gif": ("-vf", "split[a][b];[a]palettegen[p];[b][p]paletteuse"),
}
_AAC = ("-c:a", "aac", "-b:a", "192k")
_SOUND_FLAGS = {".mp4": _AAC, ".mov": _AAC, ".mkv": _AAC, ".webm": ("-c:a", "libopus", "-b:a", "160k")}


@dataclass(frozen=True)
class Sound:
    """`samples` is float `[samples, channels]`, from -1 to 1. `rate` is the sample rate in Hz."""

    samples: np.ndarray
    rate: int

    def write_wav(self, path: Path) -> None:
        with path.open("wb") as file, wave.open(file, "wb") as wav:
            wav.setparams((self.samples.shape[1], 2, self.rate, 0, "NONE", ""))
            wav.writeframes((self.samples * 32767).round().astype(np.int16).tobytes())


def check_video_output(path: Path, fps: float, has_sound: bool = False) -> None:
    """Raise now if `write_video` would fail later, by encoding a few trial frames."""
    check_writable(path)
    if path.suffix.lower() not in ENCODER_FLAGS:
        raise InputError(f"cannot write {str(path)!r}: end the name with one of {', '.join(ENCODER_FLAGS)}")
    if path.suffix.lower() == ".gif" and fps > _GIF_FPS_LIMIT:
        raise InputError(
            f"a GIF holds at most {_GIF_FPS_LIMIT} frames a second, not {fps:g}; lower --fps, or write an .mp4"
        )
    if path.suffix.lower() == ".gif" and fps > _GIF_FPS_IN_BROWSERS:
        warnings.warn(f"browsers slow down a GIF of over {_GIF_FPS_IN_BROWSERS} frames a second", stacklevel=2)
    if has_sound and path.suffix.lower() not in _SOUND_FLAGS:
        warnings.warn("a GIF holds no sound; write an .mp4 to keep it", stacklevel=2)
    silence = Sound(np.zeros((4800, 2)), 48_000) if has_sound else None
    with tempfile.TemporaryDirectory() as folder:
        try:
            with _ffmpeg(Path(folder, f"trial{path.suffix}"), 16, 16, fps, silence) as feed:
                feed(np.zeros((3, 16, 16, 3), np.uint8))
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"ffmpeg cannot write {path.suffix} files at {fps:g} frames a second ({one_line(error)}); "
                "reinstall imageio-ffmpeg, or point IMAGEIO_FFMPEG_EXE at a working ffmpeg"
            ) from error


class VideoStream:
    """Encodes frames in the background as they are added. `path` is replaced by `finish`, and left alone by `close`."""

    def __init__(self, path: Path, fps: float, sound: Sound | None = None) -> None:
        self.count = 0  # of the frames added
        self._failure: Exception | None = None
        self._writer = _writer(path, fps, sound)
        next(self._writer)

    def add(self, frames: np.ndarray) -> None:
        """Queue uint8 `[frames, height, width, 3]`. An error waits for `finish`, so that all frames can be saved."""
        self.count += len(frames)
        try:
            self._writer.send(frames)
        except Exception as error:
            self._failure = self._failure or error

    def finish(self) -> None:
        if self._failure is not None:
            raise self._failure
        with suppress(StopIteration):
            self._writer.send(None)

    def close(self) -> None:
        self._writer.close()


def _writer(path: Path, fps: float, sound: Sound | None) -> Generator[None, np.ndarray | None, None]:
    """A coroutine that is sent frames, and then None. It starts no process and makes no file before the first."""
    frames = yield
    assert frames is not None
    _, height, width, _ = frames.shape
    with _exit_on_sigterm(), replacing(path) as draft, _ffmpeg(draft, height, width, fps, sound) as feed:
        while frames is not None:
            feed(frames)
            frames = yield


def write_video(
    frames: np.ndarray, path: Path, fps: float, sound: Sound | None = None, begun: VideoStream | None = None
) -> None:
    """Encode uint8 `[frames, height, width, 3]`. If that fails or is interrupted, the frames go to a `.npy` file.

    `begun` is a stream with the same path, rate and sound, which already has the first of the frames or all of them.
    """
    try:
        with closing(begun or VideoStream(path, fps, sound)) as stream:
            stream.add(frames[stream.count :])
            stream.finish()
    except Exception as error:
        saved = _rescue(frames, sound, path)
        raise RadialError(f"could not write {str(path)!r} ({one_line(error)}); {saved}") from error
    except BaseException:
        logger.warning("interrupted while writing %r; %s", str(path), _rescue(frames, sound, path))
        raise


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn the signal that job schedulers send into an exception, so that there is time to save the frames."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _ffmpeg(
    path: Path, height: int, width: int, fps: float, sound: Sound | None
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that queues frames for a running ffmpeg. On exit wait for the file, or on an error stop it."""
    # imageio's own writer ignores ffmpeg's exit status, so it would miss a file truncated by a full disk.
    source = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(fps), "-i", "-")
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-xerror", "-y", *source]
    with ExitStack() as stack:
        if sound is not None and (sound_flags := _SOUND_FLAGS.get(path.suffix.lower())):
            sound.write_wav(wav := Path(stack.enter_context(tempfile.TemporaryDirectory()), "sound.wav"))
            command += ["-i", f"file:{wav}", *sound_flags]
        command += [*ENCODER_FLAGS[path.suffix.lower()], f"file:{path}"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        process: Any = stack.enter_context(subprocess.Popen(command, **pipes))
        reader, feeder = stack.enter_context(ThreadPoolExecutor(1)), stack.enter_context(ThreadPoolExecutor(1))
        writes: list[Future[Any]] = []
        try:
            messages = reader.submit(process.stderr.read)
            yield lambda frames: writes.append(feeder.submit(_write_frames, process.stdin, frames))
            writes.append(feeder.submit(process.stdin.close))
            process.wait()
        except BaseException:
            process.kill()
            feeder.submit(process.stdin.close)
            raise
    message = messages.result().decode(errors="replace")
    if process.returncode != 0 or message.strip() or any(w.exception() for w in writes) or path.stat().st_size == 0:
        raise RuntimeError(f"ffmpeg ended with status {process.returncode}. {message}")


def _write_frames(pipe: BinaryIO, frames: np.ndarray) -> None:
    for frame in frames:
        pipe.write(np.ascontiguousarray(frame).data)


def _rescue(frames: np.ndarray, sound: Sound | None, path: Path) -> str:
    """Save the frames in the first folder that has room, and return a message that says where."""
    for folder in (path.parent, Path(), None, Path.home()):  # None is the system's folder for temporary files
        with suppress(OSError):
            descriptor, name = tempfile.mkstemp(prefix=f"{path.stem[:40]}-frames-", suffix=".npy", dir=folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    np.save(file, frames)
            except OSError:
                Path(name).unlink()
                raise
            saved = f"the frames are safe in {name!r}, which numpy.load reads"
            if sound is not None:
                with suppress(OSError):
                    sound.write_wav(Path(name).with_suffix(".wav"))
                    saved += ", and the sound in a .wav file beside it"
            return saved
    return "no folder had room for the frames either; free some disk space"

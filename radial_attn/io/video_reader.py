"""Decoding a video as a player shows it: upright, deinterlaced, with square pixels, in SDR and composited on white."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from radial_attn.errors import InputError

# BT.2408 puts HDR's white at 203 nits. Darker tones are unchanged, and highlights are tone-mapped into range.
_HDR_TO_SDR = (
    "zscale=transfer=linear:npl=203,format=gbrpf32le,zscale=primaries=bt709,tonemap=mobius:desat=0,"
    "zscale=transfer=bt709,format=gbrp"
)
_WIDE_GAMUT_TO_SDR = "zscale=transferin=bt709:transfer=bt709:primaries=bt709,format=gbrp"
_ON_WHITE = (
    "format=rgba,split[front][back];[back]lutrgb=r=255:g=255:b=255:a=255[white];"
    "[white][front]overlay=format=rgb,format=rgb24"
)
_FORMATS_WITH_ALPHA = re.compile(r", (yuva|gbrap|rgba|bgra|argb|abgr|ayuv|vuya|uyva|ya\d|yaf\d|pal8)")
# WebM keeps transparency in a side stream, which ffmpeg's own decoders ignore.
_DECODERS_OF_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_SQUARE_PIXELS = "scale='round(iw*sar)':ih:flags=lanczos,setsar=1"


@dataclass(frozen=True)
class Video:
    """A file that ffmpeg can read.

    Attributes:
        height: The displayed height, after rotation. `width` also accounts for non-square pixels.
        fps: The mean frame rate, if the file states one.
        corrections: The filters that turn its frames into what a player shows.
        decoder: The decoder that it needs, if that is not ffmpeg's first choice.
    """

    path: Path
    height: int
    width: int
    fps: float | None
    corrections: tuple[str, ...]
    decoder: str | None = None

    @classmethod
    def open(cls, path: Path) -> "Video":
        if not path.is_file():
            raise InputError(f"cannot read {str(path)!r}: there is no such file")
        done = _ffmpeg(path, "level+info", "-frames:v", "1", "-vf", _SQUARE_PIXELS, "-c:v", "ppm", "-f", "image2pipe")
        log = done.stderr.decode(errors="replace")
        # The output's stream is described last. The first line may instead be a cover picture.
        streams = re.findall(r"^\[info\] +Stream #0:\d+.*?: Video: (?!.*attached pic)(.*)", log, re.MULTILINE)
        if not streams or not done.stdout:
            errors = re.findall(r"\[(?:error|fatal)\] (.*)", log)
            raise _unreadable(path, errors[0] if errors and not streams[1:] else "")
        width, height = map(int, done.stdout.split(maxsplit=3)[1:3])
        fps = re.search(r", ([\d.]+) fps", streams[0])
        has_side_stream = re.search(r"^\[info\] +alpha_mode *: 1", log, re.MULTILINE | re.IGNORECASE)
        decoder = _DECODERS_OF_ALPHA.get(streams[0][:3]) if has_side_stream else None
        corrections = _corrections(streams[0], has_alpha=bool(decoder or _FORMATS_WITH_ALPHA.search(streams[0])))
        return cls(path, height, width, (float(fps[1]) or None) if fps else None, corrections, decoder)

    def read(self, frames: int, fps: float, size: tuple[int, int] | None = None) -> np.ndarray:
        """Up to `frames` from the start, resampled to `fps`: uint8 `[frames, height, width, 3]`.

        With a `size` (height, width), they are scaled to cover it and cropped about the centre.
        """
        height, width = size or (self.height, self.width)
        if size is None:
            shape = f"scale={width}:{height},format=rgb24"
        else:
            cover = f"'ceil(max({width},{height}*dar))':'ceil(max({height},{width}/dar))'"
            shape = f"scale={cover}:flags=lanczos,format=rgb24,crop={width}:{height}"
        filters = ",".join((*self.corrections, f"fps={fps}", shape))
        output = "-frames:v", str(frames), "-vf", filters, "-f", "rawvideo"
        done = _ffmpeg(self.path, "error", *output, decoder=self.decoder)
        count = len(done.stdout) // (height * width * 3)
        if done.returncode != 0 or count == 0 or (count < frames and done.stderr.strip()):
            cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise _unreadable(self.path, cause.rpartition("] ")[2])
        return np.frombuffer(done.stdout, np.uint8).reshape(count, height, width, 3)


def plays_to_its_end(path: Path) -> bool:
    """Whether ffmpeg decodes the whole file, with any sound, and finds no fault."""
    done = _ffmpeg(path, "error", "-map", "0:a?", "-f", "null")
    return done.returncode == 0 and not done.stderr.strip()


def _corrections(stream: str, has_alpha: bool) -> tuple[str, ...]:
    """The filters for a stream that ffmpeg describes as, say, `hevc, yuv420p10le(tv, bt2020nc/bt2020/smpte2084)`."""
    filters = ["bwdif=mode=send_frame:deint=interlaced"] if re.search(r"(top|bottom)( coded)? first", stream) else []
    size = re.search(r", (\d+)x(\d+)", stream)
    is_hd = size is not None and (int(size[1]) >= 1280 or int(size[2]) > 576)
    states_matrix = re.search(r"[( ](bt709|bt470bg|smpte170m|smpte240m|bt2020n?c|fcc|ycgco)[/,)]", stream)
    if is_hd and re.search(r", yuv(?!j)", stream) and not states_matrix:  # players take BT.709, and ffmpeg BT.601
        filters.append("setparams=colorspace=bt709")
    if re.search(r"/(smpte2084|arib-std-b67)", stream):
        filters.append(_HDR_TO_SDR)
    elif re.search(r"/(bt2020|smpte43[12])/", stream):  # wide gamut, such as Display P3
        filters.append(_WIDE_GAMUT_TO_SDR)
    if has_alpha:
        return *(step.replace("format=gbrp", "format=gbrap") for step in filters), _ON_WHITE
    return tuple(filters)


def _ffmpeg(path: Path, log_level: str, *output: str, decoder: str | None = None) -> subprocess.CompletedProcess[bytes]:
    decoding = () if decoder is None else ("-c:v", decoder)
    source = (imageio_ffmpeg.get_ffmpeg_exe(), "-v", log_level, "-nostdin", "-xerror", *decoding, "-i", f"file:{path}")
    return subprocess.run((*source, "-map", "0:V:0", *output, "-"), capture_output=True)


def _unreadable(path: Path, cause: str) -> InputError:
    return InputError(
        f"cannot read {str(path)!r} ({cause.strip() or 'it has no frames'}); give a whole MP4 or the like"
    )

"""The package's exceptions, and the argument checks that raise them."""

import math
import numbers
import operator
import re
from collections.abc import Mapping
from typing import Any

MAX_SIDE, MAX_FRAMES, MAX_PIXELS = 16_384, 1_000_000, 2**36  # MAX_SIDE is the H.264 encoder's limit


class RadialError(Exception):
    """The base class of the package's errors. The message is one line that names the cause and the fix."""


class InputError(RadialError, ValueError):
    """An argument, a file or a model cannot be used."""


class BackendError(RadialError, RuntimeError):
    """The requested backend cannot run this problem on this machine."""


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise unless it is a whole number of at least `minimum`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return number


def positive_number(name: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it is finite and above zero."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a finite number above 0, not {value!r}")
    return float(value)


def share(name: str, value: Any, of: str) -> float:
    """Return `value` as a float, or raise unless it is above 0 and at most 1."""
    if positive_number(name, value) > 1:
        raise InputError(f"{name} is {of}, at most 1, not {value!r}")
    return float(value)


def check_tolerance(value: Any) -> float:
    """Return a `tolerance` as a float, or raise unless it is a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InputError(
            f"tolerance is a relative error, so it must be a number from 0 to 1, such as 0.03 for 3%, not {value!r}"
        )
    return float(value)


def true_or_false(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return value


def parse_size(size: Any) -> tuple[int, int, int]:
    """The height, width and frames in a text such as `"480x832x81"`."""
    try:
        height, width, frames = map(int, re.split("[xX\N{MULTIPLICATION SIGN}]", size))
    except (TypeError, ValueError):
        raise InputError(f"--size takes HEIGHTxWIDTHxFRAMES, such as 768x1280x69, not {size!r}") from None
    return (
        whole_number("--size's height", height),
        whole_number("--size's width", width),
        whole_number("--size's frames", frames),
    )


def resolve_size(options: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the option `size` with `height`, `width` and `frames`. Raises if both are given and disagree."""
    resolved = dict(options)
    if (size := resolved.pop("size", None)) is not None:
        for name, value in zip(("height", "width", "frames"), parse_size(size), strict=True):
            if resolved.get(name) not in (None, value):
                raise InputError(f"--size {size} and --{name} {resolved[name]} disagree; give one of them")
            resolved[name] = value
    check_video_size(resolved.get("height"), resolved.get("width"), resolved.get("frames"))
    return resolved


def check_video_size(height: Any, width: Any, frames: Any) -> None:
    """Refuse a size that is too large for every model. A part that is None is left to the model."""
    parts = (("height", height, MAX_SIDE), ("width", width, MAX_SIDE), ("frames", frames, MAX_FRAMES))
    given = [(name, whole_number(f"--{name}", value), most) for name, value, most in parts if value is not None]
    for name, value, most in given:
        if value > most:
            raise InputError(f"the size is too large: its {name} must be at most {most:,}, not {value:,}; ask for less")
    if (pixels := math.prod(value for _, value, _ in given)) > MAX_PIXELS:
        raise InputError(
            f"the size is too large: {pixels:,} pixels in all is over the limit of {MAX_PIXELS:,}; ask for less"
        )


def one_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 300 else text[:100] + ' ... ' + text[-195:]}"

"""The levels of the setting `quality`. docs/quality.md has the error of each."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from radial_attn.errors import InputError

DEFAULT_QUALITY = "balanced"
WARMUP_SHARE = 0.2  # of the steps, rounded up, so that a run of four gets one
WARMUP_TOLERANCE = 0.25  # times the tolerance of the later steps


class Level(NamedTuple):
    """The tolerance after the warm-up, and whether the warm-up is dense."""

    tolerance: float
    dense_warmup: bool = False


LEVELS: Mapping[str, Level] = MappingProxyType(
    {"fast": Level(0.045), "balanced": Level(0.03), "best": Level(0.012, dense_warmup=True)}
)


def check_quality(quality: object) -> None:
    if not isinstance(quality, str) or quality not in LEVELS:
        raise InputError(f"quality must be one of {', '.join(map(repr, LEVELS))}, not {quality!r}")

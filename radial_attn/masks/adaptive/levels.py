"""The levels of the setting `quality`. docs/quality.md has the error of each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from radial_attn.errors import InputError

WARMUP_SHARE = 0.2  # of the steps, rounded up, so that a run of four gets one
# A shorter video has more error at the same density, so its density is multiplied by sqrt(_FULL_TOKENS / tokens).
_FULL_TOKENS = 65_536


@dataclass(frozen=True)
class Level:
    """The densities of adaptive attention after the warm-up and in it. A density of 1 is dense attention."""

    density: float
    warmup_density: float

    def at(self, video_tokens: int) -> "Level":
        """The densities for a video of this length."""
        factor = math.sqrt(max(1, _FULL_TOKENS / video_tokens))
        return Level(*(min(1.0, round(share * factor, 3)) for share in (self.density, self.warmup_density)))


LEVELS: Mapping[str, Level] = MappingProxyType(
    {"fast": Level(0.1, 0.3), "balanced": Level(0.15, 0.5), "best": Level(0.3, 1.0)}
)


def check_quality(quality: object) -> None:
    if not isinstance(quality, str) or quality not in LEVELS:
        raise InputError(f"quality must be one of {', '.join(map(repr, LEVELS))}, not {quality!r}")

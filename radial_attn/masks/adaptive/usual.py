"""The densities that a tolerance took on V-JEPA 2. They stand in where a model's own attention is not at hand."""

import math
from itertools import pairwise
from typing import NamedTuple

# The mean density by tolerance, over 24 layers and two clips of `_TOKENS`. The first and the last entry are not
# measured: they are where rounding leaves no room, and about where every head has its lowest level.
_MEANS = {0.002: 1.0, 0.0075: 0.371, 0.012: 0.265, 0.03: 0.112, 0.05: 0.057, 0.2: 0.012}
_TOKENS, _LONGEST = 65_536, 75_600  # a video that is longer than any measured one is not assumed to need less
_BY_TOKENS = -0.4  # an exponent, from 32,760 tokens
_SPREAD = 2.0


class Densities(NamedTuple):
    low: float
    mean: float
    high: float


def usual_densities(tolerance: float, video_tokens: int) -> Densities:
    """The mean density of a call, and a range around it."""
    if tolerance <= min(_MEANS):
        return Densities(1.0, 1.0, 1.0)
    tolerance = min(tolerance, max(_MEANS))
    below, above = next(pair for pair in pairwise(_MEANS) if tolerance <= pair[1])
    mean = _MEANS[below] * (_MEANS[above] / _MEANS[below]) ** math.log(tolerance / below, above / below)
    mean *= (min(video_tokens, _LONGEST) / _TOKENS) ** _BY_TOKENS
    return Densities(*(min(1.0, round(mean * factor, 3)) for factor in (1 / _SPREAD, 1, _SPREAD)))

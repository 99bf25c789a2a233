"""The densities that a tolerance took on V-JEPA 2. They stand in where a model's own attention is not at hand."""

from typing import NamedTuple

_TOKENS, _TOLERANCE, _DENSITY = 65_536, 0.03, 0.11  # the mean over 24 layers and two clips
_BY_TOLERANCE, _BY_TOKENS = -0.85, -0.35  # exponents
_SPREAD = 2.0


class Densities(NamedTuple):
    low: float
    mean: float
    high: float


def usual_densities(tolerance: float, video_tokens: int) -> Densities:
    """The mean density of a call, and a range around it."""
    if not tolerance:
        return Densities(1.0, 1.0, 1.0)
    mean = _DENSITY * (tolerance / _TOLERANCE) ** _BY_TOLERANCE * (video_tokens / _TOKENS) ** _BY_TOKENS
    return Densities(*(min(1.0, round(mean * factor, 3)) for factor in (1 / _SPREAD, 1, _SPREAD)))

"""Mapping a noise level to a step. ComfyUI gives no step index, and a sampler may run only part of the schedule."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

PLACES = 10_000  # the runtime sees the whole noise schedule as this many equal steps
_ROUNDING = 1 - 1e-6  # a sampler's noise levels are float32


class Schedule:
    """Locates a sampler's steps in the whole noise schedule, so that chained samplers run the dense warm-up once.

    Args:
        sigmas: The noise level at which each of the sampler's steps begins.
        percent_to_sigma: The model's noise level at a given fraction of the whole schedule.
    """

    def __init__(self, sigmas: Sequence[float], percent_to_sigma: Callable[[float], float]) -> None:
        self._sigmas, self._percent_to_sigma = sorted(sigmas), percent_to_sigma

    def place(self, sigma: float) -> int:
        """Where the step that contains `sigma` starts, out of `PLACES`. Second-order samplers evaluate within steps."""
        start = self._sigmas[min(bisect_left(self._sigmas, sigma * _ROUNDING), len(self._sigmas) - 1)] * _ROUNDING
        return bisect_left(range(1, PLACES), True, key=lambda place: self._percent_to_sigma(place / PLACES) < start)

"""From a noise level to a step. ComfyUI gives no step's index, and a sampler may run only a part of the denoising."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

PLACES = 10_000  # the steps into which the whole denoising is cut for the runtime
_ROUNDING = 1 - 1e-6  # a sampler's noise levels are float32


class Schedule:
    """Places each step of one sampler in the whole denoising, so that chained samplers warm up once.

    Args:
        sigmas: The noise level at which each of the sampler's steps begins.
        percent_to_sigma: The model's noise level at a fraction of the whole denoising.
    """

    def __init__(self, sigmas: Sequence[float], percent_to_sigma: Callable[[float], float]) -> None:
        self._sigmas, self._percent_to_sigma = sorted(sigmas), percent_to_sigma

    def place(self, sigma: float) -> int:
        """The place of the step in which `sigma` falls. A second-order sampler also asks between two steps."""
        start = self._sigmas[min(bisect_left(self._sigmas, sigma * _ROUNDING), len(self._sigmas) - 1)] * _ROUNDING
        return bisect_left(range(1, PLACES), True, key=lambda place: self._percent_to_sigma(place / PLACES) < start)

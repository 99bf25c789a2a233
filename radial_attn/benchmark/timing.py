"""Timing several contenders fairly on one device."""

import statistics
from collections.abc import Callable, Mapping

import torch

from radial_attn.backends.stopwatch import time_call

_ROUNDS = 4


def interleaved_medians(
    calls: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, float]:
    """Each warmed-up call's median milliseconds over about `seconds`.

    A GPU's clock speed drifts with power and temperature, so the calls take turns. Each turn is long enough to reach
    the power limit, as a real workload does.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(1, _ROUNDS + 1):
        for name, call in calls.items():
            spent = sum(samples[name])
            while spent < seconds * 1e3 * turn / _ROUNDS:
                samples[name].append(time_call(call, device))
                spent += samples[name][-1]
    return {name: statistics.median(times) for name, times in samples.items()}

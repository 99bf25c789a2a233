"""Timing several contenders fairly on one device."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from radial_attn.backends.stopwatch import time_call

Result = TypeVar("Result")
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


def time_in_queue(call: Callable[[], Result], device: torch.device) -> tuple[Result, Callable[[], float]]:
    """A call's result, and a function that waits for its milliseconds.

    Until that function is called, the host can queue more work and stay ahead of a GPU, as it does in a model.
    """
    if device.type != "cuda":
        begun, result = time.perf_counter(), call()
        ms = (time.perf_counter() - begun) * 1e3
        return result, lambda: ms
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    result = call()
    end.record()

    def wait() -> float:
        end.synchronize()
        return start.elapsed_time(end)

    return result, wait

"""Timing a call on its device, for the choices that are made on first use and for the benchmarks."""

import time
from collections.abc import Callable

import torch


def time_call(call: Callable[[], object], device: torch.device) -> float:
    """Milliseconds for one call, including all the device work that it queues.

    Example:
        >>> time_call(lambda: torch.ones(8).sum(), torch.device("cpu")) > 0
        True
    """
    if device.type != "cuda":
        begun = time.perf_counter()
        call()
        return (time.perf_counter() - begun) * 1e3
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def least_time(call: Callable[[], object], device: torch.device, repeats: int = 2) -> float:
    """The shortest time of a call in milliseconds, after a warm-up call that compiles and plans."""
    with torch.no_grad():
        call()
        return min(time_call(call, device) for _ in range(repeats))


def can_time_on(device: torch.device) -> bool:
    """Whether a choice may be timed now: on a GPU, and not while a CUDA graph is being captured."""
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()

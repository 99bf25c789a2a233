"""The time that attention calls take, read from CUDA events so that no call synchronises with the GPU."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Span(NamedTuple):
    """The two ends of a call: CUDA events, or on a CPU readings of `time.perf_counter`."""

    device: torch.device
    start: Any
    end: Any

    def is_over(self) -> bool:
        return self.device.type == "cpu" or self.end.query()

    def seconds(self) -> float:
        if self.device.type == "cpu":
            return self.end - self.start
        self.end.synchronize()
        return self.start.elapsed_time(self.end) / 1e3


def timed(call: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, tuple[Span, ...]]:
    """The call's result and its span. There is none inside a compiled graph or a CUDA graph, which hold no clock."""
    if not runs_eagerly(device) or device.type not in ("cpu", "cuda"):
        return call(), ()
    start = _now(device)
    out = call()
    return out, (Span(device, start, _now(device)),)


def runs_eagerly(device: torch.device) -> bool:
    """Whether work that is queued now runs once, rather than going into a compiled graph or a CUDA graph."""
    if torch.compiler.is_dynamo_compiling() or device.type == "meta":
        return False
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def _now(device: torch.device) -> Any:
    if device.type == "cpu":
        return time.perf_counter()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


class AttentionClock:
    """Adds up the spans of a run."""

    def __init__(self) -> None:
        self._is_whole, self._seconds = True, 0.0
        self._running: deque[Span] = deque()
        self._first_to_last: dict[torch.device, Span] = {}  # events of two devices cannot be compared

    def add(self, spans: Sequence[Span]) -> None:
        """The spans of one call. A call with none makes the total unknown."""
        self._is_whole &= bool(spans)
        for span in spans:
            self._first_to_last[span.device] = self._first_to_last.get(span.device, span)._replace(end=span.end)
        self._running += spans
        while spans and self._running and self._running[0].is_over():
            self._seconds += self._running.popleft().seconds()

    def read(self) -> tuple[float, float] | tuple[None, None]:
        """The seconds in attention, and those from its first call to its last. This synchronises with the GPU."""
        if not self._is_whole or not self._first_to_last:
            return None, None
        attention = self._seconds + sum(span.seconds() for span in self._running)
        return attention, max(span.seconds() for span in self._first_to_last.values())

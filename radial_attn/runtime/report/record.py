"""`CallRecord`: what one layer's call measured. The call may be compiled, and the runtime reads the record after it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from radial_attn.backends.machine import upload
from radial_attn.masks.base import Plan
from radial_attn.runtime.report.attention_clock import Span, timed


class Measurement(NamedTuple):
    """`density` and `recall` are as in `Attended`. `error` is the relative L2 error against dense attention."""

    density: Tensor | None = None
    recall: Tensor | None = None
    error: Tensor | None = None


class CallRecord:
    """One layer's call in one forward.

    Attributes:
        plan: What the selector planned for it.
        measurements: One, or one for each sample of a model that attends its samples in turn.
        spans: Likewise, when the call began and ended, unless it was compiled.
    """

    def __init__(self, plan: Plan | None = None, device: torch.device | None = None) -> None:
        self.plan = plan
        self.plan_on_device = None if plan is None else upload(plan.tensor, device or plan.tensor.device)
        self.measurements: tuple[Measurement, ...] = ()
        self.spans: tuple[Span, ...] = ()

    def add(self, measurement: Measurement) -> None:
        if any(value is not None for value in measurement):
            self.measurements = (*self.measurements, measurement)

    def time(self, call: Callable[[], Tensor], device: torch.device) -> Tensor:
        """Make the call, and keep its span."""
        out, spans = timed(call, device)
        if spans:
            self.spans += spans
        return out

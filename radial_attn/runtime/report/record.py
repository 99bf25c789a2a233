"""`CallRecord`: what one layer's call measured. The call may be compiled, and the runtime reads the record after it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from radial_attn.backends.machine import upload
from radial_attn.masks.base import Plan
from radial_attn.masks.checks import HeadChecks
from radial_attn.runtime.report.attention_clock import Span, timed


class Measurement(NamedTuple):
    """`error` is the relative L2 error on a `DenseSample`. The others are as in `Attended`."""

    density: Tensor | None = None
    recall: Tensor | None = None
    error: Tensor | None = None
    checks: HeadChecks | None = None


class CallRecord:
    """One layer's call in one forward.

    Attributes:
        plan: What the selector planned for it.
        is_sampled: Whether to measure the error even without `measure`. It differs among calls, so compiled code must
            not read it.
        measurements: One, or one for each sample of a model that attends its samples in turn.
        spans: Likewise, when the call began and ended, unless it was compiled.
        dtype: That of its queries, once a method has run it.
        why_unmeasured: Why its error could not be measured and how to get it, if the call knew.
    """

    def __init__(self, plan: Plan | None = None, device: torch.device | None = None, is_sampled: bool = False) -> None:
        self.plan, self.is_sampled = plan, is_sampled
        self.plan_on_device = None if plan is None else upload(plan.tensor, device or plan.tensor.device)
        self.measurements: tuple[Measurement, ...] = ()
        self.spans: tuple[Span, ...] = ()
        self.dtype = torch.float32
        self.why_unmeasured: str | None = None

    def add(self, measurement: Measurement) -> None:
        if any(value is not None for value in measurement):
            self.measurements = (*self.measurements, measurement)

    def time(self, call: Callable[[], Tensor], device: torch.device) -> Tensor:
        """Make the call, and keep its span."""
        out, spans = timed(call, device)
        if spans:
            self.spans += spans
        return out

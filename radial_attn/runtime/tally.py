"""`Tally`: adds up the records of one run's calls, and makes the report from them."""

import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from radial_attn.runtime.report import Report
from radial_attn.runtime.report.attention_clock import AttentionClock
from radial_attn.runtime.report.layer_errors import LayerErrors
from radial_attn.runtime.report.recall_map import RecallSums
from radial_attn.runtime.report.record import CallRecord, Measurement
from radial_attn.runtime.route import Route
from radial_attn.runtime.routes import Routes
from radial_attn.runtime.settings import Settings


class FinishedCall(NamedTuple):
    """One layer's attention in one forward. `flops` is what it would cost dense."""

    layer: str
    route: Route
    record: CallRecord
    flops: int


class Tally:
    """The calls of one run so far.

    Attributes:
        measured: The routes of the latest size at which recall was measured.
        recalls: By layer and step, the `recall` that the selector gave at that size. Of a step's calls, such as the
            two of guidance, the lowest counts.
    """

    def __init__(self, model: str, settings: Settings) -> None:
        self.measured: Routes | None = None
        self.recalls: dict[str, dict[int, Tensor]] = {}
        self._report = Report(model, settings)
        self._sparse_by_step: dict[int, bool] = {}
        self._density_sum, self._is_fixed = 0.0, True
        # Densities that only the device knows are summed there, with the FLOPs that they keep, until a report is made.
        self._device_sums: Tensor | None = None
        self._errors: defaultdict[str, list[float]] = defaultdict(list)
        self._heads, self._clock = RecallSums(), AttentionClock()

    def report(self) -> Report:
        report, (densities, kept) = self._report, (0, 0) if self._device_sums is None else self._device_sums.tolist()
        mean = (self._density_sum + densities) / report.sparse_calls if report.sparse_calls else 1.0
        attention, run = (None, None) if report.bypassed_calls else self._clock.read()
        return replace(
            report,
            density=report.density if self._is_fixed else mean,
            steps=len(self._sparse_by_step),
            sparse_steps=sum(self._sparse_by_step.values()),
            saved_flops=report.saved_flops - round(kept),
            recall=self._heads.map(),
            error=LayerErrors.of(self._errors),
            attention_seconds=attention,
            run_seconds=run,
        )

    def warn(self, note: str) -> None:
        """Put a note in the report and raise it as a warning, once in a run."""
        if note not in self._report.notes:
            self._report = replace(self._report, notes=(*self._report.notes, note))
            warnings.warn(f"radial_attn: {note}", stacklevel=2)

    def add_step(self, step: int | None, is_sparse: bool = False) -> None:
        if step is not None:
            self._sparse_by_step[step] = self._sparse_by_step.get(step, False) or is_sparse

    def add(
        self, routes: Routes, calls: Sequence[FinishedCall], bypassed_flops: Sequence[int], step: int | None
    ) -> None:
        """Count calls of one size and step, and the dense cost of each that another tool took away."""
        sparse: list[tuple[FinishedCall, float]] = []
        for call, measurements in zip(calls, _on_host(calls), strict=True):
            self._clock.add(call.record.spans)
            densities = [density for one in measurements for density in self._read(routes, call, one, step)]
            if call.route.is_sparse:
                sparse.append((call, self._density_of(call, densities)))
        dense, report = [call.route.backend for call in calls if not call.route.is_sparse], self._report
        self._is_fixed = routes.selector.is_fixed and routes.warmup is None
        self._density_sum += math.fsum(density for _, density in sparse)
        self.add_step(step, bool(sparse))
        self._report = replace(
            report,
            backend=routes.sparse.backend if sparse else report.backend,
            dense_backend=dense[-1] if dense else report.dense_backend,
            grid=routes.grid,
            density=routes.selector.density,
            sparse_calls=report.sparse_calls + len(sparse),
            dense_calls=report.dense_calls + len(dense),
            bypassed_calls=report.bypassed_calls + len(bypassed_flops),
            dense_flops=report.dense_flops + sum(call.flops for call in calls) + sum(bypassed_flops),
            saved_flops=report.saved_flops + round(math.fsum(call.flops * (1 - density) for call, density in sparse)),
        )
        if sparse and (note := routes.selector.why_unexpected(statistics.fmean(d for _, d in sparse), report.settings)):
            self.warn(note)

    def _read(self, routes: Routes, call: FinishedCall, measurement: Measurement, step: int | None) -> list[float]:
        """Keep a measurement's error and recall, which are on the host. Returns each head's density, if it shows it."""
        (density, recall, error), selector = measurement, call.route.observer or call.route.selector
        if error is not None and error.isfinite():
            self._errors[call.layer].append(float(error))
        elif error is not None:
            self.warn("a layer's attention output is not finite, so its error is left out; check the model")
        if recall is None or selector is None:
            return []
        by_head, densities = selector.read(
            recall, call.record.plan, float(selector.density if density is None else density)
        )
        if not recall.isfinite().all():
            self.warn("a layer's attention scores are not finite, so its recall is left out; check the model")
            return densities
        if self.measured is None or self.measured.grid != routes.grid:
            self.measured, self.recalls, self._heads = routes, {}, RecallSums()
        steps = self.recalls.setdefault(call.layer, {})
        steps[step or 0] = torch.minimum(steps.get(step or 0, recall), recall)
        if call.route.is_sparse:
            self._heads.add(call.layer, by_head, densities)
        return densities

    def _density_of(self, call: FinishedCall, by_head: list[float]) -> float:
        """A sparse call's density. One that lies on the device is added to the sums there, and counts as 0 here."""
        selector, plan = call.route.selector, call.record.plan
        assert selector is not None
        if on_device := [one.density for one in call.record.measurements if one.density is not None]:
            density = torch.stack(on_device).double().mean()
            sums = torch.stack([density, density * call.flops])
            self._device_sums = sums if self._device_sums is None else self._device_sums + sums.to(self._device_sums)
            return 0.0
        if by_head and not selector.is_fixed:
            return statistics.fmean(by_head)
        return selector.density if plan is None else plan.density


def _on_host(calls: Sequence[FinishedCall]) -> list[list[Measurement]]:
    """Each call's measurements of recall or error. The GPU idles while the host reads, so they share one transfer."""
    wanted = [[m for m in call.record.measurements if m.recall is not None or m.error is not None] for call in calls]
    tensors = [tensor for own in wanted for measurement in own for tensor in measurement if tensor is not None]
    if not tensors:
        return wanted
    flat = torch.cat([tensor.flatten().to(tensors[0].device) for tensor in tensors]).cpu()
    parts = iter(flat.split([tensor.numel() for tensor in tensors]))

    def moved(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else next(parts).view(tensor.shape).to(tensor.dtype)

    return [[Measurement(*map(moved, measurement)) for measurement in own] for own in wanted]

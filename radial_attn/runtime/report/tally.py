"""`Tally`: what one run's calls add up to, from which the report is made."""

import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from radial_attn.masks.base import Selector
from radial_attn.runtime.report.attention_clock import AttentionClock
from radial_attn.runtime.report.layer_errors import LayerErrors
from radial_attn.runtime.report.meter import Meter, Reading, read_recalls
from radial_attn.runtime.report.report import Report
from radial_attn.runtime.route import CallRecord, Route, Routes
from radial_attn.runtime.settings import Settings

_NEARLY_DENSE = 0.9
_NEAR_TARGET = 0.8  # the least share of a density target that passes without a note


class FinishedCall(NamedTuple):
    """One layer's attention in one forward. `flops` is what it would cost dense."""

    layer: str
    route: Route
    record: CallRecord
    flops: int


class Tally:
    def __init__(self, model: str, settings: Settings) -> None:
        self.meter: Meter | None = None
        self._report = Report(model, settings)
        self._sparse_by_step: dict[int, bool] = {}
        self._density_sum = 0.0
        # For layouts that are made on the device, the sums of their densities and of their kept FLOPs stay there too.
        self._device_sums: Tensor | None = None
        self._is_fixed = True
        self._errors: dict[str, list[float]] = {}
        self._clock = AttentionClock()

    def report(self) -> Report:
        report, (densities, kept) = self._report, (0, 0) if self._device_sums is None else self._device_sums.tolist()
        mean = (self._density_sum + densities) / report.sparse_calls if report.sparse_calls else 1.0
        errors, (attention, run) = self._errors.values(), self._clock.read()
        return replace(
            report,
            density=report.density if self._is_fixed else mean,
            steps=len(self._sparse_by_step),
            sparse_steps=sum(self._sparse_by_step.values()),
            saved_flops=report.saved_flops - round(kept),
            recall=self.meter.recall_map() if self.meter else None,
            error=LayerErrors(list(self._errors), [*map(statistics.fmean, errors)], [*map(max, errors)])
            if errors
            else None,
            attention_seconds=None if report.bypassed_calls else attention,
            run_seconds=None if report.bypassed_calls else run,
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
        self, routes: Routes, calls: Sequence[FinishedCall], bypassed_flops: Sequence[int], step: int | None, total: int
    ) -> None:
        """Count calls of one size and step, and the dense cost of each that another tool took away."""
        selector, report = routes.selector, self._report
        unread = iter(read_recalls([recall for call in calls for recall in call.record.recalls], selector))
        sparse: list[tuple[FinishedCall, float]] = []
        place = step if total else None  # a step has no place in a run of unknown length
        for call in calls:
            self._clock.add(call.record.spans)
            planned = selector.planned_choice(call.layer, place, total) if call.route.is_sparse else None
            density = self._measured(routes, call, [next(unread) for _ in call.record.recalls], planned, step)
            sparse += [(call, density)] if call.route.is_sparse else []
        self._add_errors(calls)
        dense = [call.route.backend for call in calls if not call.route.is_sparse]
        self._is_fixed, self._density_sum = (
            selector.is_fixed and routes.warmup is None,
            self._density_sum + math.fsum(d for _, d in sparse),
        )
        self.add_step(step, bool(sparse))
        self._report = replace(
            self._report,
            backend=routes.sparse.backend if sparse else report.backend,
            dense_backend=dense[-1] if dense else report.dense_backend,
            grid=routes.grid,
            density=selector.density,
            sparse_calls=report.sparse_calls + len(sparse),
            dense_calls=report.dense_calls + len(dense),
            bypassed_calls=report.bypassed_calls + len(bypassed_flops),
            dense_flops=report.dense_flops + sum(call.flops for call in calls) + sum(bypassed_flops),
            saved_flops=report.saved_flops + round(math.fsum(call.flops * (1 - density) for call, density in sparse)),
        )
        if sparse:
            self._check_density(statistics.fmean(density for _, density in sparse), selector)

    def _add_errors(self, calls: Sequence[FinishedCall]) -> None:
        measured = [(call.layer, error) for call in calls for error in call.record.errors]
        values = torch.stack([error.to(measured[0][1].device) for _, error in measured]).tolist() if measured else []
        for (layer, _), value in zip(measured, values, strict=True):
            if math.isfinite(value):
                self._errors.setdefault(layer, []).append(value)
            else:
                self.warn("a layer's attention output is not finite, so its error is left out; check the model")

    def _measured(
        self, routes: Routes, call: FinishedCall, readings: list[Reading], planned: Tensor | None, step: int | None
    ) -> float:
        """Record what one call measured, and return its density as far as the host knows it."""
        selector = call.route.selector if call.route.is_sparse and call.route.selector else routes.selector
        rungs = selector.head_densities
        if call.record.densities:
            density = torch.stack(call.record.densities).double().mean()
            sums = torch.stack([density, density * call.flops])
            self._device_sums = sums if self._device_sums is None else self._device_sums + sums.to(self._device_sums)
            rungs = (float(density),) if readings else ()
        fixed = None if planned is None else planned.tolist()
        densities = [rungs[rung] for rung in fixed or ()]
        for reading in readings:
            if not reading.finite:
                self.warn("a layer's attention scores are not finite, so its recall is left out; check the model")
                densities.append(rungs[-1])
                continue
            if self.meter is None or self.meter.grid != routes.grid:
                self.meter = Meter(routes.grid, selector)
            if selector.patterns is not None:
                self.meter.add_rungs(call.layer, step or 0, reading.table)
            if call.route.is_sparse:
                choice = fixed or reading.choice
                recall = [row[rung] for row, rung in zip(reading.rows, choice, strict=True)]
                chosen = [rungs[rung] for rung in choice]
                self.meter.add_sparse_call(call.layer, recall, chosen)
                densities += chosen
        if call.record.densities:
            return 0.0
        return statistics.fmean(densities) if densities and not selector.is_fixed else selector.density

    def _check_density(self, density: float, selector: Selector) -> None:
        settings = self._report.settings
        if settings.min_recall is not None and density > _NEARLY_DENSE:
            self.warn(f"min_recall={settings.min_recall} keeps nearly every block; lower it to gain speed")
        if selector.is_fixed and (target := settings.density) and density < _NEAR_TARGET * target:
            self.warn(f"density={target:g} gives {density:.3f} at this size, where no mask lies between the two")

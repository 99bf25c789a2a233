"""`Tally`: adds up the records of one run's calls, and makes the report from them."""

import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radial_attn.masks.checks import HeadChecks
from radial_attn.runtime.report import Report
from radial_attn.runtime.report.attention_clock import AttentionClock, runs_eagerly
from radial_attn.runtime.report.device_sums import DeviceSums
from radial_attn.runtime.report.layer_errors import ErrorSums, LayerErrors
from radial_attn.runtime.report.recall_map import RecallSums
from radial_attn.runtime.report.record import CallRecord
from radial_attn.runtime.report.sampler import Sampler
from radial_attn.runtime.report.tolerance_check import CheckSums, Terms
from radial_attn.runtime.route import Route
from radial_attn.runtime.routes import Routes
from radial_attn.runtime.settings import Settings

_NOT_FINITE = "a layer's attention output is not finite, so its error is left out; check the model"
_NOT_SAMPLED = (
    "compiled calls, CUDA graphs and the warm-up are not sampled; pass measure=True, or use a quality or a tolerance, "
    "which checks every call"
)


class FinishedCall(NamedTuple):
    """One layer's attention in one forward. `flops` is what it would cost dense."""

    layer: str
    route: Route
    record: CallRecord
    flops: int


class _Recall(NamedTuple):
    """A call's recall, with its density and that of each item and head, if the method gave them."""

    recall: Tensor
    density: Tensor | None
    head_densities: Tensor | None


class Tally:
    """The calls of one run so far.

    Attributes:
        measured: The routes of the latest size at which recall was measured.
        recalls: By layer and step, the `recall` that the selector gave at that size. Of a step's calls, such as the
            two of guidance, the lowest counts.
        sampler: Picks the calls whose error is measured if nothing else measures it.
    """

    def __init__(self, model: str, settings: Settings) -> None:
        self.measured: Routes | None = None
        self.recalls: dict[str, dict[int, Tensor]] = {}
        self._report = Report(model, settings)
        self._sparse_by_step: dict[int, bool] = {}
        self._density_sum, self._is_fixed = 0.0, True
        self.sampler = Sampler()
        self._heads, self._clock = RecallSums(), AttentionClock()
        self._sparse_layers: dict[str, None] = {}  # in the order of their first calls
        self._device = torch.device("cpu")
        self._is_past_warmup = self._has_warned_of_verdict = False
        # What only the device knows is summed there until a report is made.
        self._densities: DeviceSums[tuple[int, int]] = DeviceSums()  # by a call's FLOPs and number of measurements
        self._errors, self._checks = ErrorSums(), CheckSums()

    def report(self) -> Report:
        """It synchronises with the GPU, and warns of what only then becomes known."""
        check, checked = self._checks.read()
        errors = self._errors.read() or checked
        if any(total.not_finite for total in errors):
            self.warn(_NOT_FINITE)
        report, error = self._report, LayerErrors.of(errors, list(self._sparse_layers))
        densities = [(flops, total / count) for (flops, count), total in self._densities.read()]
        density_sum = self._density_sum + sum(density for _, density in densities)
        mean = density_sum / report.sparse_calls if report.sparse_calls else 1.0
        attention, run = (None, None) if report.bypassed_calls else self._clock.read()
        why_unmeasured = _NOT_FINITE if errors else report.why_unmeasured or _NOT_SAMPLED
        report = replace(
            report,
            density=report.density if self._is_fixed else mean,
            steps=len(self._sparse_by_step),
            sparse_steps=sum(self._sparse_by_step.values()),
            saved_flops=report.saved_flops - round(sum(flops * density for flops, density in densities)),
            recall=self._heads.map(),
            error=error,
            attention_seconds=attention,
            run_seconds=run,
            check=check,
            choices=self._checks.choices.read(),
            why_unmeasured=why_unmeasured if error is None and report.sparse_calls else None,
        )
        self._warn_of_verdict(report)
        return report

    def conclude(self) -> None:
        """At the end of a run, warn if its tolerance was missed or gained nothing."""
        if self._checks.calls and runs_eagerly(self._device):
            self.report()

    def _warn_of_verdict(self, report: Report) -> None:
        """This is no note, because the report has the verdict, which later calls can change."""
        if report.check is None or self._has_warned_of_verdict:
            return
        # A warm-up that runs dense says little about the steps to come, and a tolerance of 0 asks for dense.
        if report.outcome == "missed" or (report.outcome == "dense" and self._is_past_warmup):
            self._has_warned_of_verdict = True
            warnings.warn(f"radial_attn: the verdict on the tolerance is {report.verdict}", stacklevel=2)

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
                sparse.append((call, _density_on_host(call, densities)))
        self._add_on_device([call for call, _ in sparse])
        self._device = routes.device
        self._is_past_warmup |= any(call.route is routes.sparse and call.route.settings.tolerance for call, _ in sparse)
        reasons = (call.record.why_unmeasured for call in calls)
        dense, report = [call.route.backend for call in calls if not call.route.is_sparse], self._report
        self._is_fixed = routes.selector.is_fixed and routes.warmup is None
        self._density_sum += math.fsum(density for _, density in sparse)
        self.add_step(step, bool(sparse))
        self._report = replace(
            report,
            backend=sparse[-1][0].route.backend if sparse else report.backend,
            dense_backend=dense[-1] if dense else report.dense_backend,
            grid=routes.grid,
            density=routes.selector.density,
            sparse_calls=report.sparse_calls + len(sparse),
            dense_calls=report.dense_calls + len(dense),
            bypassed_calls=report.bypassed_calls + len(bypassed_flops),
            dense_flops=report.dense_flops + sum(call.flops for call in calls) + sum(bypassed_flops),
            saved_flops=report.saved_flops + round(math.fsum(call.flops * (1 - density) for call, density in sparse)),
            why_unmeasured=next(filter(None, reasons), report.why_unmeasured),
        )
        if sparse and (note := routes.selector.why_unexpected(statistics.fmean(d for _, d in sparse), report.settings)):
            self.warn(note)

    def _add_on_device(self, calls: Sequence[FinishedCall]) -> None:
        """Add what sparse calls measured to the sums on the device, with a few launches for all of them."""
        densities: defaultdict[tuple[int, int, torch.device], list[Tensor]] = defaultdict(list)
        errors: defaultdict[torch.device, list[tuple[str, Tensor]]] = defaultdict(list)
        checked: list[tuple[str, Terms, HeadChecks]] = []
        for layer, route, record, flops in calls:
            self._sparse_layers[layer] = None
            if own := [one.density for one in record.measurements if one.density is not None]:
                densities[flops, len(own), own[0].device] += own
            if own := [one.error for one in record.measurements if one.error is not None]:
                errors[own[0].device].append((layer, own[0] if len(own) == 1 else torch.stack(own).mean()))
            items = [one.checks for one in record.measurements if one.checks is not None]
            if items and route.settings.tolerance is not None:
                batch = items[0] if len(items) == 1 else HeadChecks(*map(torch.cat, zip(*items, strict=True)))
                checked.append((layer, Terms(route.settings.tolerance, route.backend, record.dtype), batch))
        for (flops, count, _), values in densities.items():
            self._densities.add((flops, count), torch.stack(values).double().sum())
        for group in errors.values():
            self._errors.add(tuple(layer for layer, _ in group), torch.stack([error for _, error in group])[:, None])
        self._checks.add(checked)

    def _read(self, routes: Routes, call: FinishedCall, measurement: _Recall, step: int | None) -> list[float]:
        """Keep a measurement's recall, which is on the host. Returns each head's density."""
        (recall, density, head_densities), selector = measurement, call.route.observer or call.route.selector
        assert selector is not None
        by_head, densities = selector.read(
            recall, call.record.plan, float(selector.density if density is None else density)
        )
        if head_densities is not None and head_densities.shape[1] == len(by_head):  # Ulysses checks all ranks' heads
            densities = head_densities.mean(0).tolist()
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


def _density_on_host(call: FinishedCall, by_head: list[float]) -> float:
    """A sparse call's density, or 0 if that lies on the device and is summed there."""
    selector, plan = call.route.selector, call.record.plan
    assert selector is not None
    if any(one.density is not None for one in call.record.measurements):
        return 0.0
    if by_head and not selector.is_fixed:
        return statistics.fmean(by_head)
    return selector.density if plan is None else plan.density


def _on_host(calls: Sequence[FinishedCall]) -> list[list[_Recall]]:
    """Each call's measurements of recall. The GPU idles while the host reads, so they share one transfer."""
    wanted = [
        [
            _Recall(one.recall, one.density, None if one.checks is None else one.checks.density)
            for one in call.record.measurements
            if one.recall is not None and len(one.recall)
        ]
        for call in calls
    ]
    tensors = [tensor for own in wanted for measurement in own for tensor in measurement if tensor is not None]
    if not tensors:
        return wanted
    flat = torch.cat([tensor.flatten().to(tensors[0].device) for tensor in tensors]).cpu()
    parts = iter(flat.split([tensor.numel() for tensor in tensors]))

    def moved(tensor: Tensor | None) -> Any:
        return None if tensor is None else next(parts).view(tensor.shape).to(tensor.dtype)

    return [[_Recall(*map(moved, measurement)) for measurement in own] for own in wanted]

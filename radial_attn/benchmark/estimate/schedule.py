"""`estimate`: a run's denoising time under each setting, from the costs of one layer's parts."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter

import torch

from radial_attn.backends import Problem
from radial_attn.benchmark.denoising import forwards_per_step
from radial_attn.benchmark.estimate.workload import Costs, Workload
from radial_attn.benchmark.tolerance.ceilings import with_usual_ceilings
from radial_attn.runtime.route import Route
from radial_attn.runtime.routes import Routes
from radial_attn.runtime.schedule import stage_of_step
from radial_attn.runtime.settings import Settings


@dataclass(frozen=True)
class Estimate:
    """Seconds of denoising, with no text encoding, decoding or compiling.

    Attributes:
        density: That of the steps after the warm-up, or None if they run dense.
        note: Why there is no density.
        density_range: Under a tolerance, the lowest and the highest of its usual densities. The fields above are for
            the mean one.
        speedup_range: The lower and the higher of the speed-ups at those two.
    """

    setting: str
    seconds: float
    attention_seconds: float
    speedup: float
    density: float | None = None
    note: str | None = None
    density_range: tuple[float, float] | None = None
    speedup_range: tuple[float, float] | None = None


def estimate(
    work: Workload, costs: Costs, settings: Mapping[str, Settings], linears: str | None = None
) -> list[Estimate]:
    """Stock eager diffusers, and then each of the named settings."""
    preset = work.preset
    calls = len(work.depths) * preset.steps * forwards_per_step(preset)
    attention = calls * costs.stock()
    stock = attention + calls * costs.rest(False, None)

    def at(name: str, own: Settings, usual: str) -> Estimate:
        capped = with_usual_ceilings(own, work.grid.video_tokens, attrgetter(usual))
        mean, density, note = _mean_attention(work, costs, capped)
        seconds = calls * (mean + costs.rest(own.compile, linears))
        return Estimate(name, seconds, calls * mean, stock / seconds, density, note)

    rows = [Estimate("stock", stock, attention, 1.0)]
    for name, given in settings.items():
        own = given.filled_from(preset.settings)
        row = at(name, own, "mean")
        if own.tolerance and row.density is not None:
            low, high = at(name, own, "low"), at(name, own, "high")
            speedups = sorted(one.speedup for one in (low, row, high))  # timings of near densities may change places
            densities = low.density or 1.0, high.density or 1.0
            row = replace(row, density_range=densities, speedup_range=(speedups[0], speedups[-1]))
        rows.append(row)
    return rows


def _mean_attention(work: Workload, costs: Costs, settings: Settings) -> tuple[float, float | None, str | None]:
    """The mean seconds of a call on the runtime's own routes, the density after the warm-up, and why there is none."""
    problem, is_hosts = Problem(costs.device, torch.bfloat16, work.head_dim), costs.dense_backend != "native"
    routes = Routes.choose(
        work.grid, problem, work.is_padded, settings.mask, settings, lambda name, _: costs.backend(name), costs.has_int8
    )

    @cache
    def seconds(route: Route) -> float:
        if route.selector is None:
            return costs.stock()
        if not route.is_sparse:
            return costs.dense(route.backend)
        return costs.sparse(replace(route.settings, backend=route.backend), route.selector)

    if is_hosts and settings.backend == "auto":
        routes = routes.without_slower(f"your attention backend {costs.dense_backend}", costs.stock(), seconds)
    stages = [stage_of_step(settings, step, work.preset.steps) for step in range(work.preset.steps)]
    calls = [routes.of_call(stage, depth, is_hosts) for stage in stages for depth in work.depths]
    mean = statistics.fmean(map(seconds, calls))
    if routes.no_gain or routes.sparse not in calls:
        return mean, None, routes.no_gain or "the warm-up or the dense layers cover the whole run"
    return mean, routes.selector.density if settings.tolerance is None else settings.density, None

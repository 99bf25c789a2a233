"""`fidelity --tolerance`: tolerances on every layer of V-JEPA 2, beside one density for all heads."""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from radial_attn.backends import choose_backend
from radial_attn.backends.base import Feature
from radial_attn.benchmark.dense import dense_attention
from radial_attn.benchmark.timing import time_in_queue
from radial_attn.benchmark.tolerance.calls import (
    AdaptiveCall,
    CallChoices,
    adaptive_call,
    backend_name,
    mean_kinds,
    true_error,
    worst,
)
from radial_attn.benchmark.vjepa import Encoder, check_clips, read_clip
from radial_attn.grid import TokenGrid
from radial_attn.masks.adaptive.rule import AdaptiveRule

_DENSITIES = 0.04, 0.08, 0.14, 0.22, 0.35, 0.55, 0.8


@dataclass(frozen=True)
class Call:
    """One layer of one clip under one setting. The error is against dense attention on all queries."""

    clip: str
    layer: int
    error: float
    ms: float
    choices: CallChoices | None  # None at a fixed density


@dataclass(frozen=True)
class OneDensity:
    """One density for all heads, with the rms error and the mean time of its calls."""

    density: float
    error: float
    ms: float


@dataclass(frozen=True)
class ToleranceScore:
    """One tolerance over all the calls.

    Attributes:
        density: The mean over the calls, as `ms` is.
        kinds: The share of the heads that ran each `Kind`.
        quantized: The share of the heads whose output was computed in 8 bits.
        error: The rms of the calls' errors against dense attention on all queries.
        checked_error: The rms of the errors that they measured on their own probes.
        one_density: The density that has the same `error`, or None if that is outside the measured ones.
    """

    tolerance: float
    density: float
    kinds: dict[str, float]
    quantized: float
    error: float
    worst_error: float
    checked_error: float
    ms: float
    one_density: OneDensity | None
    calls: list[Call]


@dataclass(frozen=True)
class ToleranceResult:
    grid: TokenGrid
    heads: int
    backend: str
    dense_ms: float
    scores: list[ToleranceScore]
    densities: list[OneDensity]  # those that were measured


def score_tolerances(
    videos: Sequence[Path],
    model: str,
    size: tuple[int, int, int],
    tolerances: Sequence[float],
    backend: str,
    device: torch.device,
    progress: Callable[[dict[float, Call]], None],
) -> ToleranceResult:
    """The model itself runs dense, so that every setting gets the same inputs. `progress` gets each layer's calls."""
    check_clips(videos, size[2])
    encoder = Encoder(model, size, device)
    grid, chosen = encoder.grid, choose_backend(backend, encoder.problem.needing(Feature.ADAPTIVE, True))
    # A short video has so few blocks that several densities may come to the same share of them.
    shares = {AdaptiveRule(density).share_kept(grid.tokens, grid.tokens): density for density in _DENSITIES}
    checked: dict[float, list[Call]] = {tolerance: [] for tolerance in tolerances}
    fixed: dict[float, list[Call]] = {share: [] for share in shares if share < 1}
    names = {tolerance: backend_name(backend, tolerance, grid, encoder.problem) for tolerance in tolerances}
    settings = [(adaptive_call(grid, names[tolerance], tolerance), calls) for tolerance, calls in checked.items()]
    settings += [(adaptive_call(grid, chosen.name, density=shares[share]), calls) for share, calls in fixed.items()]
    dense_times: list[float] = []

    def attend(clip: str, layer: int, *tensors: Tensor) -> Tensor:
        inputs = *encoder.kernel_inputs(*tensors), encoder.head_dim**-0.5
        if not dense_times:  # compiles and plans
            for call in (dense_attention, *(call for call, _ in settings)):
                call(*inputs)
        dense, dense_ms = time_in_queue(partial(dense_attention, *inputs), device)
        # A GPU's clock depends on the load just before, so the settings run in a new order in each layer.
        turns = random.Random(len(dense_times)).sample(settings, len(settings))
        queued = [_queue(call, inputs, dense) for call, _ in turns]
        for (_, calls), finish in zip(turns, queued, strict=True):
            calls.append(finish(clip, layer))
        dense_times.append(dense_ms())
        progress({tolerance: calls[-1] for tolerance, calls in checked.items()})
        return dense[..., : encoder.head_dim]

    for path in videos:
        encoder.run(read_clip(path, size), partial(attend, path.name))
    densities = [OneDensity(share, *_error_and_time(calls)) for share, calls in fixed.items()]
    scores = [_score(tolerance, calls, densities) for tolerance, calls in checked.items()]
    heads = encoder.module.config.num_attention_heads
    return ToleranceResult(grid, heads, chosen.name, statistics.fmean(dense_times), scores, densities)


def _queue(
    call: AdaptiveCall, inputs: tuple[Tensor, Tensor, Tensor, float], dense: Tensor
) -> Callable[[str, int], Call]:
    """Start a call and its scoring. The function that it returns waits for them."""
    attended, ms = time_in_queue(partial(call, *inputs), dense.device)
    error, checks = true_error(attended.out, dense), attended.checks
    return lambda clip, layer: Call(clip, layer, float(error), ms(), None if checks is None else CallChoices.of(checks))


def _rms(values: Sequence[float]) -> float:
    return math.sqrt(statistics.fmean(value**2 for value in values))


def _error_and_time(calls: Sequence[Call]) -> tuple[float, float]:
    return _rms([call.error for call in calls]), statistics.fmean(call.ms for call in calls)


def _score(tolerance: float, calls: list[Call], densities: Sequence[OneDensity]) -> ToleranceScore:
    choices, (error, ms) = [call.choices for call in calls if call.choices], _error_and_time(calls)
    return ToleranceScore(
        tolerance,
        statistics.fmean(one.density for one in choices),
        mean_kinds(choices),
        statistics.fmean(one.quantized for one in choices),
        error,
        worst([call.error for call in calls]),
        _rms([one.checked_error for one in choices]),
        ms,
        one_density_for(error, densities),
        calls,
    )


def one_density_for(error: float, measured: Sequence[OneDensity]) -> OneDensity | None:
    """Between neighbours in `measured`, whose densities rise, error is a power of density and time is linear in it."""
    for low, high in pairwise(measured):
        if low.error >= error > high.error > 0:
            way = math.log(error / low.error) / math.log(high.error / low.error)
            density = low.density * (high.density / low.density) ** way
            ms = low.ms + (high.ms - low.ms) * (density - low.density) / (high.density - low.density)
            return OneDensity(density, error, ms)
    return None

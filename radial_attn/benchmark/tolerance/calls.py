"""Calls of adaptive attention that return what they chose, and their scores against dense attention."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from radial_attn.backends import Feature, Problem
from radial_attn.grid import TokenGrid
from radial_attn.masks.adaptive.precision import backend_for
from radial_attn.masks.base import Attended, AttentionCall
from radial_attn.masks.checks import HeadChecks, Kind
from radial_attn.runtime.settings import Settings

AdaptiveCall = Callable[[Tensor, Tensor, Tensor, float], Attended]  # takes q, k, v and the scale


def adaptive_call(
    grid: TokenGrid, backend: str, tolerance: float | None = None, density: float | None = None
) -> AdaptiveCall:
    """What a runtime calls in a sparse step with these settings."""
    settings = Settings(pattern="adaptive", tolerance=tolerance, density=density, backend=backend)
    selector = settings.mask.prepare(grid, settings)
    return lambda q, k, v, scale: selector.attend(AttentionCall(q, k, v, None, scale, grid, settings, backend, False))


def backend_name(backend: str, tolerance: float, grid: TokenGrid, problem: Problem) -> str:
    """What `backend` stands for under this tolerance. By its name it runs even short calls, which `auto` runs dense."""
    return backend_for(backend, tolerance, grid.tokens**2, problem.needing(Feature.ADAPTIVE)).name


def true_error(out: Tensor, dense: Tensor) -> Tensor:
    """The relative L2 error over all queries and heads, as a scalar on the device."""
    # The squares are summed in two stages, because one long float32 sum loses digits on a CPU.
    miss, whole = (torch.linalg.vector_norm(x, dim=-1).double().norm() for x in (out.float() - dense, dense.float()))
    return miss / whole


@dataclass(frozen=True)
class CallChoices:
    """What one call chose under a tolerance.

    Attributes:
        density: The mean over its heads.
        kinds: The share of its heads that ran each `Kind`, by the name in lower case.
        checked_error: The relative error that the call measured on its own probes.
        quantized: The share of its heads whose output was computed in 8 bits.
    """

    density: float
    kinds: dict[str, float]
    checked_error: float
    quantized: float

    @classmethod
    def of(cls, checks: HeadChecks | None) -> "CallChoices":
        assert checks is not None, "a call with a tolerance returns its checks"
        error, norm, density, kind, _, is_quantized = (field.cpu() for field in checks)
        kinds = {one.name.lower(): float((kind == int(one)).float().mean()) for one in Kind}
        checked_error = math.sqrt(error.sum() / norm.sum()) if norm.any() else 0.0
        return cls(float(density.mean()), kinds, checked_error, float(is_quantized.mean()))


def mean_kinds(calls: Sequence[CallChoices]) -> dict[str, float]:
    """The share of all their heads that ran each `Kind`."""
    return {name: statistics.fmean(call.kinds[name] for call in calls) for name in calls[0].kinds}


def worst(errors: Sequence[float]) -> float:
    """The largest error, or NaN if there is one, which `max` would pass over."""
    return math.nan if any(map(math.isnan, errors)) else max(errors)

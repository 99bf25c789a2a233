"""`fidelity --synthetic`: tolerances on each kind of hard head, alone and mixed, beside the radial mask."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from radial_attn.backends import Problem, choose_backend
from radial_attn.backends.base import Feature
from radial_attn.backends.machine import default_dtype
from radial_attn.benchmark.dense import dense_attention
from radial_attn.benchmark.tolerance.calls import (
    CallChoices,
    adaptive_call,
    backend_name,
    mean_kinds,
    true_error,
    worst,
)
from radial_attn.benchmark.tolerance.hard_heads import HEAD_DIM, KINDS, Sides, hard_heads
from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid
from radial_attn.masks.radial.rule import radial_layout
from radial_attn.ops.attention import sparse_attention

USUAL_TOLERANCES = 0.012, 0.03, 0.05
# As they are, the heads with large outputs decide a call's error. In the second mix, all outputs have the same norm.
_MIXED, _MIXED_EVENLY = "mixed", "mixed evenly"
_PATCH, _TUBELET = 16, 2  # the pixels and the frames of a token, as in V-JEPA 2


@dataclass(frozen=True)
class HeadScore:
    """One tolerance on one kind of head, or on a mix. All but `worst_error` are means over the seeds.

    Attributes:
        kinds: The share of the heads that ran each `Kind`.
        worst_error: The largest relative error against dense attention on all queries.
        checked_error: The error that the calls measured on their own probes.
        quantized: The share of the heads whose output was computed in 8 bits.
    """

    heads: str
    tolerance: float
    density: float
    kinds: dict[str, float]
    worst_error: float
    checked_error: float
    radial_density: float
    radial_error: float
    quantized: float


def sides_of(height: int, width: int, frames: int) -> Sides:
    """The tokens that V-JEPA 2 would make of such a clip."""
    if height % _PATCH or width % _PATCH or frames % _TUBELET:
        raise InputError(f"the size needs a height and a width in multiples of {_PATCH}, and frames of {_TUBELET}")
    return frames // _TUBELET, height // _PATCH, width // _PATCH


@torch.no_grad()
def score_hard_heads(
    sides: Sides, tolerances: Sequence[float], seeds: int, backend: str, device: torch.device
) -> Iterator[HeadScore]:
    """Each score as soon as it is known. The calls are given the token grid."""
    problem = Problem(device, default_dtype(device), HEAD_DIM)
    chosen = choose_backend(backend, problem.needing(Feature.ADAPTIVE, True))
    grid = TokenGrid(sides[0], sides[1] * sides[2], columns=sides[2])
    layout = radial_layout(grid.frames, grid.tokens_per_frame)
    calls = {
        tolerance: adaptive_call(grid, backend_name(backend, tolerance, grid, problem), tolerance)
        for tolerance in tolerances
    }
    for name in (*KINDS, _MIXED, _MIXED_EVENLY):
        radial_errors = []
        cases: dict[float, list[tuple[float, CallChoices]]] = {tolerance: [] for tolerance in calls}
        for seed in range(seeds):
            q, k, v = _inputs(name, sides, seed, problem)
            dense = dense_attention(q, k, v)
            radial_errors.append(float(true_error(sparse_attention(q, k, v, layout, backend=chosen.name), dense)))
            for tolerance, call in calls.items():
                attended = call(q, k, v, HEAD_DIM**-0.5)
                cases[tolerance].append((float(true_error(attended.out, dense)), CallChoices.of(attended.checks)))
        for tolerance, results in cases.items():
            errors, choices = zip(*results, strict=True)
            yield HeadScore(
                name,
                tolerance,
                statistics.fmean(one.density for one in choices),
                mean_kinds(choices),
                worst(errors),
                statistics.fmean(one.checked_error for one in choices),
                layout.density,
                statistics.fmean(radial_errors),
                statistics.fmean(one.quantized for one in choices),
            )


def _inputs(name: str, sides: Sides, seed: int, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = hard_heads([name] if name in KINDS else list(KINDS), sides, seed, problem.device, problem.dtype)
    if name == _MIXED_EVENLY:
        sizes = dense_attention(q, k, v).float().square().mean((1, 3), keepdim=True).sqrt()
        v = (v / sizes).to(v.dtype)
    return q, k, v

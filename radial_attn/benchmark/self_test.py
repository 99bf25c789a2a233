"""Testing a backend on this machine, for `radial-attn doctor`."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radial_attn.backends import BACKENDS
from radial_attn.backends.base import Backend, Feature, Problem
from radial_attn.benchmark.accuracy import relative_error
from radial_attn.benchmark.dense import dense_attention
from radial_attn.benchmark.tolerance.calls import CallChoices, adaptive_call, true_error
from radial_attn.benchmark.tolerance.hard_heads import HEAD_DIM, hard_heads
from radial_attn.errors import one_line
from radial_attn.grid import TokenGrid
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.masks.adaptive.arrangement import arrange
from radial_attn.masks.adaptive.kernels.method import BLOCK
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.radial.rule import radial_layout
from radial_attn.ops.attention import sparse_attention
from radial_attn.ops.recall import sampled_recall

_EXACT_LIMIT, _QUANTIZED_LIMIT = 0.005, 0.05
_ADAPTIVE_LIMIT = 0.6  # against dense attention. Noise has no structure, and gives about 0.45.
_TOLERANCE, _SIDES, _HEADS = 0.05, (8, 16, 16), ("clustered", "itself", "retrieval")  # for each kind of choice


class Verdict(NamedTuple):
    """`is_wrong` is True only for a backend that runs and fails. One that cannot run here is merely unavailable."""

    is_wrong: bool
    text: str


def check_on_this_machine(backend: Backend[Any], problem: Problem) -> Verdict:
    if reason := backend.why_not(problem) or backend.why_broken(problem):
        return Verdict(False, f"unavailable: {reason}")
    layout = radial_layout(10, 200, 77)  # ragged, with text, and with blocks to skip
    noise = torch.randn(3, 1, layout.tokens, 2, problem.head_dim, generator=torch.Generator().manual_seed(0))
    q, k, v = noise.to(problem.device, problem.dtype)
    limit = _EXACT_LIMIT if backend.exact else _QUANTIZED_LIMIT
    try:
        error = relative_error(sparse_attention(q, k, v, layout, backend=backend.name), q, k, v, layout)
        if not error < limit:
            return Verdict(True, f"FAILED: error {error:.1e} against float32, over {limit}; do not use it")
        has_own_kernels = Feature.FAR_FIELD in backend.features and backend.gpu_kernels
        if has_own_kernels and not quality_agrees(backend.name, q, k, v, layout, 2 * limit):
            return Verdict(
                True, "FAILED: its summaries or recall are wrong; do not use far_field, measure or min_recall"
            )
        if (
            Feature.ADAPTIVE in backend.features
            and backend.gpu_kernels
            and not adaptive_agrees(backend, q, k, v, 2 * limit)
        ):
            return Verdict(True, "FAILED: its adaptive attention is wrong; do not use quality or pattern='adaptive'")
        if Feature.ADAPTIVE in backend.features and not tolerance_holds(backend, problem):
            return Verdict(True, "FAILED: it does not hold a tolerance; do not use quality or tolerance")
    except Exception as failure:
        return Verdict(True, f"FAILED: {one_line(failure)}")
    return Verdict(False, f"ok, error {error:.1e} against float32")


def quality_agrees(backend: str, q: Tensor, k: Tensor, v: Tensor, layout: BlockLayout, limit: float) -> bool:
    def results(name: str) -> tuple[Tensor, Tensor]:
        recall = sampled_recall(q, k, layout, (0, layout.tokens), None, q.shape[3] ** -0.5, BACKENDS[name].gpu_kernels)
        return sparse_attention(q, k, v, layout, backend=name, far_field=True).float(), recall

    pairs = zip(results(backend), results("reference"), strict=True)
    return all((got - want).norm() < limit * want.norm() for got, want in pairs)


def adaptive_agrees(backend: Backend[Any], q: Tensor, k: Tensor, v: Tensor, limit: float) -> bool:
    """Whether the backend matches plain torch on the blocks that it selected, and stays near dense attention."""
    q, k, v = (x[:, : 4 * BLOCK + 77, :1] for x in (q, k, v))
    got, want, scale = torch.zeros_like(q), torch.ones_like(q), q.shape[3] ** -0.5
    for part in arrange(q, k, v, None, AdaptiveRule(0.5, trailing=77), scale, backend):
        part.attend(backend, scale, got)
        replace(part, tiles=None).attend(BACKENDS["reference"], scale, want)
    agrees = (got.float() - want).norm() < limit * want.float().norm()
    return bool(agrees) and relative_error(got, q, k, v, None) < _ADAPTIVE_LIMIT


def tolerance_holds(backend: Backend[Any], problem: Problem) -> bool:
    """Whether a call on synthetic heads skips blocks, and still stays near its tolerance."""
    q, k, v = hard_heads(_HEADS, _SIDES, dtype=problem.dtype)  # on the CPU, so that every machine gets the same ones
    q, k, v = (x.to(problem.device) for x in (q, k, v))
    grid = TokenGrid(_SIDES[0], _SIDES[1] * _SIDES[2])
    attended = adaptive_call(grid, backend.name, _TOLERANCE)(q, k, v, HEAD_DIM**-0.5)
    error = float(true_error(attended.out, dense_attention(q, k, v)))
    return error < 1.5 * _TOLERANCE and CallChoices.of(attended.checks).density < 1

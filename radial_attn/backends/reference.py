"""Plain torch, on any device and dtype: one block row at a time, over its kept keys only."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from radial_attn.backends.base import (
    Backend,
    Feature,
    Gradients,
    Outcome,
    Problem,
    SummaryGradients,
    VarlenPlan,
    no_keys_yet,
    why_too_small,
)
from radial_attn.backends.machine import upload
from radial_attn.kernels.common.launch import Reordering, Slope, Summaries
from radial_attn.layout import BlockLayout
from radial_attn.layout.varlen import VarlenLayout, chunk_end

_ROWS_AT_ONCE = 128  # bounds the score buffer, whatever the layout's block size
_SUMMARY_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class _Plan:
    layout: BlockLayout
    indices: Tensor  # on the device
    choice: list[int] | None = None  # for each query head, the layout's head that it runs
    causal: int | None = None

    def pieces(self, group: int) -> Iterator["_Piece"]:
        layout = self.layout
        bounds, columns = layout.indptr.tolist(), layout.indices.tolist()
        within = torch.arange(min(layout.kv_block, layout.kv_tokens), device=self.indices.device)
        choice = self.choice or range(layout.heads or 1)
        for (head, chosen), row in itertools.product(enumerate(choice), range(layout.rows)):
            entry = chosen * layout.rows + row
            start, end = bounds[entry : entry + 2]
            if start == end:
                continue
            q_heads = kv_heads = slice(None)
            if layout.heads is not None:
                q_heads, kv_heads = slice(head, head + 1), slice(head // group, head // group + 1)
            keys = (self.indices[start:end, None] * layout.kv_block + within).flatten()
            for rows, key_end in self._cut(row):
                whole = bisect.bisect_left(columns, key_end // layout.kv_block, start, end)
                is_cut = whole < end and columns[whole] == key_end // layout.kv_block
                if count := (whole - start) * layout.kv_block + is_cut * (key_end % layout.kv_block):
                    yield _Piece(rows, q_heads, kv_heads, keys[:count])

    def _cut(self, row: int) -> Iterator[tuple[slice, int]]:
        """Split a block row into slices of queries within one causal chunk, each with the end of its visible keys."""
        layout = self.layout
        first, row_end = row * layout.q_block, min((row + 1) * layout.q_block, layout.q_tokens)
        history = layout.kv_tokens - layout.q_tokens
        while first < row_end:
            key_end = layout.kv_tokens if self.causal is None else chunk_end(first + history, self.causal)
            last = min(first + _ROWS_AT_ONCE, row_end, key_end - history)
            yield slice(first, last), min(max(key_end, 0), layout.kv_tokens)
            first = last


@dataclass(frozen=True)
class _Piece:
    """Some queries of one block row, and the key tokens that they see. Work is in float32, or float64 if given."""

    rows: slice
    q_heads: slice
    kv_heads: slice
    keys: Tensor

    def stacked(self, tensor: Tensor, kv_heads: int) -> Tensor:
        """The piece's rows as `[batch, kv_heads, rows, dim]`: query heads that share keys are stacked as more rows."""
        part = tensor[:, self.rows, self.q_heads].transpose(1, 2).to(_wide(tensor))
        return part.reshape(len(part), kv_heads, -1, part.shape[-1])

    def put(self, target: Tensor, stacked: Tensor) -> None:
        part = target[:, self.rows, self.q_heads].transpose(1, 2)
        part.copy_(stacked.view(part.shape))

    def operands(
        self, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The scaled queries, the keys, the values and the scores."""
        key, value = (t[:, :, self.kv_heads].index_select(1, self.keys).transpose(1, 2).to(_wide(t)) for t in (k, v))
        query = self.stacked(q, key.shape[1]) * scale
        scores = query @ key.mT
        if kv_lengths is not None:
            padding = (self.keys >= kv_lengths[:, None])[:, None, :, None]
            scores.masked_fill_(padding.mT, -math.inf)
            key.masked_fill_(padding, 0)  # a zero weight does not cancel a NaN
            value.masked_fill_(padding, 0)
        return query, key, value, scores


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _by_token(lse: Tensor) -> Tensor:
    """`[batch, heads, tokens]` viewed like Q, with a head size of 1."""
    return lse.mT[..., None]


class Reference(Backend[_Plan]):
    name = "reference"
    rank = 100
    features = frozenset(Feature)
    gpu_kernels = False

    def why_not_here(self, problem: Problem) -> str | None:
        return None

    def why_no_gain(self, tokens: int, density: float, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"only the reference backend can run here, and on {device.type} it is slower than dense attention"
        return why_too_small(tokens, density, min_tokens=2048, max_density=0.6)

    def plan(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> _Plan:
        return _Plan(layout, upload(layout.indices, q.device))

    def with_head_choice(self, plan: _Plan, choice: Tensor) -> _Plan:
        return plan if plan.layout.heads is None else replace(plan, choice=choice.tolist())

    def forward(
        self,
        plan: _Plan,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        summaries: Summaries | None = None,
        reordering: Reordering | None = None,
    ) -> tuple[Tensor, Tensor]:
        if reordering is not None:
            (order,) = reordering.order[:, : q.shape[1]]  # without GPU kernels, heads are arranged one at a time
            out, lse = self.forward(plan, q[:, order], k, v, kv_lengths, scale, summaries)
            reordering.out[:, order] = out
            return reordering.out, lse
        out, lse = no_keys_yet(q, v)
        for piece in plan.pieces(q.shape[2] // k.shape[2]):
            _, _, value, scores = piece.operands(q, k, v, kv_lengths, scale)
            row_max = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
            row_sum = scores.sub_(row_max).exp_().sum(-1, keepdim=True)
            # The total is at least 1, or 0 for a query with no key, whose output is then 0.
            piece.put(out, scores @ value / row_sum.clamp(min=1))
            piece.put(_by_token(lse), row_max + row_sum.log())
        if summaries is not None:
            _add_summaries(q, summaries, out, lse, scale)
        return out, lse

    def plan_varlen(self, layout: VarlenLayout, q: Tensor, v: Tensor, gradients: bool) -> VarlenPlan:
        return _Sequences(layout, q.device)

    def plan_backward(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> tuple[_Plan, ...]:
        return (_Plan(layout, upload(layout.indices, q.device)),)

    def plan_on_device(self, mask: Tensor, problem: Problem, q: Tensor, k: Tensor) -> _Plan:
        """This backend loops over the rows on the host, so it has to copy the mask from the device."""
        block = problem.q_block, problem.kv_block
        layout = BlockLayout.from_dense(mask.squeeze(0).cpu(), q.shape[1], block, kv_tokens=k.shape[1])
        return _Plan(layout, upload(layout.indices, q.device))

    def plan_backward_on_device(self, mask: Tensor, problem: Problem, q: Tensor, k: Tensor) -> tuple[_Plan, ...]:
        return (self.plan_on_device(mask, problem, q, k),)

    def backward(
        self,
        plan: tuple[_Plan, ...],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        outcome: Outcome,
    ) -> Gradients:
        q_grad = q.new_zeros(q.shape)
        k_grad, v_grad = (t.new_zeros(t.shape, dtype=_wide(t)) for t in (k, v))
        lse = outcome.lse.masked_fill(outcome.lse.isneginf(), 0)
        by_row = outcome.out_grad, _by_token(lse), _by_token(outcome.lse_grad)
        for piece in plan[0].pieces(q.shape[2] // k.shape[2]):
            query, key, value, scores = piece.operands(q, k, v, kv_lengths, scale)
            out_grad, row_lse, lse_grad = (piece.stacked(t, key.shape[1]) for t in by_row)
            weights = scores.sub_(row_lse).exp_()
            dp = (out_grad @ value.mT).mul_(weights)
            ds = dp.addcmul_(weights, lse_grad - dp.sum(-1, keepdim=True))
            piece.put(q_grad, ds @ key * scale)
            k_grad[:, :, piece.kv_heads].index_add_(1, piece.keys, (ds.mT @ query).transpose(1, 2))
            v_grad[:, :, piece.kv_heads].index_add_(1, piece.keys, (weights.mT @ out_grad).transpose(1, 2))
        return q_grad, k_grad.to(k.dtype), v_grad.to(v.dtype)

    def backward_with_summaries(
        self,
        plan: tuple[_Plan, ...],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        outcome: Outcome,
        summaries: Summaries,
    ) -> tuple[Gradients, SummaryGradients]:
        own_q_grad, share, summary_grads = _summaries_backward(q, summaries, outcome, scale)
        # `backward` sums `out_grad . out` over the kept blocks itself, and so lacks the summaries' share of it.
        exact = outcome._replace(lse_grad=outcome.lse_grad - share)
        q_grad, k_grad, v_grad = self.backward(plan, q, k, v, kv_lengths, scale, exact)
        return (q_grad.add_(own_q_grad), k_grad, v_grad), summary_grads


class _Sequences(VarlenPlan):
    """Runs the packed sequences one after another."""

    def __init__(self, layout: VarlenLayout, device: torch.device) -> None:
        self.parts = []
        for number, queries, keys in layout.sequences():
            own = layout.layout_of(number)
            self.parts.append((queries, keys, _Plan(own, upload(own.indices, device), causal=layout.causal)))

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = no_keys_yet(q, v)
        for queries, keys, plan in self.parts:
            inputs = q[:, queries], k[:, keys], v[:, keys]
            out[:, queries], lse[..., queries] = BACKEND.forward(plan, *inputs, kv_lengths, scale)
        return out, lse

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float, outcome: Outcome
    ) -> Gradients:
        q_grad, k_grad, v_grad = (t.new_zeros(t.shape) for t in (q, k, v))
        for queries, keys, plan in self.parts:
            inputs = q[:, queries], k[:, keys], v[:, keys]
            own = BACKEND.backward((plan,), *inputs, kv_lengths, scale, outcome.of_queries(queries))
            q_grad[:, queries], k_grad[:, keys], v_grad[:, keys] = own
        return q_grad, k_grad, v_grad


def _add_summaries(q: Tensor, summaries: Summaries, out: Tensor, lse: Tensor, scale: float) -> None:
    """Merge the summaries into the output and the log-sum-exp of the kept blocks, in place."""
    k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], dim=1) for x in (summaries.k, summaries.v))
    block_row = torch.arange(q.shape[1], device=q.device) // summaries.q_block
    for first in range(0, q.shape[1], _SUMMARY_ROWS_AT_ONCE):
        rows = slice(first, first + _SUMMARY_ROWS_AT_ONCE)
        exact, exact_lse = out[:, rows].transpose(1, 2), lse[:, :, rows, None]
        queries = q[:, rows].transpose(1, 2).to(k.dtype)
        scores = (queries @ k.mT).mul_(scale)
        scores.add_(summaries.log_weights[:, :, block_row[rows]], alpha=math.log(2))
        row_max = torch.maximum(scores.amax(-1, keepdim=True), exact_lse).clamp_(min=torch.finfo(k.dtype).min)
        weights, exact_weight = scores.sub_(row_max).exp_(), (exact_lse - row_max).exp_()
        row_sum = weights.sum(-1, keepdim=True) + exact_weight  # at least 1, or 0 for a query with no key
        estimate = weights @ v
        if (slope := summaries.slope) is not None:
            moved = queries @ slope.matrix - slope.offset[:, None]
            estimate += (
                weights.sum(-1, keepdim=True)
                * slope.size[:, None, None]
                * moved
                * (1 + moved.square().sum(-1, keepdim=True)).rsqrt()
            )
        exact.copy_((estimate + exact_weight * exact) / row_sum.clamp(min=1))
        exact_lse.copy_(row_max + row_sum.log())


def _summaries_backward(
    q: Tensor, summaries: Summaries, outcome: Outcome, scale: float
) -> tuple[Tensor, Tensor, SummaryGradients]:
    """The summaries' shares of Q's gradient and of each query's `out_grad . out`, and their own gradients."""
    assert summaries.slope is not None
    k, v, (matrix, offset, size) = summaries.k[0].transpose(0, 1), summaries.v[0].transpose(0, 1), summaries.slope
    slope_grad = Slope._make(map(torch.zeros_like, summaries.slope))
    grads = SummaryGradients(k.new_zeros(k.shape), v.new_zeros(v.shape), k.new_zeros(k.shape[:2]), slope_grad)
    q_grad, share = k.new_empty(q.shape), k.new_empty(outcome.lse.shape)
    block_row = torch.arange(q.shape[1], device=q.device) // summaries.q_block
    for first in range(0, q.shape[1], _SUMMARY_ROWS_AT_ONCE):
        rows = slice(first, first + _SUMMARY_ROWS_AT_ONCE)
        queries, out, out_grad = (x[0, rows].transpose(0, 1).to(k.dtype) for x in (q, outcome.out, outcome.out_grad))
        lse, lse_grad = outcome.lse[0, :, rows, None], outcome.lse_grad[0, :, rows, None]
        scores = (queries @ k.mT).mul_(scale).add_(summaries.log_weights[0, :, block_row[rows]], alpha=math.log(2))
        weights = scores.sub_(lse.masked_fill(lse.isneginf(), 0)).exp_()

        moved = queries @ matrix - offset[:, None]
        shrink = (1 + moved.square().sum(-1, keepdim=True)).rsqrt()
        along, weight = (out_grad * moved).sum(-1, keepdim=True) * shrink, weights.sum(-1, keepdim=True)
        moved_grad = (out_grad - moved * (along * shrink)) * (weight * shrink * size[:, None, None])
        dp = (out_grad @ v.mT).add_(along * size[:, None, None]).mul_(weights)
        share[0, :, rows] = dp.sum(-1)
        ds = dp.addcmul_(weights, lse_grad - (out_grad * out).sum(-1, keepdim=True))

        q_grad[0, rows] = (ds @ k * scale + moved_grad @ matrix.mT).transpose(0, 1)
        grads.k.add_(ds.mT @ queries, alpha=scale)
        grads.v.add_(weights.mT @ out_grad)
        grads.log_weights.add_(ds.sum(1))
        grads.slope.matrix.add_(queries.mT @ moved_grad)
        grads.slope.offset.sub_(moved_grad.sum(1))
        grads.slope.size.add_((weight * along).sum((1, 2)))
    return q_grad, share, grads


BACKEND = Reference()

"""The backward pass of adaptive attention, with the order of the tokens and the choice of blocks held fixed.

For a few heads at a time it sorts the tensors as the forward pass did, and has the backend differentiate the attention
over the kept blocks and the summaries. `summary_gradients.py` then takes the summaries' gradients back to the tokens.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from radial_attn.backends.base import Backend, Gradients, Outcome
from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import Slope, Summaries
from radial_attn.masks.adaptive.arrangement import Arrangement, problem_of
from radial_attn.masks.adaptive.kernels.method import BLOCK, RUN
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.summary_gradients import QuerySample, add_run_gradients

# A group of heads needs scratch memory of about five times its own Q, K and V. So the heads are split into this many
# groups, unless a group would then have too few tokens, over all its heads, to fill a GPU.
_GROUPS, _FEWEST_TOKENS = 4, 2**18


class Record(NamedTuple):
    """What the backward pass needs of the forward pass. Each tensor starts with the axes `[batch, heads]`."""

    counts: Tensor  # the item's `Counts`
    q_order: Tensor  # the token at each sorted position
    k_order: Tensor
    kept: Tensor  # boolean [rows, columns]
    lse: Tensor  # of the sorted queries
    keys: Tensor  # the summaries', [slots, dim]
    values: Tensor
    log_weights: Tensor  # [slots]: those that the summaries have in a row that skips their block
    matrix: Tensor  # the fields of the `Slope`, with no padded channels
    offset: Tensor
    size: Tensor

    @classmethod
    def blank(cls, q: Tensor, k: Tensor, rule: AdaptiveRule) -> "Record":
        (batch, queries, heads, dim), keys, slots = q.shape, k.shape[1], rule.summary_slots(k.shape[1])

        def zeros(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
            return q.new_zeros((batch, heads, *shape), dtype=dtype or torch.promote_types(q.dtype, torch.float32))

        integers = [zeros(size, dtype=torch.int32) for size in (4, queries, keys)]
        kept = zeros(ceil_div(queries, BLOCK), ceil_div(keys, BLOCK), dtype=torch.bool)
        summaries = zeros(slots, dim), zeros(slots, dim), zeros(slots), zeros(dim, dim), zeros(dim), zeros()
        return cls._make([*integers, kept, zeros(queries), *summaries])

    def of_heads(self, item: int, heads: slice) -> "Record":
        """Views without the batch axis."""
        return Record._make(field[item, heads] for field in self)

    def add(self, part: Arrangement, lse: Tensor) -> None:
        """Fill in the heads of `part`. One that has no whole block has no slope, which then stays zero."""
        (_, queries, _, dim), (k, v, log_weights, _, slope) = part.q.shape, part.summaries
        fields = [part.counts, part.q_order[:, :queries], part.k_order[:, : part.k.shape[1]], part.kept(), lse[0]]
        fields += [k[0].transpose(0, 1), v[0].transpose(0, 1), log_weights[0].amax(1)]
        fields += [] if slope is None else [slope.matrix[:, :dim, :dim], slope.offset[:, :dim], slope.size]
        for target, field in zip(self.of_heads(part.item, part.heads), fields, strict=False):
            target.copy_(field)

    def summaries(self) -> Summaries:
        """Those of a result of `of_heads`."""
        slots = self.log_weights.shape[1]
        exact = self.kept[..., : slots * RUN // BLOCK].repeat_interleave(BLOCK // RUN, 2)
        exact = torch.nn.functional.pad(exact, (0, slots - exact.shape[2]), value=True)
        log_weights = self.log_weights[:, None].masked_fill(exact, -torch.inf)[None]
        slope = Slope(self.matrix, self.offset, self.size)
        return Summaries(_as_batch(self.keys), _as_batch(self.values), log_weights, BLOCK, slope)


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    out_grad: Tensor,
    record: Record,
    is_padded: bool,
    rule: AdaptiveRule,
    scale: float,
    backend: Backend[Any],
) -> Gradients:
    """The contiguous gradients of `q`, `k` and `v`. `is_padded` says whether the call had `kv_lengths`."""
    (batch, tokens, heads, dim), group = q.shape, q.shape[2] // k.shape[2]
    step = ceil_div(heads, ceil_div(heads, max(ceil_div(heads, _GROUPS), _FEWEST_TOKENS // max(tokens, k.shape[1]))))
    # Heads that share keys sort them differently, so each has its own gradient of them until the end.
    q_grad, k_grad, v_grad = (x.new_empty((batch, x.shape[1], heads, dim)) for x in (q, k, v))
    for item in range(batch):
        whole = [x[item].contiguous() for x in (q, k, v, out, out_grad)]
        for first in range(0, heads, step):
            some = slice(first, min(first + step, heads))
            own, head = record.of_heads(item, some), torch.arange(some.start, some.stop, device=q.device)
            sample = QuerySample.of(q[item, :, some], own.counts[0], rule.leading, backend.gpu_kernels)
            by_query, by_key = (own.q_order, head), (own.k_order, head // group)
            tensors = [_gather(x, *(by_key if i in (1, 2) else by_query)) for i, x in enumerate(whole)]
            grads, moments_grad = _sorted_gradients(tensors, own, sample, is_padded, rule, scale, backend)
            for target, grad, order in zip(
                (q_grad, k_grad, v_grad), grads, (own.q_order, own.k_order, own.k_order), strict=True
            ):
                target[item, :, some] = _unsort(grad[0], order)
            sample.add_gradients(q_grad[item, :, some], *moments_grad)
            del tensors, grads
    if group > 1:
        k_grad, v_grad = (x.unflatten(2, (-1, group)).sum(3) for x in (k_grad, v_grad))
    return q_grad, k_grad, v_grad


def _sorted_gradients(
    tensors: list[Tensor],
    own: Record,
    sample: QuerySample,
    is_padded: bool,
    rule: AdaptiveRule,
    scale: float,
    backend: Backend[Any],
) -> tuple[Gradients, tuple[Tensor, Tensor]]:
    """The gradients of the sorted Q, K and V, and of the queries' moments. It overwrites `tensors`."""
    (q, k, v, out, out_grad), counts, lse = tensors, own.counts[0], own.lse[None]
    if is_padded:  # a zero weight does not cancel a NaN, and neither does a zero gradient
        padding = torch.arange(k.shape[1], device=k.device) >= counts[3]
        for x in (k, v):
            x.masked_fill_(padding[:, None, None], 0)
        if q.shape[1] == k.shape[1]:
            lse = lse.masked_fill(unused := padding & ~lse.isfinite(), -torch.inf)
            for x in (q, out, out_grad):
                x.masked_fill_(unused.mT[..., None], 0)
    plan = backend.plan_backward_on_device(own.kept, problem_of(q), q, k)
    outcome, summaries = Outcome(out, lse, out_grad, torch.zeros_like(lse)), own.summaries()
    grads, summary_grads = backend.backward_with_summaries(plan, q, k, v, counts[3:], scale, outcome, summaries)

    def runs(x: Tensor) -> Tensor:
        return x[0, : rule.blocks(k.shape[1]) * BLOCK].transpose(0, 1).unflatten(1, (-1, RUN))

    inputs, slope = (runs(k), runs(v), runs(grads[1]), runs(grads[2])), Slope(own.matrix, own.offset, own.size)
    return grads, add_run_gradients(*inputs, slope, summary_grads, sample, counts, scale, backend.gpu_kernels)


def _as_batch(x: Tensor) -> Tensor:
    """`[heads, tokens, dim]` viewed as `[1, tokens, heads, dim]`."""
    return x.transpose(0, 1)[None]


def _gather(x: Tensor, order: Tensor, head: Tensor) -> Tensor:
    """From a contiguous `[tokens, all heads, dim]`, a batch of one with the tokens `order[i]` of each `head[i]`."""
    rows = order.long() * x.shape[1] + head[:, None]
    return _as_batch(x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, order.shape))


def _unsort(x: Tensor, order: Tensor) -> Tensor:
    """Put a contiguous, sorted `[tokens, heads, dim]` back in the original order."""
    heads, tokens = order.shape
    rows = torch.arange(tokens * heads, device=x.device).view(tokens, heads)
    rows = torch.empty_like(rows).scatter_(0, order.T.long(), rows)
    return x.flatten(0, 1).index_select(0, rows.flatten()).view(x.shape)

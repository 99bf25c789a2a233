"""The backward pass of adaptive attention, with the order of the tokens and the choice of blocks held fixed.

For a few heads at a time it sorts the tensors as the forward pass did, and has the backend differentiate the attention
over the kept blocks and the summaries. `summary_gradients.py` then takes the summaries' gradients back to the tokens.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radial_attn.backends.base import Backend, Gradients, Outcome, SummaryGradients
from radial_attn.backends.rehearsal import rehearse_once
from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import Slope, Summaries
from radial_attn.masks.adaptive.arrangement import Arrangement, problem_of
from radial_attn.masks.adaptive.kernels.method import BLOCK, RUN
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.summary_gradients import QuerySample, add_run_gradients, finish_by_kernel

# A group of heads needs scratch memory of about three times its own Q, K and V. So the heads are split into this many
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

    @property
    def slope(self) -> Slope:
        return Slope(self.matrix, self.offset, self.size)

    def summaries(self) -> Summaries:
        """Those of a result of `of_heads`."""
        slots = self.log_weights.shape[1]
        exact = self.kept[..., : slots * RUN // BLOCK].repeat_interleave(BLOCK // RUN, 2)
        exact = torch.nn.functional.pad(exact, (0, slots - exact.shape[2]), value=True)
        log_weights = self.log_weights[:, None].masked_fill(exact, -torch.inf)[None]
        return Summaries(_as_batch(self.keys), _as_batch(self.values), log_weights, BLOCK, self.slope)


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

    def fill(item: int, first: int) -> None:
        some, by_kernels = slice(first, first + step), backend.gpu_kernels
        own, targets = record.of_heads(item, some), [x[item, :, some] for x in (q_grad, k_grad, v_grad)]
        sample = QuerySample.of(q[item, :, some], own.counts[0], rule.leading, by_kernels)
        by_query, by_key = (own.q_order, first, 1, by_kernels), (own.k_order, first, group, by_kernels)
        tensors = [
            _sort(x[item], *(by_key if i in (1, 2) else by_query)) for i, x in enumerate((q, k, v, out, out_grad))
        ]
        grads = _sorted_gradients(tensors, own, is_padded, scale, backend)
        finish = _finish_by_kernels if by_kernels else _finish_by_torch
        sample.add_gradients(targets[0], *finish(tensors[1][0], tensors[2][0], *grads, targets, own, sample, scale))

    if backend.gpu_kernels:
        rehearse_once(("backward", backend.name, q.dtype, dim), q.device, partial(fill, 0, 0))
    for item in range(batch):
        for first in range(0, heads, step):
            fill(item, first)
    if group > 1:
        return q_grad, k_grad.unflatten(2, (-1, group)).sum(3), v_grad.unflatten(2, (-1, group)).sum(3)
    return q_grad, k_grad, v_grad


def _sort(x: Tensor, order: Tensor, first_head: int, group: int, by_kernels: bool) -> Tensor:
    """From `[tokens, heads, dim]`, a batch of one with the tokens `order[i]` of head `(first_head + i) // group`."""
    if not by_kernels:
        heads = (first_head + torch.arange(len(order), device=x.device)) // group
        return _as_batch(x[order.long(), heads[:, None]])
    from radial_attn.masks.adaptive.kernels.gradients import move_tokens

    result = _as_batch(x.new_empty((*order.shape, x.shape[2])))
    move_tokens(x, result[0], order, True, first_head, group)
    return result


def _sorted_gradients(
    tensors: list[Tensor], own: Record, is_padded: bool, scale: float, backend: Backend[Any]
) -> tuple[Gradients, SummaryGradients]:
    """The gradients of the sorted Q, K and V with the summaries held fixed, and of those. It overwrites `tensors`."""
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
    return backend.backward_with_summaries(plan, q, k, v, counts[3:], scale, outcome, summaries)


def _finish_by_torch(
    k: Tensor,
    v: Tensor,
    grads: Gradients,
    summary_grads: SummaryGradients,
    targets: list[Tensor],
    own: Record,
    sample: QuerySample,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Add the summaries' part to `grads`, and unsort them into `targets`. Return those of the queries' moments."""
    counts, heads = own.counts[0], torch.arange(k.shape[1], device=k.device)
    summarised = min(len(k) // RUN, own.keys.shape[1]) * RUN
    k, v, k_grad, v_grad = (
        x[:summarised].transpose(0, 1).unflatten(1, (-1, RUN)) for x in (k, v, grads[1][0], grads[2][0])
    )
    moment_grads = add_run_gradients(k, v, k_grad, v_grad, own.slope, summary_grads, sample, counts, scale)
    for target, grad, order in zip(targets, grads, (own.q_order, own.k_order, own.k_order), strict=True):
        target[order.T.long(), heads] = grad[0]
    return moment_grads


def _finish_by_kernels(
    k: Tensor,
    v: Tensor,
    grads: Gradients,
    summary_grads: SummaryGradients,
    targets: list[Tensor],
    own: Record,
    sample: QuerySample,
    scale: float,
) -> tuple[Tensor, Tensor]:
    from radial_attn.masks.adaptive.kernels.gradients import move_tokens

    move_tokens(grads[0][0], targets[0], own.q_order, False, 0, 1)
    pairs = (k, v), (grads[1][0], grads[2][0]), (targets[1], targets[2])
    return finish_by_kernel(*pairs, own.k_order, own.slope, summary_grads, sample, own.counts[0], scale)


def _as_batch(x: Tensor) -> Tensor:
    """`[heads, tokens, dim]` viewed as `[1, tokens, heads, dim]`."""
    return x.transpose(0, 1)[None]

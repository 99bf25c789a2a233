"""`Arrangement`: a few heads of one batch item, with their tokens sorted by similarity and their blocks selected."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.backends.base import Backend, Feature, Problem
from radial_attn.backends.machine import arch_of
from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import (
    Reordering,
    Slope,
    Summaries,
    Tiles,
    clamp_lengths,
    pad_head_dim,
    with_aligned_rows,
)
from radial_attn.masks.adaptive import plain
from radial_attn.masks.adaptive.kernels.method import (
    BLOCK,
    MOST_HEADS_AT_ONCE,
    PART,
    RUN,
    SLOPE_PIECES,
    Counts,
    Decision,
    Ordering,
    run_slots,
)
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.ops.recall import SAMPLED_QUERIES, block_weights
from radial_attn.ops.sampling import spread

if TYPE_CHECKING:
    from radial_attn.masks.adaptive.kernels.summaries import Runs

_MEMORY_SHARE = 0.48  # the scratch memory allowed, as a share of the size of Q, K and V together
_TABLES_SHARE = 0.24  # the same beside the sorted K and V of all heads, which a tolerance holds


def problem_of(q: Tensor) -> Problem:
    return Problem(q.device, q.dtype, q.shape[3], needs=frozenset({Feature.ADAPTIVE}))


@dataclass(frozen=True)
class Arrangement:
    """Each query head has its own order of the keys, even where heads share them. Tensors have a batch of one.

    Attributes:
        q: The queries of `heads`, in the original order.
        k: The sorted keys, for each of those heads, and likewise `v`.
        q_order: `[heads, at least the queries]`, the token at each sorted position, and likewise `k_order`.
        counts: The item's `Counts`, on the device.
        summaries: One for each run of keys. Those in a kept block have a log-weight of `-inf`.
        tiles: The kept blocks, for a backend with GPU kernels.
    """

    item: int
    heads: slice
    q: Tensor
    k: Tensor
    v: Tensor
    q_order: Tensor
    k_order: Tensor
    counts: Tensor
    summaries: Summaries
    tiles: Tiles | None = None

    @property
    def length(self) -> Tensor:
        """The number of valid keys, as `kv_lengths` for a batch of one."""
        return self.counts[3:]

    def kept(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Boolean `[heads, rows, columns]`: the blocks that are exact."""
        columns = ceil_div(self.k.shape[1], BLOCK)
        kept = self.summaries.log_weights[0, :, rows, :: BLOCK // RUN].isneginf()
        return F.pad(kept, (0, columns - kept.shape[2]), value=True)

    def exact_keys(self, query: int) -> Tensor:
        """Boolean `[heads, keys]`: the keys that this query attends to exactly, all in the original order."""
        heads, keys = torch.arange(len(self.q_order), device=self.q.device), self.k.shape[1]
        rows = (self.q_order[:, : self.q.shape[1]] == query).int().argmax(1) // BLOCK
        by_place = self.kept(rows)[heads, heads].repeat_interleave(BLOCK, 1)[:, :keys]
        return torch.zeros_like(by_place).scatter_(1, self.k_order[:, :keys].long(), by_place)

    def attend(self, backend: Backend[Any], scale: float, out: Tensor, needs_lse: bool = False) -> Tensor | None:
        """Write these heads' part of the whole batch's `out`. Without `tiles` there is just one head.

        With `needs_lse`, the result is the log-sum-exp of the sorted queries.
        """
        q, k, v, problem = self.q, self.k, self.v, problem_of(self.q)
        if self.tiles is None:
            plan = backend.plan_on_device(self.kept(), problem, q, k)
        else:
            plan = backend.plan_from_tiles(self.tiles, problem)
        reordering = Reordering(self.q_order, out[self.item : self.item + 1, :, self.heads], needs_lse)
        return backend.forward(plan, q, k, v, self.length, scale, self.summaries, reordering)[1]

    def lower_recall(self, recall: Tensor, scale: float, use_kernels: bool) -> None:
        """Lower all heads' `recall`, `[heads, 1]`, to what these heads have on queries from all their sorted blocks."""
        heads = torch.arange(self.q.shape[2], device=self.q.device)
        places = spread(SAMPLED_QUERIES, self.counts[0].long() * BLOCK, heads.device)
        queries = self.q[:, self.q_order[:, places].T.long(), heads]
        weights = block_weights(queries, self.k, self.length, BLOCK, scale, use_kernels)[0]
        recall[self.heads, 0] = recall[self.heads, 0].minimum((weights * self.kept(places // BLOCK)).sum(2).mean(1))


def arrange(
    q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, rule: AdaptiveRule, scale: float, backend: Backend[Any]
) -> Iterator[Arrangement]:
    """Arrange each head and batch item independently. Drop each result before taking the next, to free its memory."""
    for item in range(len(q)):
        length = None if kv_lengths is None else clamp_lengths(kv_lengths[item], k.shape[1])
        if backend.gpu_kernels:
            yield from _by_kernels(item, q, k, v, length, rule, scale, backend)
        else:
            yield from _by_torch(item, q, k, v, length, rule, scale)


def _by_torch(
    item: int, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None, rule: AdaptiveRule, scale: float
) -> Iterator[Arrangement]:
    counts = rule.counts(q.shape[1], k.shape[1], k.shape[1] if length is None else int(length))
    for index in range(q.shape[2]):
        own = head_of(q, k, v, item, index)
        head = plain.order_head(*own, counts, rule, scale)
        yield of_plain_head(item, index, own, head, counts, head.summaries(head.most_important(counts)))


def head_of(q: Tensor, k: Tensor, v: Tensor, item: int, head: int) -> tuple[Tensor, Tensor, Tensor]:
    """One query head's Q, K and V, as `[tokens, dim]`."""
    kv_head = head // (q.shape[2] // k.shape[2])
    return q[item, :, head], k[item, :, kv_head], v[item, :, kv_head]


def of_plain_head(
    item: int, index: int, own: tuple[Tensor, Tensor, Tensor], head: plain.Head, counts: Counts, summaries: Summaries
) -> Arrangement:
    q, k, v = (x[None, :, None] for x in (own[0], own[1][head.k_order], own[2][head.k_order]))
    orders, on_device = (head.q_order[None], head.k_order[None]), q.new_tensor(counts, dtype=torch.int32)
    return Arrangement(item, slice(index, index + 1), q, k, v, *orders, on_device, summaries)


def _by_kernels(
    item: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    length: Tensor | None,
    rule: AdaptiveRule,
    scale: float,
    backend: Backend[Any],
) -> Iterator[Arrangement]:
    from radial_attn.masks.adaptive.kernels import choice, slope
    from radial_attn.masks.adaptive.kernels.summaries import summarise

    ordering = sort_tokens(q[item], k[item], length, rule, scale)

    def arranged(some: slice) -> Arrangement:
        own = ordering.of_heads(some)
        runs = summarise(k[item], v[item], own, some.start, q.shape[2] // k.shape[2], scale)
        importance = choice.importance_of(own, runs, ceil_div(q.shape[1], BLOCK), scale)
        fitted = slope.fit_slope(runs, own.moments, own.counts, scale)
        return of_runs(item, some, q, k, rule, backend, own, runs, importance, fitted)

    yield from map(arranged, groups_of_heads(q, k, backend))


def sort_tokens(q: Tensor, k: Tensor, length: Tensor | None, rule: AdaptiveRule, scale: float) -> Ordering:
    """Sort all heads of one item's `[tokens, heads, dim]` on the device."""
    from radial_attn.masks.adaptive.kernels.tree import find_orders

    q, k = with_aligned_rows(q), with_aligned_rows(k)
    return find_orders(q, k, length, rule.sizes(len(q), len(k)), arch_of(q.device), scale)


def of_runs(
    item: int,
    heads: slice,
    q: Tensor,
    k: Tensor,
    rule: AdaptiveRule,
    backend: Backend[Any],
    ordering: Ordering,
    runs: "Runs",
    importance: Tensor,
    slope: Slope,
    decision: Decision | None = None,
) -> Arrangement:
    """Choose the blocks on the device. `ordering` and the arguments after it are those of these heads alone."""
    from radial_attn.masks.adaptive.kernels.choice import choose

    slots, width = rule.summary_slots(k.shape[1]), backend.tile_width(problem_of(q))
    tiles, log_weights = choose(importance, runs, ordering.counts, slots, width, decision, backend.exact)
    keys, values = _as_batches(runs.kv, k.shape[1], k.shape[3])
    key, value = _as_batches(runs.vectors, slots, k.shape[3])
    orders, summaries = (ordering.queries, ordering.keys), Summaries(key, value, log_weights[None], BLOCK, slope)
    return Arrangement(
        item, heads, q[item : item + 1, :, heads], keys, values, *orders, ordering.counts, summaries, tiles
    )


def _as_batches(x: Tensor, tokens: int, dim: int) -> list[Tensor]:
    """The first two of `[any, heads, whole tiles, padded dim]`, each as `[1, tokens, heads, dim]`."""
    plane, head, token, _ = x.stride()
    return [
        x.as_strided((1, tokens, x.shape[1], dim), (plane, token, head, 1), x.storage_offset() + i * plane)
        for i in range(2)
    ]


def groups_of_heads(q: Tensor, k: Tensor, backend: Backend[Any], gathers: bool = True) -> list[slice]:
    """Groups of about equal size, as large as the scratch memory allows. Without `gathers`, K and V need none."""
    heads, width, dim = q.shape[2], backend.tile_width(problem_of(q)), pad_head_dim(k.shape[3])
    blocks = ceil_div(q.shape[1], BLOCK) * run_slots(k.shape[1]) * RUN // BLOCK
    ordering = heads * max(q.shape[1], k.shape[1]) * (20 + dim * k.element_size() / PART)
    keys = k.shape[1] * dim * (2.1 * gathers * k.element_size() + (0 if backend.exact else 2))
    slope = 4 * SLOPE_PIECES * dim**2
    tables = 4 * blocks * (1 + BLOCK // RUN + BLOCK // width)  # importance, log-weights and tiles
    room = (_MEMORY_SHARE if gathers else _TABLES_SHARE) * (q.numel() + 2 * k.numel()) * q.element_size() - ordering
    most = min(room / (keys + slope + tables), torch.iinfo(torch.int32).max / (blocks * BLOCK // width))
    most = min(max(1, int(most)), MOST_HEADS_AT_ONCE)
    step = ceil_div(heads, ceil_div(heads, most))
    return [slice(first, min(first + step, heads)) for first in range(0, heads, step)]

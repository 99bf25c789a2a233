"""`Arrangement`: a few heads of one batch item, with their tokens sorted by similarity and their blocks selected."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.backends.base import Backend, Feature, Problem
from radial_attn.backends.machine import arch_of
from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import SUMMARY_TILE, Reordering, Summaries, Tiles, clamp_lengths, pad_head_dim
from radial_attn.masks.adaptive import plain
from radial_attn.masks.adaptive.kernels.method import BLOCK, PART, RUN, SLOPE_PIECES, Counts
from radial_attn.masks.adaptive.rule import AdaptiveRule

_MEMORY_SHARE = 0.48  # the scratch memory allowed, as a share of the size of Q, K and V together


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

    def attend(self, backend: Backend[Any], scale: float, out: Tensor) -> None:
        """Write these heads' part of the whole batch's `out`. Without `tiles` there is just one head."""
        q, k, v, problem = self.q, self.k, self.v, problem_of(self.q)
        if self.tiles is None:
            plan = backend.plan_on_device(self.kept(), problem, q, k)
        else:
            plan = backend.plan_from_tiles(self.tiles, problem)
        reordering = Reordering(self.q_order, out[self.item : self.item + 1, :, self.heads])
        backend.forward(plan, q, k, v, self.length, scale, self.summaries, reordering)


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
    from radial_attn.masks.adaptive.kernels import choice, slope, tree
    from radial_attn.masks.adaptive.kernels.summaries import summarise

    (_, q_tokens, heads, dim), (_, kv_tokens, kv_heads, _) = q.shape, k.shape
    slots, runs = rule.summary_slots(kv_tokens), ceil_div(kv_tokens, RUN * SUMMARY_TILE) * SUMMARY_TILE
    width = backend.tile_width(problem_of(q))
    own_q, own_k, own_v = q[item], k[item], v[item]
    ordering = tree.find_orders(own_q, own_k, length, rule.sizes(q_tokens, kv_tokens), arch_of(q.device))
    counts = ordering.counts

    def arranged(some: slice) -> Arrangement:
        own, queries = ordering.of_heads(some), q[item : item + 1, :, some]
        found = summarise(own_k, own_v, own, some.start, heads // kv_heads, runs, scale)
        tiles, log_weights = choice.choose(own, found, ceil_div(q_tokens, BLOCK), slots, scale, width)
        keys, values = _as_batches(found.kv, kv_tokens, dim)
        key, value = _as_batches(found.vectors, slots, dim)
        summaries = Summaries(
            key, value, log_weights[None], BLOCK, slope.fit_slope(found, own.q_moments, counts, scale)
        )
        return Arrangement(item, some, queries, keys, values, own.queries, own.keys, counts, summaries, tiles)

    step = _heads_at_once(q, k, runs, width, backend.exact)
    for first in range(0, heads, step):
        yield arranged(slice(first, min(first + step, heads)))


def _as_batches(x: Tensor, tokens: int, dim: int) -> list[Tensor]:
    """The first two of `[any, heads, whole tiles, padded dim]`, each as `[1, tokens, heads, dim]`."""
    plane, head, token, _ = x.stride()
    return [x.as_strided((1, tokens, x.shape[1], dim), (plane, token, head, 1), i * plane) for i in range(2)]


def _heads_at_once(q: Tensor, k: Tensor, runs: int, width: int, is_exact: bool) -> int:
    """How many heads to arrange together: as many as the scratch memory allows, in groups of about equal size."""
    heads, blocks = q.shape[2], ceil_div(q.shape[1], BLOCK) * runs * RUN // BLOCK
    ordering = heads * max(q.shape[1], k.shape[1]) * (16 + pad_head_dim(k.shape[3]) * k.element_size() / PART)
    keys = k.shape[1] * pad_head_dim(k.shape[3]) * (2.1 * k.element_size() + (0 if is_exact else 1))
    slope = 4 * SLOPE_PIECES * pad_head_dim(k.shape[3]) ** 2
    tables = 4 * blocks * (1 + BLOCK // RUN + BLOCK // width)  # importance, log-weights and tiles
    room = _MEMORY_SHARE * (q.numel() + 2 * k.numel()) * q.element_size() - ordering
    most = min(room / (keys + slope + tables), torch.iinfo(torch.int32).max / (blocks * BLOCK // width))
    return ceil_div(heads, ceil_div(heads, max(1, int(most))))

"""Clustering for `far_field` in plain Triton: assign each key to its nearest seed, and average each cluster.

A cluster's *slot* is its index across all batch items and heads. Keys in no cluster get the slot after the last.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.launch import pad_head_dim
from radial_attn.kernels.portable.tiles import HeadSlice, can_use_tma, load_tile, source, warps_for

_KEYS, _CLUSTERS = 128, 64
_MEMBERS = tl.constexpr(4)
_UNROLL = tl.constexpr(4)
_RUN = tl.constexpr(64)


@triton.jit(do_not_specialize=["heads", "tokens", "kv_block", "columns"])
def _assign(
    k_source: "Any",
    seed_source: "Any",
    half_norms: tl.tensor,
    clustered_columns: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    members: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    kv_block: tl.tensor,
    columns: tl.tensor,
    clusters: tl.tensor,
    KEYS: tl.constexpr,
    CLUSTERS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, KEYS)
    batch_head, at = tl.program_id(0) // tiles, tl.program_id(0) % tiles * KEYS
    batch, head = batch_head // heads, batch_head % heads
    keys = load_tile(HeadSlice(k_source, batch, head), at, tokens, KEYS, DIM, PADDED_DIM, TMA)
    half_norms += batch_head.to(tl.int64) * clusters + tl.arange(0, CLUSTERS)

    # Keeping the scores of each key's best tile, and searching them once, is cheaper than an argmax in every tile.
    best, cluster = tl.full([KEYS], float("-inf"), tl.float32), tl.zeros([KEYS], tl.int32)
    best_scores = tl.full([KEYS, CLUSTERS], float("-inf"), tl.float32)
    for tile in range(clusters // CLUSTERS):
        first = tl.cast(tile, tl.int32) * CLUSTERS
        seeds = load_tile(HeadSlice(seed_source, batch, head), first, None, CLUSTERS, DIM, PADDED_DIM, TMA)
        scores = tl.dot(keys, seeds.T) - tl.load(half_norms + first)[None, :]
        nearness = tl.max(scores, 1)
        nearer = nearness > best  # never for NaN, so a key that holds one joins the first cluster
        best, cluster = tl.where(nearer, nearness, best), tl.where(nearer, first, cluster)
        best_scores = tl.where(nearer[:, None], scores, best_scores)
    cluster += tl.min(tl.where(best_scores == best[:, None], tl.arange(0, CLUSTERS)[None, :], CLUSTERS - 1), 1)

    token = at + tl.arange(0, KEYS)
    column = token // kv_block
    clustered = tl.load(clustered_columns + column, mask=token < tl.load(lengths + batch), other=0) != 0
    slot = tl.where(clustered, batch_head * clusters + cluster, tl.num_programs(0) // tiles * clusters)
    tl.store(slots + batch_head.to(tl.int64) * tokens + token, slot, mask=token < tokens)
    tl.atomic_add(
        members + (batch_head.to(tl.int64) * columns + column) * clusters + cluster, 1, mask=clustered, sem="relaxed"
    )


class _Sorted(NamedTuple):
    """K or V, read in the order of its tokens' slots."""

    x: tl.tensor
    strides: tl.tuple
    order: tl.tensor  # indexes [batch, heads, tokens], flattened
    heads: tl.tensor
    tokens: tl.tensor


@triton.jit
def _add_members(
    total: tl.tensor, rows: _Sorted, batch_head: tl.tensor, start: tl.tensor, end: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    channel, strides = tl.arange(0, total.shape[1])[None, :].to(tl.int64), rows.strides
    x = rows.x + batch_head // rows.heads * strides[0] + batch_head % rows.heads * strides[2] + channel * strides[3]
    for first in range(start, end, _MEMBERS * _UNROLL):
        for part in tl.static_range(_UNROLL):
            member = first + part * _MEMBERS + tl.arange(0, _MEMBERS)[:, None]
            token = tl.load(rows.order + member, mask=member < end, other=0) - batch_head * rows.tokens
            total += tl.load(x + token * strides[1], mask=(member < end) & (channel < DIM), other=0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["heads", "tokens", "spare"])
def _sum_runs(
    x: tl.tensor,
    strides: tl.tuple,
    order: tl.tensor,
    slots: tl.tensor,
    run_sums: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    clusters: tl.tensor,
    spare: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """One cluster can hold a tenth of the keys, so each aligned run of `_RUN` members is summed by its own program."""
    run = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + run * _RUN).to(tl.int64)
    if (slot == tl.load(slots + run * _RUN + _RUN - 1)) & (slot != spare):
        total, rows = tl.zeros([_MEMBERS, PADDED_DIM], tl.float32), _Sorted(x, strides, order, heads, tokens)
        total = _add_members(total, rows, slot // clusters, run * _RUN, run * _RUN + _RUN, DIM)
        tl.store(run_sums + run * PADDED_DIM + tl.arange(0, PADDED_DIM), tl.sum(total, 0))


@triton.jit(do_not_specialize=["heads", "tokens"])
def _mean(
    x: tl.tensor,
    strides: tl.tuple,
    order: tl.tensor,
    starts: tl.tensor,
    run_sums: tl.tensor,
    means: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    clusters: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    batch_head = slot // clusters
    start, end = tl.load(starts + slot), tl.load(starts + slot + 1)
    if start == end:  # an empty cluster has no weight; copying a real key keeps the tile's int8 scale small
        start = tl.load(starts + batch_head * clusters)
        end = tl.minimum(start + 1, tl.load(starts + batch_head * clusters + clusters))
    first_run, end_run = tl.cdiv(start, _RUN), end // _RUN
    has_runs = first_run < end_run

    total, rows = tl.zeros([_MEMBERS, PADDED_DIM], tl.float32), _Sorted(x, strides, order, heads, tokens)
    total = _add_members(total, rows, batch_head, start, tl.where(has_runs, first_run * _RUN, end), DIM)
    total = _add_members(total, rows, batch_head, tl.where(has_runs, end_run * _RUN, end), end, DIM)
    channel = tl.arange(0, PADDED_DIM)
    for first in range(first_run, end_run, _MEMBERS):
        run = first + tl.arange(0, _MEMBERS)[:, None]
        total += tl.load(run_sums + run * PADDED_DIM + channel[None, :], mask=run < end_run, other=0)
    mean = tl.sum(total, 0) / tl.maximum(end - start, 1).to(tl.float32)
    means += ((batch_head // heads * clusters + slot % clusters) * heads + batch_head % heads) * DIM
    tl.store(means + channel, mean, mask=channel < DIM)


def assign(
    k: Tensor, seeds: Tensor, half_norms: Tensor, clustered_columns: Tensor, lengths: Tensor, kv_block: int, arch: int
) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, dim = k.shape
    clusters, columns = seeds.shape[1], len(clustered_columns)
    padded, use_tma = pad_head_dim(dim), can_use_tma(arch, k, seeds)
    narrow = half_norms.numel() <= torch.iinfo(torch.int16).max  # which sorts in half the passes
    slots = k.new_empty((batch, heads, tokens), dtype=torch.int16 if narrow else torch.int32)
    members = k.new_zeros((batch, heads, columns, clusters), dtype=torch.int32)
    _assign[(batch * heads * triton.cdiv(tokens, _KEYS),)](
        source(k, _KEYS, padded, use_tma),
        source(seeds, _CLUSTERS, padded, use_tma),
        half_norms,
        clustered_columns,
        lengths,
        slots,
        members,
        heads,
        tokens,
        kv_block,
        columns,
        clusters,
        KEYS=_KEYS,
        CLUSTERS=_CLUSTERS,
        DIM=dim,
        PADDED_DIM=padded,
        TMA=use_tma,
        num_warps=warps_for(arch, _KEYS),
        num_stages=2,
        maxnreg=168,  # so that three programs fit an SM
        enable_fp_fusion=True,
    )
    return slots, members


def means(x: Tensor, slots: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    """Each cluster's members are summed in a fixed order, with no atomics, so the result repeats bit for bit."""
    batch, tokens, heads, dim = x.shape
    count, runs, padded = len(starts) - 1, len(slots) // _RUN.value, pad_head_dim(dim)
    clusters = count // (batch * heads)
    run_sums, result = x.new_empty((runs + 1, padded), dtype=torch.float32), x.new_empty((batch, clusters, heads, dim))
    _sum_runs[(runs,)](
        x,
        x.stride(),
        order,
        slots,
        run_sums,
        heads,
        tokens,
        clusters,
        count,
        dim,
        padded,
        num_warps=1,
        enable_fp_fusion=True,
    )
    _mean[(count,)](
        x,
        x.stride(),
        order,
        starts,
        run_sums,
        result,
        heads,
        tokens,
        clusters,
        dim,
        padded,
        num_warps=1,
        enable_fp_fusion=True,
    )
    return result

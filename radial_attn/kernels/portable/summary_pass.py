"""A second pass after the portable forward kernel, which merges the summaries into its output and log-sum-exp."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.launch import Reordering, Summaries, pad_head_dim
from radial_attn.kernels.common.rows import LN_2, LOG2_E
from radial_attn.kernels.portable.tiles import (
    HeadSlice,
    can_use_tma,
    load_tile,
    reordered_rows,
    source,
    store_tile,
    warps_for,
)

_KEYS = 64  # summaries in a tile


@triton.jit(do_not_specialize=["heads", "group", "tokens", "q_block"])
def _extend(
    q_source: "Any",
    k_source: "Any",
    v_source: "Any",
    out_source: "Any",
    log_weights: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    order: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    tokens: tl.tensor,
    q_block: tl.tensor,
    count: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
    reordering: tl.tuple,
    slope: tl.tuple,
) -> None:
    tiles = tl.cdiv(tokens, QUERIES)
    entry = tl.load(order + tl.program_id(0)) if len(reordering) > 0 else tl.program_id(0)
    if entry < 0:
        return
    batch_head, at = entry // tiles, entry % tiles * QUERIES
    batch, head = batch_head // heads, batch_head % heads
    query = at + tl.arange(0, QUERIES)
    lse += batch_head.to(tl.int64) * tokens + query
    log_weights += (batch_head.to(tl.int64) * tl.cdiv(tokens, q_block) + at // q_block) * count + tl.arange(0, KEYS)
    k, v = HeadSlice(k_source, batch, head // group), HeadSlice(v_source, batch, head // group)

    if len(reordering) > 0:
        places, inside = reordered_rows(reordering, head, at, tokens, QUERIES, DIM, PADDED_DIM, True)
        exact = tl.load(places, mask=inside, other=0.0)
    else:
        exact = load_tile(HeadSlice(out_source, batch, head), at, tokens, QUERIES, DIM, PADDED_DIM, False)
    # The kept blocks enter the online softmax as one key, whose score is their log-sum-exp and whose value is `out`.
    acc = exact.to(tl.float32)
    row_max = tl.load(lse, mask=query < tokens, other=0.0) * LOG2_E
    row_sum = tl.where(row_max == float("-inf"), 0.0, 1.0)
    row_max = tl.maximum(row_max, -1e38)
    exact_sum = row_sum

    if len(reordering) > 0:
        places, inside = reordered_rows(reordering, head, at, tokens, QUERIES, DIM, PADDED_DIM, False)
        q = tl.load(places, mask=inside, other=0.0)
    else:
        q = load_tile(HeadSlice(q_source, batch, head), at, tokens, QUERIES, DIM, PADDED_DIM, TMA)
    factor = tl.full([], scale, tl.float32) * LOG2_E
    for tile in range(count // KEYS):
        first = tl.cast(tile, tl.int32) * KEYS
        qk = tl.dot(q, load_tile(k, first, None, KEYS, DIM, PADDED_DIM, TMA).T)
        scores = qk * factor + tl.load(log_weights + first)[None, :]
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale, p = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
        values = load_tile(v, first, None, KEYS, DIM, PADDED_DIM, TMA)
        acc = tl.dot(p.to(values.dtype), values, acc * rescale[:, None])
        row_sum, row_max = row_sum * rescale + tl.sum(p, 1), new_max
        exact_sum *= rescale

    if len(slope) > 0:
        channel = tl.arange(0, PADDED_DIM)
        matrix = tl.load(slope[0] + (head * PADDED_DIM + channel[:, None]) * PADDED_DIM + channel[None, :])
        moved = tl.dot(q, matrix) - tl.load(slope[1] + head * PADDED_DIM + channel)[None, :]
        acc += (
            moved
            * ((row_sum - exact_sum) * tl.load(slope[2] + head) * tl.rsqrt(tl.sum(moved * moved, 1) + 1.0))[:, None]
        )

    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    tl.store(lse, tl.where(empty, float("-inf"), (row_max + tl.log2(row_sum)) * LN_2), mask=query < tokens)
    if len(reordering) > 0:
        places, inside = reordered_rows(reordering, head, at, tokens, QUERIES, DIM, PADDED_DIM, True)
        tl.store(places, acc * (1.0 / row_sum)[:, None], mask=inside)
    else:
        store_tile(out, acc * (1.0 / row_sum)[:, None], batch, head, query, tokens, heads, DIM)


def extend(
    q: Tensor,
    summaries: Summaries,
    out: Tensor,
    lse: Tensor,
    order: Tensor,
    scale: float,
    arch: int,
    reordering: Reordering | None = None,
) -> None:
    """`order` is that of the forward kernel's `Tiles`, and is read only under a `reordering`."""
    k, v, log_weights, q_block, slope = summaries
    batch, tokens, heads, dim = q.shape
    height, padded, use_tma = math.gcd(q_block, 128), pad_head_dim(dim), can_use_tma(arch, q, k, v)
    _extend[(batch * heads * triton.cdiv(tokens, height),)](
        source(q, height, padded, use_tma),
        source(k, _KEYS, padded, use_tma),
        source(v, _KEYS, padded, use_tma),
        source(out, height, padded, use_tma=False),
        log_weights,
        out,
        lse,
        order,
        scale,
        heads,
        heads // k.shape[2],
        tokens,
        q_block,
        k.shape[1],
        QUERIES=height,
        KEYS=_KEYS,
        DIM=dim,
        PADDED_DIM=padded,
        TMA=use_tma,
        reordering=() if reordering is None else reordering.argument(q),
        slope=tuple(slope or ()),
        enable_fp_fusion=True,
        num_warps=warps_for(arch, height) if slope is None else 8,  # the slope needs a second accumulator
        num_stages=2,
    )

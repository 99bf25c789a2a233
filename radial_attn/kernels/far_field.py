"""The far field for the portable kernel: a second pass, which adds the pools to a finished softmax."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.launch import Pools, tile_width
from radial_attn.kernels.portable_tiles import Plane, can_use_tma, load_tile, source, store_tile, warps_for
from radial_attn.kernels.rows import LN_2, LOG2_E

_POOLS = 64  # in a tile


@triton.jit(do_not_specialize=["heads", "group", "tokens", "q_block"])
def _extend(
    q_source: "Any",
    k_source: "Any",
    v_source: "Any",
    out_source: "Any",
    log_counts: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    tokens: tl.tensor,
    q_block: tl.tensor,
    pools: tl.tensor,
    QUERIES: tl.constexpr,
    POOLS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, QUERIES)
    plane, at = tl.program_id(0) // tiles, tl.program_id(0) % tiles * QUERIES
    batch, head = plane // heads, plane % heads
    query = at + tl.arange(0, QUERIES)
    lse += plane.to(tl.int64) * tokens + query
    log_counts += (plane.to(tl.int64) * tl.cdiv(tokens, q_block) + at // q_block) * pools + tl.arange(0, POOLS)
    k, v = Plane(k_source, batch, head // group), Plane(v_source, batch, head // group)

    # The kept blocks enter the online softmax as one key, whose score is their log-sum-exp and whose value is `out`.
    acc = load_tile(Plane(out_source, batch, head), at, tokens, QUERIES, DIM, PADDED_DIM, False).to(tl.float32)
    top = tl.load(lse, mask=query < tokens, other=0.0) * LOG2_E
    total = tl.where(top == float("-inf"), 0.0, 1.0)
    top = tl.maximum(top, -1e38)

    q = load_tile(Plane(q_source, batch, head), at, tokens, QUERIES, DIM, PADDED_DIM, TMA)
    factor = tl.full([], scale, tl.float32) * LOG2_E
    for tile in range(pools // POOLS):
        first = tl.cast(tile, tl.int32) * POOLS
        products = tl.dot(q, load_tile(k, first, None, POOLS, DIM, PADDED_DIM, TMA).T)
        scores = products * factor + tl.load(log_counts + first)[None, :]
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        values = load_tile(v, first, None, POOLS, DIM, PADDED_DIM, TMA)
        acc = tl.dot(weights.to(values.dtype), values, acc * fade[:, None])
        total, top = total * fade + tl.sum(weights, 1), new_top

    empty = total == 0
    total = tl.where(empty, 1.0, total)
    tl.store(lse, tl.where(empty, float("-inf"), (top + tl.log2(total)) * LN_2), mask=query < tokens)
    store_tile(out, acc * (1.0 / total)[:, None], batch, head, query, tokens, heads, DIM)


def extend(q: Tensor, pools: Pools, out: Tensor, lse: Tensor, scale: float, arch: int) -> None:
    k, v, log_counts, q_block = pools
    batch, tokens, heads, dim = q.shape
    height, padded, use_tma = math.gcd(q_block, 128), tile_width(dim), can_use_tma(arch, q, k, v)
    _extend[(batch * heads * triton.cdiv(tokens, height),)](
        source(q, height, padded, use_tma),
        source(k, _POOLS, padded, use_tma),
        source(v, _POOLS, padded, use_tma),
        source(out, height, padded, use_tma=False),
        log_counts,
        out,
        lse,
        scale,
        heads,
        heads // k.shape[2],
        tokens,
        q_block,
        k.shape[1],
        QUERIES=height,
        POOLS=_POOLS,
        DIM=dim,
        PADDED_DIM=padded,
        TMA=use_tma,
        enable_fp_fusion=True,
        num_warps=warps_for(arch, height),
        num_stages=2,
    )

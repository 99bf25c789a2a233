"""The far field's three passes in plain Triton: each key's pool, each pool's means, and the rest of the softmax."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.launch import tile_width
from radial_attn.kernels.portable_tiles import Plane, can_use_tma, load_tile, source, store_tile, warps_for
from radial_attn.kernels.rows import LN_2, LOG2_E

_POOLS = 64  # in a tile; the number of pools is a multiple of it
_KEYS = 128
_MEMBERS = 32


@triton.jit(do_not_specialize=["heads", "tokens"])
def _nearest(
    k_source: "Any",
    seed_source: "Any",
    half_norms: tl.tensor,
    pool_of: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    pools: tl.tensor,
    KEYS: tl.constexpr,
    POOLS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, KEYS)
    plane, at = tl.program_id(0) // tiles, tl.program_id(0) % tiles * KEYS
    batch, head = plane // heads, plane % heads
    keys = load_tile(Plane(k_source, batch, head), at, tokens, KEYS, DIM, PADDED_DIM, TMA)
    half_norms += plane.to(tl.int64) * pools + tl.arange(0, POOLS)

    best, best_pool = tl.full([KEYS], float("-inf"), tl.float32), tl.zeros([KEYS], tl.int32)
    for tile in range(pools // POOLS):
        first = tl.cast(tile, tl.int32) * POOLS
        seeds = load_tile(Plane(seed_source, batch, head), first, None, POOLS, DIM, PADDED_DIM, TMA)
        scores = tl.dot(keys, seeds.T) - tl.load(half_norms + first)[None, :]
        scores = tl.where(scores > float("-inf"), scores, float("-inf"))  # padding may hold NaN, which has no argmax
        nearness, pool = tl.max(scores, 1, return_indices=True)
        best_pool = tl.where(nearness > best, first + pool, best_pool)
        best = tl.maximum(best, nearness)
    token = at + tl.arange(0, KEYS)
    tl.store(pool_of + plane.to(tl.int64) * tokens + token, best_pool, mask=token < tokens)


@triton.jit(do_not_specialize=["heads", "tokens"])
def _mean(
    x: tl.tensor,
    strides: tl.tuple,
    by_pool: tl.tensor,
    starts: tl.tensor,
    means: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    pools: tl.tensor,
    MEMBERS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    plane, pool = program // pools, program % pools
    batch, head = plane // heads, plane % heads
    start, end = tl.load(starts + program + plane), tl.load(starts + program + plane + 1)
    channel = tl.arange(0, PADDED_DIM).to(tl.int64)
    x += batch * strides[0] + head * strides[2] + channel[None, :] * strides[3]

    total = tl.zeros([MEMBERS, PADDED_DIM], tl.float32)
    for first in range(start, end, MEMBERS):
        member = first + tl.arange(0, MEMBERS)
        token = tl.load(by_pool + plane * tokens + member, mask=member < end, other=0)
        inside = (member < end)[:, None] & (channel < DIM)[None, :]
        total += tl.load(x + token[:, None] * strides[1], mask=inside, other=0).to(tl.float32)
    mean = tl.sum(total, 0) / tl.maximum(end - start, 1).to(tl.float32)
    tl.store(means + ((batch * pools + pool) * heads + head) * DIM + channel, mean, mask=channel < DIM)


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
        scores = products * factor + (tl.load(log_counts + first) * LOG2_E)[None, :]
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        values = load_tile(v, first, None, POOLS, DIM, PADDED_DIM, TMA)
        acc = tl.dot(weights.to(values.dtype), values, acc * fade[:, None])
        total, top = total * fade + tl.sum(weights, 1), new_top

    empty = total == 0
    total = tl.where(empty, 1.0, total)
    tl.store(lse, tl.where(empty, float("-inf"), (top + tl.log2(total)) * LN_2), mask=query < tokens)
    store_tile(out, acc * (1.0 / total)[:, None], batch, head, query, tokens, heads, DIM)


def nearest(k: Tensor, seeds: Tensor, half_norms: Tensor, arch: int) -> Tensor:
    batch, tokens, heads, dim = k.shape
    padded, use_tma = tile_width(dim), can_use_tma(arch, k, seeds)
    pool_of = k.new_empty((batch, heads, tokens), dtype=torch.int32)
    _nearest[(batch * heads * triton.cdiv(tokens, _KEYS),)](
        source(k, _KEYS, padded, use_tma),
        source(seeds, _POOLS, padded, use_tma),
        half_norms,
        pool_of,
        heads,
        tokens,
        seeds.shape[1],
        KEYS=_KEYS,
        POOLS=_POOLS,
        DIM=dim,
        PADDED_DIM=padded,
        TMA=use_tma,
        num_warps=warps_for(arch, _KEYS),
        num_stages=2,
    )
    return pool_of


def means(tensors: tuple[Tensor, ...], pool_of: Tensor, sizes: Tensor) -> list[Tensor]:
    """Each pool's members are summed in their order, with no atomics, so the result repeats bit for bit."""
    batch, tokens, heads, dim = tensors[0].shape
    pools = sizes.shape[-1]
    by_pool = pool_of.argsort(dim=-1, stable=True).contiguous()
    starts = torch.nn.functional.pad(sizes.cumsum(-1, dtype=torch.int32), (1, 0)).contiguous()
    results = [x.new_empty((batch, pools, heads, dim)) for x in tensors]
    for x, result in zip(tensors, results, strict=True):
        _mean[(batch * heads * pools,)](
            x, x.stride(), by_pool, starts, result, heads, tokens, pools, _MEMBERS, dim, tile_width(dim)
        )
    return results


def extend(
    q: Tensor, k: Tensor, v: Tensor, log_counts: Tensor, out: Tensor, lse: Tensor, q_block: int, scale: float, arch: int
) -> None:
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

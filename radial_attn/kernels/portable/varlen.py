"""Attention over tiles that may start at any token, with a separate limit on the visible keys for each query.

It serves packed sequences, and the tiles that straddle the boundary of a causal chunk. Handling both here keeps masks
out of the other kernels' inner loops.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.launch import SIZE_ARGUMENTS, VarlenTiles, pad_head_dim
from radial_attn.kernels.common.rows import LN_2, LOG2_E, valid_keys
from radial_attn.kernels.portable.softmax_terms import terms_of
from radial_attn.kernels.portable.tiles import HeadSlice, load_tile, store_tile, strided

_NO_KEY = tl.constexpr(2**31 - 1)


@triton.jit
def _bounds(bounds: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(bounds + tile), tl.load(bounds + tile + 1)


@triton.jit
def _is_finite(tile: tl.tensor) -> tl.tensor:
    return tl.abs(tile.to(tl.float32)) < float("inf")


@triton.jit
def _store_rows(
    target: tl.tensor,
    tile: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    end: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Write the rows `token` that lie before `end`."""
    store_tile(target, tile, batch, head, tl.where(token < end, token, tokens), tokens, heads, DIM)


@triton.jit
def _row_terms(
    terms: tl.tensor, batch_head: tl.tensor, q_tokens: tl.tensor, query: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    score_terms, value_terms = terms_of(terms, batch_head, q_tokens)
    return tl.load(score_terms + query, mask=inside, other=0.0), tl.load(value_terms + query, mask=inside, other=0.0)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def varlen_kernel(
    q_source: "Any",
    k_source: "Any",
    v_source: "Any",
    out_source: "Any",
    lse: tl.tensor,
    scale: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    row_bounds: tl.tensor,
    column_bounds: tl.tensor,
    key_ends: tl.tensor,
    kv_lengths: tl.tensor,
    has_lengths: tl.tensor,
    rows: tl.tensor,
    head_rows: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    q_tokens: tl.tensor,
    kv_tokens: tl.tensor,
    SIDE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PADDED_V_DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    batch_head, row = tl.program_id(0) // rows, tl.program_id(0) % rows
    batch, head = batch_head // heads, batch_head % heads
    first, last = _bounds(indptr, head * head_rows + row)
    if first == last:
        return
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    start, end = _bounds(row_bounds, row)
    query = start + tl.arange(0, SIDE)
    key_end = tl.minimum(tl.load(key_ends + query, mask=query < end, other=0), length)
    q = load_tile(HeadSlice(q_source, batch, head), start, end, SIDE, DIM, PADDED_DIM, False)
    lse += batch_head.to(tl.int64) * q_tokens + query
    row_max = tl.load(lse, mask=query < end, other=float("-inf")) * LOG2_E
    row_sum = tl.where(row_max == float("-inf"), 0.0, 1.0)
    acc = load_tile(HeadSlice(out_source, batch, head), start, end, SIDE, V_DIM, PADDED_V_DIM, False).to(tl.float32)
    factor = tl.full([], scale, tl.float32) * LOG2_E
    first_broken = tl.full([PADDED_V_DIM], _NO_KEY, tl.int32)

    for j in range(first, last):
        at, stop = _bounds(column_bounds, tl.load(indices + j))
        stop, key = tl.minimum(stop, length), at + tl.arange(0, SIDE)
        k = load_tile(HeadSlice(k_source, batch, head // group), at, stop, SIDE, DIM, PADDED_DIM, False)
        v = load_tile(HeadSlice(v_source, batch, head // group), at, stop, SIDE, V_DIM, PADDED_V_DIM, False)
        if CAUSAL:  # 0 * NaN would leak a later chunk's NaN, so zero it here and restore it below where visible
            finite = _is_finite(v)
            first_broken = tl.minimum(first_broken, tl.min(tl.where(finite, _NO_KEY, key[:, None]), 0))
            v = tl.where(finite, v, tl.zeros_like(v))
        scores = tl.where(key[None, :] < key_end[:, None], tl.dot(q, k.T) * factor, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        reference = tl.where(new_max == float("-inf"), 0.0, new_max)
        rescale, p = tl.exp2(row_max - reference), tl.exp2(scores - reference[:, None])
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
        row_sum, row_max = row_sum * rescale + tl.sum(p, 1), new_max

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    acc = tl.where(first_broken[None, :] < key_end[:, None], float("nan"), acc * (1.0 / row_sum)[:, None])
    tl.debug_barrier()  # other threads may have yet to read the rows that are overwritten here
    tl.store(lse, (row_max + tl.log2(row_sum)) * LN_2, mask=query < end)
    _store_rows(out_source[0], acc, batch, head, query, end, q_tokens, heads, V_DIM)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def varlen_dq_kernel(
    q_source: "Any",
    k_source: "Any",
    v_source: "Any",
    grad_source: "Any",
    q_grad: tl.tensor,
    terms: tl.tensor,
    scale: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    row_bounds: tl.tensor,
    column_bounds: tl.tensor,
    key_ends: tl.tensor,
    kv_lengths: tl.tensor,
    has_lengths: tl.tensor,
    rows: tl.tensor,
    head_rows: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    q_tokens: tl.tensor,
    kv_tokens: tl.tensor,
    SIDE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PADDED_V_DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    batch_head, row = tl.program_id(0) // rows, tl.program_id(0) % rows
    batch, head = batch_head // heads, batch_head % heads
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    start, end = _bounds(row_bounds, row)
    query = start + tl.arange(0, SIDE)
    key_end = tl.minimum(tl.load(key_ends + query, mask=query < end, other=0), length)
    q = load_tile(HeadSlice(q_source, batch, head), start, end, SIDE, DIM, PADDED_DIM, False)
    grad = load_tile(HeadSlice(grad_source, batch, head), start, end, SIDE, V_DIM, PADDED_V_DIM, False)
    score_term, value_term = _row_terms(terms, batch_head, q_tokens, query, query < end)

    acc = tl.zeros([SIDE, PADDED_DIM], tl.float32)
    first, last = _bounds(indptr, head * head_rows + row)
    for j in range(first, last):
        at, stop = _bounds(column_bounds, tl.load(indices + j))
        stop, key = tl.minimum(stop, length), at + tl.arange(0, SIDE)
        k = load_tile(HeadSlice(k_source, batch, head // group), at, stop, SIDE, DIM, PADDED_DIM, False)
        v = load_tile(HeadSlice(v_source, batch, head // group), at, stop, SIDE, V_DIM, PADDED_V_DIM, False)
        if CAUSAL:  # hide non-finite keys; a query that really sees one gets NaN through its softmax terms
            k = tl.where(_is_finite(k), k, tl.zeros_like(k))
        p = tl.exp2((tl.dot(q, k.T) + score_term[:, None]) * (scale * LOG2_E))
        ds = tl.where(key[None, :] < key_end[:, None], p * (tl.dot(grad, v.T) + value_term[:, None]), 0.0)
        acc = tl.dot(ds.to(k.dtype), k, acc)
    _store_rows(q_grad, acc * scale, batch, head, query, end, q_tokens, heads, DIM)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def varlen_dkv_kernel(
    q_source: "Any",
    k_source: "Any",
    v_source: "Any",
    grad_source: "Any",
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    terms: tl.tensor,
    scale: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    row_bounds: tl.tensor,
    column_bounds: tl.tensor,
    key_ends: tl.tensor,
    kv_lengths: tl.tensor,
    has_lengths: tl.tensor,
    rows: tl.tensor,
    head_rows: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    q_tokens: tl.tensor,
    kv_tokens: tl.tensor,
    SIDE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PADDED_V_DIM: tl.constexpr,
) -> None:
    """Takes the tiles by rows of keys, and works on transposed scores."""
    kv_heads, kv_batch_head, row = heads // group, tl.program_id(0) // rows, tl.program_id(0) % rows
    batch, kv_head = kv_batch_head // kv_heads, kv_batch_head % kv_heads
    start, end = _bounds(row_bounds, row)
    key, stop = start + tl.arange(0, SIDE), tl.minimum(end, valid_keys(kv_lengths, has_lengths, batch, kv_tokens))
    k = load_tile(HeadSlice(k_source, batch, kv_head), start, stop, SIDE, DIM, PADDED_DIM, False)
    v = load_tile(HeadSlice(v_source, batch, kv_head), start, stop, SIDE, V_DIM, PADDED_V_DIM, False)

    k_acc, v_acc = tl.zeros([SIDE, PADDED_DIM], tl.float32), tl.zeros([SIDE, PADDED_V_DIM], tl.float32)
    for member in range(group):
        head = kv_head * group + member
        first, last = _bounds(indptr, head * head_rows + row)
        for j in range(first, last):
            at, q_end = _bounds(column_bounds, tl.load(indices + j))
            query = at + tl.arange(0, SIDE)
            q = load_tile(HeadSlice(q_source, batch, head), at, q_end, SIDE, DIM, PADDED_DIM, False)
            grad = load_tile(HeadSlice(grad_source, batch, head), at, q_end, SIDE, V_DIM, PADDED_V_DIM, False)
            score_term, value_term = _row_terms(terms, batch * heads + head, q_tokens, query, query < q_end)
            seen = key[:, None] < tl.load(key_ends + query, mask=query < q_end, other=0)[None, :]
            p = tl.where(seen, tl.exp2((tl.dot(k, q.T) + score_term[None, :]) * (scale * LOG2_E)), 0.0)
            ds = tl.where(seen, p * (tl.dot(v, grad.T) + value_term[None, :]), 0.0)
            v_acc = tl.dot(p.to(q.dtype), grad, v_acc)
            k_acc = tl.dot(ds.to(q.dtype), q, k_acc)

    valid = key[:, None] < stop  # garbage in padded keys affects only their own rows, which are zeroed
    _store_rows(k_grad, tl.where(valid, k_acc * scale, 0.0), batch, kv_head, key, end, kv_tokens, kv_heads, DIM)
    _store_rows(v_grad, tl.where(valid, v_acc, 0.0), batch, kv_head, key, end, kv_tokens, kv_heads, V_DIM)


def extend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiles: VarlenTiles,
    kv_lengths: Tensor | None,
    scale: float,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Add the tiles to a contiguous output and log-sum-exp over other keys, in place."""
    varlen_kernel[(len(q) * q.shape[2] * tiles.rows,)](
        *map(strided, (q, k, v, out)),
        lse,
        scale,
        **tiles.arguments(q, k, kv_lengths),
        **_options(tiles, q, v),
        CAUSAL=tiles.is_causal,
    )


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out_grad: Tensor,
    terms: Tensor,
    by_query: VarlenTiles,
    by_key: VarlenTiles,
    kv_lengths: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """These tiles' share of the gradients."""
    sources, options = [strided(t) for t in (q, k, v, out_grad)], _options(by_query, q, v)
    q_grad, k_grad, v_grad = (t.new_empty(t.shape) for t in (q, k, v))
    varlen_dq_kernel[(len(q) * q.shape[2] * by_query.rows,)](
        *sources, q_grad, terms, scale, **by_query.arguments(q, k, kv_lengths), **options, CAUSAL=by_query.is_causal
    )
    varlen_dkv_kernel[(len(k) * k.shape[2] * by_key.rows,)](
        *sources, k_grad, v_grad, terms, scale, **by_key.arguments(q, k, kv_lengths), **options
    )
    return q_grad, k_grad, v_grad


def _options(tiles: VarlenTiles, q: Tensor, v: Tensor) -> dict[str, int]:
    sizes = {"DIM": q.shape[3], "V_DIM": v.shape[3]}
    padded = {f"PADDED_{name}": pad_head_dim(size) for name, size in sizes.items()}
    return {**sizes, **padded, "SIDE": tiles.side, "num_warps": 8, "num_stages": 2, "enable_fp_fusion": True}

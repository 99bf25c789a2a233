"""The backward pass in plain Triton.

One kernel walks the layout's rows for dQ, and another walks its columns for dK and dV. Both recompute the
attention weights. In return, no two programs write to the same address, so the gradients are deterministic.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.launch import SIZE_ARGUMENTS, Tiles, pad_head_dim
from radial_attn.kernels.common.rows import LOG2_E, read_row, valid_keys
from radial_attn.kernels.portable.softmax_terms import terms_of
from radial_attn.kernels.portable.tiles import HeadSlice, can_use_tma, load_tile, source, store_tile


@triton.jit
def _p_and_ds(
    qk: tl.tensor, dp: tl.tensor, score_term: tl.tensor, value_term: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The weights, and the gradient of the scores."""
    p = tl.exp2((qk + score_term) * (scale * LOG2_E))
    return p, p * (dp + value_term)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def dq_kernel(
    q_source: "Any",
    k_source: "Any",
    v_source: "Any",
    grad_source: "Any",
    q_grad: tl.tensor,
    terms: tl.tensor,
    scale: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    order: tl.tensor,
    kv_lengths: tl.tensor,
    has_lengths: tl.tensor,
    rows: tl.tensor,
    head_rows: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    q_tokens: tl.tensor,
    kv_tokens: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    batch_head = tl.program_id(0) // rows
    batch, head = batch_head // heads, batch_head % heads
    q_tile = tl.load(order + head * head_rows + tl.program_id(0) % rows)
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    row = read_row(indptr, indices, head * head_rows + q_tile, length, KEYS)
    query = q_tile * QUERIES + tl.arange(0, QUERIES)
    q = load_tile(HeadSlice(q_source, batch, head), q_tile * QUERIES, q_tokens, QUERIES, DIM, PADDED_DIM, TMA)
    grad = load_tile(HeadSlice(grad_source, batch, head), q_tile * QUERIES, q_tokens, QUERIES, DIM, PADDED_DIM, TMA)
    score_terms, value_terms = terms_of(terms, batch_head, q_tokens)
    score_term, value_term = tl.load(score_terms + query)[:, None], tl.load(value_terms + query)[:, None]

    acc = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
    for j in range(row.count + 1):  # the last is the edge
        at = tl.where(j < row.count, tl.load(row.inner + j, mask=j < row.count, other=0) * KEYS, row.edge_at)
        k = load_tile(HeadSlice(k_source, batch, head // group), at, length, KEYS, DIM, PADDED_DIM, TMA)
        v = load_tile(HeadSlice(v_source, batch, head // group), at, length, KEYS, DIM, PADDED_DIM, TMA)
        _, ds = _p_and_ds(tl.dot(q, k.T), tl.dot(grad, v.T), score_term, value_term, scale)
        own = tl.arange(0, KEYS)[None, :] >= tl.where(j < row.count, 0, row.edge_skip)
        acc = tl.dot(tl.where(own, ds, 0.0).to(k.dtype), k, acc)
    store_tile(q_grad, acc * scale, batch, head, query, q_tokens, heads, DIM)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def dkv_kernel(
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
    order: tl.tensor,
    kv_lengths: tl.tensor,
    has_lengths: tl.tensor,
    rows: tl.tensor,
    head_rows: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    q_tokens: tl.tensor,
    kv_tokens: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Takes the transposed layout, and works on transposed scores: each row is a key."""
    kv_heads, kv_batch_head = heads // group, tl.program_id(0) // rows
    batch, kv_head = kv_batch_head // kv_heads, kv_batch_head % kv_heads
    k_tile = tl.load(order + kv_head * group * head_rows + tl.program_id(0) % rows)
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    k = load_tile(HeadSlice(k_source, batch, kv_head), k_tile * KEYS, length, KEYS, DIM, PADDED_DIM, TMA)
    v = load_tile(HeadSlice(v_source, batch, kv_head), k_tile * KEYS, length, KEYS, DIM, PADDED_DIM, TMA)

    k_acc, v_acc = tl.zeros([KEYS, PADDED_DIM], tl.float32), tl.zeros([KEYS, PADDED_DIM], tl.float32)
    for member in range(group):
        head = kv_head * group + member
        score_terms, value_terms = terms_of(terms, batch * heads + head, q_tokens)
        entry = indptr + head * head_rows + k_tile
        for j in range(tl.load(entry), tl.load(entry + 1)):
            at = tl.load(indices + j) * QUERIES
            q = load_tile(HeadSlice(q_source, batch, head), at, q_tokens, QUERIES, DIM, PADDED_DIM, TMA)
            grad = load_tile(HeadSlice(grad_source, batch, head), at, q_tokens, QUERIES, DIM, PADDED_DIM, TMA)
            query = at + tl.arange(0, QUERIES)
            score_term, value_term = tl.load(score_terms + query)[None, :], tl.load(value_terms + query)[None, :]
            p, ds = _p_and_ds(tl.dot(k, q.T), tl.dot(v, grad.T), score_term, value_term, scale)
            v_acc = tl.dot(p.to(q.dtype), grad, v_acc)
            k_acc = tl.dot(ds.to(q.dtype), q, k_acc)

    key = k_tile * KEYS + tl.arange(0, KEYS)
    valid = key[:, None] < length  # garbage in padded keys affects only their own rows, which are zeroed
    store_tile(k_grad, tl.where(valid, k_acc * scale, 0.0), batch, kv_head, key, kv_tokens, kv_heads, DIM)
    store_tile(v_grad, tl.where(valid, v_acc, 0.0), batch, kv_head, key, kv_tokens, kv_heads, DIM)


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out_grad: Tensor,
    terms: Tensor,
    by_query: Tiles,
    by_key: Tiles,
    kv_lengths: Tensor | None,
    scale: float,
    arch: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """`by_key` is the transpose of `by_query`, with tiles of the same size."""
    batch, _, heads, dim = q.shape
    queries, keys, padded_dim = by_query.height, by_query.width, pad_head_dim(dim)
    use_tma = can_use_tma(arch, q, k, v, out_grad)
    inputs = (q, queries), (k, keys), (v, keys), (out_grad, queries)
    sources = [source(tensor, tokens, padded_dim, use_tma) for tensor, tokens in inputs]
    constants = {"QUERIES": queries, "KEYS": keys, "DIM": dim, "PADDED_DIM": padded_dim, "TMA": use_tma}
    options = {**constants, "num_warps": 4, "num_stages": 2, "enable_fp_fusion": True}
    q_grad, k_grad, v_grad = (t.new_empty(t.shape) for t in (q, k, v))
    dq_kernel[(batch * heads * by_query.rows,)](
        *sources, q_grad, terms, scale, **by_query.arguments(q, k, kv_lengths), **options
    )
    dkv_kernel[(batch * k.shape[2] * by_key.rows,)](
        *sources, k_grad, v_grad, terms, scale, **by_key.arguments(q, k, kv_lengths), **options
    )
    return q_grad, k_grad, v_grad

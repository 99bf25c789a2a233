"""For a few queries, the log-sum-exp of their scores within each block of keys, in plain Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.launch import pad_head_dim
from radial_attn.kernels.common.rows import LN_2, LOG2_E
from radial_attn.kernels.portable.tiles import HeadSlice, can_use_tma, load_tile, source

_QUERIES = 64


@triton.jit(do_not_specialize=["heads", "group", "queries", "tokens"])
def _block_scores(
    q_source: "Any",
    k_source: "Any",
    lengths: tl.tensor,
    scores: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    tokens: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    columns = tl.cdiv(tokens, KEYS)
    batch_head, at = tl.program_id(0) // columns, tl.program_id(0) % columns * KEYS
    batch, head = batch_head // heads, batch_head % heads
    keys = load_tile(HeadSlice(k_source, batch, head // group), at, tokens, KEYS, DIM, PADDED_DIM, TMA)
    valid = at + tl.arange(0, KEYS) < tl.load(lengths + batch)
    factor = tl.full([], scale, tl.float32) * LOG2_E
    scores += tl.program_id(0).to(tl.int64) * queries

    for tile in range(tl.cdiv(queries, QUERIES)):
        first = tl.cast(tile, tl.int32) * QUERIES
        q = load_tile(HeadSlice(q_source, batch, head), first, queries, QUERIES, DIM, PADDED_DIM, TMA)
        each = tl.where(valid[None, :], tl.dot(q, keys.T) * factor, float("-inf"))
        row_max = tl.maximum(tl.max(each, 1), -1e38)
        query = first + tl.arange(0, QUERIES)
        tl.store(
            scores + query,
            (row_max + tl.log2(tl.sum(tl.exp2(each - row_max[:, None]), 1))) * LN_2,
            mask=query < queries,
        )


def block_scores(q: Tensor, k: Tensor, lengths: Tensor, block: int, scale: float, arch: int) -> Tensor:
    """`[batch, heads, key blocks, queries]`. `block` is 64 or 128."""
    batch, queries, heads, dim = q.shape
    columns, padded, use_tma = triton.cdiv(k.shape[1], block), pad_head_dim(dim), can_use_tma(arch, q, k)
    scores = q.new_empty((batch, heads, columns, queries), dtype=torch.float32)
    _block_scores[(batch * heads * columns,)](
        source(q, _QUERIES, padded, use_tma),
        source(k, block, padded, use_tma),
        lengths,
        scores,
        scale,
        heads,
        heads // k.shape[2],
        queries,
        k.shape[1],
        QUERIES=_QUERIES,
        KEYS=block,
        DIM=dim,
        PADDED_DIM=padded,
        TMA=use_tma,
        num_stages=2,
        enable_fp_fusion=True,
    )
    return scores

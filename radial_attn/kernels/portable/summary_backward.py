"""The summaries' part of the backward pass, for one batch item. It follows the kernels of the kept blocks.

Every query sees every summary, through a log-weight that is `-inf` in a kept block. Three kernels give the gradients of
the queries, of the summaries, and of the slope. The last two sum over all queries in a few *pieces*, one to a program,
which are then added in a fixed order, so the gradients are deterministic.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.launch import Slope, Summaries, pad_head_dim
from radial_attn.kernels.common.rows import LOG2_E
from radial_attn.kernels.portable.softmax_terms import terms_of
from radial_attn.kernels.portable.tiles import HeadSlice, can_use_tma, load_tile, source

_TILE = tl.constexpr(64)  # queries, or summaries
_SUMMARY_PIECES, _SLOPE_PIECES = 8, 64  # the most for each head
_SIZES = ["heads", "tokens", "q_block"]


@triton.jit
def _load(
    x: "Any",
    head: tl.tensor,
    at: tl.tensor,
    tokens: "tl.tensor | None",
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    return load_tile(HeadSlice(x, head * 0, head), at, tokens, _TILE, DIM, PADDED_DIM, TMA)


@triton.jit
def _slope_of(slope: tl.tuple, head: tl.tensor, PADDED_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    channel = tl.arange(0, PADDED_DIM)
    matrix = tl.load(slope[0] + (head * PADDED_DIM + channel[:, None]) * PADDED_DIM + channel[None, :])
    return matrix, tl.load(slope[1] + head * PADDED_DIM + channel), tl.load(slope[2] + head)


@triton.jit
def _along_slope(
    q: tl.tensor, grad: tl.tensor, matrix: tl.tensor, offset: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The `x` of `Slope`, the factor `1 / sqrt(1 + |x|^2)`, and the dot product of `grad` with both."""
    moved = tl.dot(q, matrix) - offset[None, :]
    shrink = tl.rsqrt(tl.sum(moved * moved, 1) + 1.0)
    return moved, shrink, tl.sum(moved * grad.to(tl.float32), 1) * shrink


@triton.jit
def _add_to_queries(
    q_grad: tl.tensor,
    tile: tl.tensor,
    head: tl.tensor,
    at: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    query, channel = tl.arange(0, _TILE)[:, None], tl.arange(0, tile.shape[1])[None, :]
    q_grad += (at.to(tl.int64) * heads + head) * DIM + (query * heads * DIM + channel)
    inside = (at + query < tokens) & (channel < DIM)
    tl.store(q_grad, tl.load(q_grad, mask=inside, other=0.0) + tile, mask=inside)


@triton.jit(do_not_specialize=_SIZES)
def _queries(
    q_source: "Any",
    grad_source: "Any",
    k_source: "Any",
    v_source: "Any",
    log_weights: tl.tensor,
    terms: tl.tensor,
    own_terms: tl.tensor,
    slope: tl.tuple,
    q_grad: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    q_block: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Add to Q's gradient. Write `own_terms`: the summaries' total weight, and the value term with the slope in it."""
    head, at = tl.program_id(1), tl.program_id(0) * _TILE
    query = at + tl.arange(0, _TILE)
    q = _load(q_source, head, at, tokens, DIM, PADDED_DIM, TMA)
    grad = _load(grad_source, head, at, tokens, DIM, PADDED_DIM, TMA)
    matrix, offset, size = _slope_of(slope, head, PADDED_DIM)
    _, _, along = _along_slope(q, grad, matrix, offset)
    score_terms, value_terms = terms_of(terms, head, tokens)
    factor = tl.full([], scale, tl.float32) * LOG2_E
    score_term, value_term = tl.load(score_terms + query) * factor, tl.load(value_terms + query) + along * size
    log_weights += (head.to(tl.int64) * tl.cdiv(tokens, q_block) + at // q_block) * count + tl.arange(0, _TILE)

    acc, weight = tl.zeros([_TILE, PADDED_DIM], tl.float32), tl.zeros([_TILE], tl.float32)
    for tile in range(count // _TILE):
        first = tl.cast(tile, tl.int32) * _TILE
        k = _load(k_source, head, first, None, DIM, PADDED_DIM, TMA)
        v = _load(v_source, head, first, None, DIM, PADDED_DIM, TMA)
        p = tl.exp2(tl.dot(q, k.T) * factor + score_term[:, None] + tl.load(log_weights + first)[None, :])
        acc = tl.dot((p * (tl.dot(grad, v.T) + value_term[:, None])).to(k.dtype), k, acc)
        weight += tl.sum(p, 1)
    weights, own_value_terms = terms_of(own_terms, head, tokens)
    tl.store(weights + query, weight)
    tl.store(own_value_terms + query, value_term)
    _add_to_queries(q_grad, acc * scale, head, at, heads, tokens, DIM)


@triton.jit(do_not_specialize=_SIZES)
def _summaries(
    q_source: "Any",
    grad_source: "Any",
    k_source: "Any",
    v_source: "Any",
    log_weights: tl.tensor,
    terms: tl.tensor,
    own_terms: tl.tensor,
    k_sums: tl.tensor,
    v_sums: tl.tensor,
    log_weight_sums: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    q_block: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """One piece of the gradients of a tile of summaries. It works on transposed scores: each row is a summary."""
    first, head, piece = tl.program_id(0) * _TILE, tl.program_id(1), tl.program_id(2)
    summary, factor = first + tl.arange(0, _TILE), tl.full([], scale, tl.float32) * LOG2_E
    k = _load(k_source, head, first, None, DIM, PADDED_DIM, TMA)
    v = _load(v_source, head, first, None, DIM, PADDED_DIM, TMA)
    score_terms, _ = terms_of(terms, head, tokens)
    _, value_terms = terms_of(own_terms, head, tokens)
    log_weights += head.to(tl.int64) * tl.cdiv(tokens, q_block) * count

    k_acc, v_acc = tl.zeros([_TILE, PADDED_DIM], tl.float32), tl.zeros([_TILE, PADDED_DIM], tl.float32)
    log_weight_acc = tl.zeros([_TILE], tl.float32)
    for tile in range(piece, tl.cdiv(tokens, _TILE), tl.num_programs(2)):
        at = tl.cast(tile, tl.int32) * _TILE
        query = at + tl.arange(0, _TILE)
        q = _load(q_source, head, at, tokens, DIM, PADDED_DIM, TMA)
        grad = _load(grad_source, head, at, tokens, DIM, PADDED_DIM, TMA)
        log_weight = tl.load(log_weights + (at // q_block).to(tl.int64) * count + summary)
        p = tl.exp2((tl.dot(k, q.T) + tl.load(score_terms + query)[None, :]) * factor + log_weight[:, None])
        ds = p * (tl.dot(v, grad.T) + tl.load(value_terms + query)[None, :])
        v_acc = tl.dot(p.to(q.dtype), grad, v_acc)
        k_acc = tl.dot(ds.to(q.dtype), q, k_acc)
        log_weight_acc += tl.sum(ds, 1)

    row = (piece * heads + head).to(tl.int64) * count + summary
    within = row[:, None] * PADDED_DIM + tl.arange(0, PADDED_DIM)[None, :]
    tl.store(k_sums + within, k_acc * scale)
    tl.store(v_sums + within, v_acc)
    tl.store(log_weight_sums + row, log_weight_acc)


@triton.jit(do_not_specialize=["heads", "tokens"])
def _slope(
    q_source: "Any",
    grad_source: "Any",
    own_terms: tl.tensor,
    slope: tl.tuple,
    q_grad: tl.tensor,
    sums: tl.tuple,
    heads: tl.tensor,
    tokens: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """One piece of the slope's gradients. It also adds the slope's part to Q's gradient."""
    head, piece, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED_DIM)
    matrix, offset, size = _slope_of(slope, head, PADDED_DIM)
    weights, _ = terms_of(own_terms, head, tokens)
    matrix_acc = tl.zeros([PADDED_DIM, PADDED_DIM], tl.float32)
    offset_acc, size_acc = tl.zeros([PADDED_DIM], tl.float32), tl.zeros([_TILE], tl.float32)
    for tile in range(piece, tl.cdiv(tokens, _TILE), tl.num_programs(1)):
        at = tl.cast(tile, tl.int32) * _TILE
        q = _load(q_source, head, at, tokens, DIM, PADDED_DIM, TMA)
        grad = _load(grad_source, head, at, tokens, DIM, PADDED_DIM, TMA)
        weight = tl.load(weights + at + tl.arange(0, _TILE))
        moved, shrink, along = _along_slope(q, grad, matrix, offset)
        moved_grad = (grad.to(tl.float32) - moved * (along * shrink)[:, None]) * (weight * shrink * size)[:, None]
        moved_grad = moved_grad.to(q.dtype)
        _add_to_queries(q_grad, tl.dot(moved_grad, matrix.T), head, at, heads, tokens, DIM)
        matrix_acc = tl.dot(q.T, moved_grad, matrix_acc)
        offset_acc -= tl.sum(moved_grad.to(tl.float32), 0)  # as rounded, so that the mean query cancels in the two
        size_acc += weight * along

    entry = (piece * heads + head).to(tl.int64)
    tl.store(sums[0] + (entry * PADDED_DIM + channel[:, None]) * PADDED_DIM + channel[None, :], matrix_acc)
    tl.store(sums[1] + entry * PADDED_DIM + channel, offset_acc)
    tl.store(sums[2] + entry, tl.sum(size_acc))


def gradients(
    q: Tensor, summaries: Summaries, out_grad: Tensor, terms: Tensor, q_grad: Tensor, scale: float, arch: int
) -> tuple[Tensor, Tensor, Tensor, Slope]:
    """Add to the contiguous `q_grad`, and return the gradients of the summaries' keys, values, log-weights and slope.

    `terms` come from `softmax_terms`, for the whole softmax. The summaries' `q_block` is a multiple of 64.
    """
    assert summaries.slope is not None
    (_, tokens, heads, dim), count, tile = q.shape, summaries.k.shape[1], _TILE.value
    padded, tiles, (matrix, offset, size) = pad_head_dim(dim), triton.cdiv(tokens, tile), summaries.slope
    padding = 0, padded - dim
    slope = F.pad(matrix, padding * 2).to(q.dtype).contiguous(), F.pad(offset, padding).contiguous(), size.clone()
    tensors = q, out_grad, summaries.k.to(q.dtype), summaries.v.to(q.dtype)
    use_tma, own_terms = can_use_tma(arch, *tensors), torch.empty_like(terms)
    sources = [source(tensor, tile, padded, use_tma) for tensor in tensors]
    inputs, sizes = (*sources, summaries.log_weights, terms, own_terms), (heads, tokens, summaries.q_block, count)
    options = {"DIM": dim, "PADDED_DIM": padded, "TMA": use_tma, "enable_fp_fusion": True}
    _queries[tiles, heads](*inputs, slope, q_grad, scale, *sizes, **options, num_warps=4, num_stages=2)

    pieces = min(tiles, _SUMMARY_PIECES)
    sums = tuple(terms.new_empty((pieces, heads, count, *shape)) for shape in ([padded], [padded], []))
    _summaries[count // tile, heads, pieces](*inputs, *sums, scale, *sizes, **options, num_warps=4, num_stages=2)
    k_grad, v_grad, log_weight_grad = (x.sum(0) for x in sums)

    pieces = min(tiles, _SLOPE_PIECES)
    sums = tuple(terms.new_empty((pieces, *x.shape)) for x in slope)
    warps = 8 if padded > 64 else 4  # as few as hold the matrix's gradient
    _slope[heads, pieces](
        *sources[:2], own_terms, slope, q_grad, sums, heads, tokens, **options, num_warps=warps, num_stages=1
    )
    matrix_grad, offset_grad, size_grad = (x.sum(0) for x in sums)
    slope_grad = Slope(matrix_grad[:, :dim, :dim], offset_grad[:, :dim], size_grad)
    return k_grad[..., :dim], v_grad[..., :dim], log_weight_grad, slope_grad

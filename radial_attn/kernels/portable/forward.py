"""Block-sparse attention in plain Triton, for sm80 and later. A program owns one tile of queries in one head."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.int8_products import tables_of
from radial_attn.kernels.common.launch import (
    SIZE_ARGUMENTS,
    Reordering,
    Tiles,
    new_lse,
    pad_head_dim,
    with_aligned_rows,
)
from radial_attn.kernels.common.quantize import quantize_queries
from radial_attn.kernels.common.quantize_values import quantize_keys_and_values
from radial_attn.kernels.common.rows import (
    LN_2,
    LOG2_E,
    Row,
    is_skipped,
    overflowed_rows,
    own_tile,
    read_row,
    thread_sums,
    valid_keys,
)
from radial_attn.kernels.configs import Build
from radial_attn.kernels.portable import int8_mainloop
from radial_attn.kernels.portable.tiles import (
    HeadSlice,
    can_use_tma,
    load_tile,
    reordered_rows,
    source,
    store_tile,
)


@triton.jit
def _edge_qk(
    q: tl.tensor,
    k: HeadSlice,
    row: Row,
    length: tl.tensor,
    first: tl.tensor,
    KEYS: tl.constexpr,
    STEP: tl.constexpr,
    DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """The products with `STEP` keys of the edge tile, from its key `first` on."""
    keys = load_tile(k, row.edge_at + first, length, STEP, DIM, q.shape[1], TMA)
    is_own = first + tl.arange(0, STEP)[None, :] >= row.edge_skip
    return tl.where(is_own, tl.dot(q, keys.T), float("-inf"))


@triton.jit
def _online_softmax(
    qk: tl.tensor, factor: tl.tensor, acc: tl.tensor, row_sum: tl.tensor, row_max: tl.tensor, FROZEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax: a tile's weights, and the running sums rescaled to the new maximum."""
    if not FROZEN:
        new_max = tl.maximum(row_max, tl.max(qk, 1) * factor)
        rescale = tl.exp2(row_max - new_max)
        acc, row_sum, row_max = acc * rescale[:, None], row_sum * rescale[:, None], new_max
    p = tl.exp2(qk * factor - row_max[:, None])
    return p, acc, row_sum + thread_sums(p), row_max


@triton.jit
def _mainloop(
    q: tl.tensor,
    factor: tl.tensor,
    k: HeadSlice,
    v: HeadSlice,
    row: Row,
    length: tl.tensor,
    KEYS: tl.constexpr,
    TURN: tl.constexpr,
    STEP: tl.constexpr,
    DIM: tl.constexpr,
    TMA: tl.constexpr,
    FROZEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One pass over the row: the weighted sum of V, the sum of the weights, and the maximum that was subtracted."""
    acc, row_sum = tl.zeros(q.shape, tl.float32), tl.zeros([q.shape[0], 4], tl.float32)
    # The last keys of the shifted window are never masked, so they give a finite maximum.
    row_max = tl.max(_edge_qk(q, k, row, length, KEYS - STEP, KEYS, STEP, DIM, TMA), 1) * factor
    row_max = tl.where(row.edge < 0, 0.0, row_max)

    # Load each column index one iteration ahead. An indirect load would take a pipeline stage from K and V.
    upcoming = 0 if TMA else tl.load(row.inner, mask=row.count > 0, other=0)
    TURNS: tl.constexpr = KEYS // TURN
    for j in range(row.count * TURNS):
        if TMA:
            column = tl.load(row.inner + j // TURNS)
        else:
            column, upcoming = upcoming, tl.load(row.inner + (j + 1) // TURNS)  # the edge's column follows the last
        for first in tl.static_range(0, TURN, STEP):
            at = column * KEYS + j % TURNS * TURN + first
            qk = tl.dot(q, load_tile(k, at, None, STEP, DIM, q.shape[1], TMA).T)
            p, acc, row_sum, row_max = _online_softmax(qk, factor, acc, row_sum, row_max, FROZEN)
            values = load_tile(v, at, None, STEP, DIM, q.shape[1], TMA)
            acc = tl.dot(p.to(values.dtype), values, acc)

    # The edge tile comes last. If it came first, it would hold shared memory throughout the main loop.
    for first in tl.range(0, KEYS, STEP, num_stages=1):
        qk = _edge_qk(q, k, row, length, first, KEYS, STEP, DIM, TMA)
        p, acc, row_sum, row_max = _online_softmax(qk, factor, acc, row_sum, row_max, FROZEN)
        values = load_tile(v, row.edge_at + first, length, STEP, DIM, q.shape[1], TMA)
        acc = tl.dot(p.to(values.dtype), values, acc)
    return acc, tl.sum(row_sum, 1), row_max


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def attention_kernel(
    q_source: "Any",
    k_source: "Any",
    v_source: "Any",
    out: tl.tensor,
    lse: tl.tensor,
    int8_tables: tl.tuple,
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
    TURN: tl.constexpr,
    STEP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
    reordering: tl.tuple = (),
) -> None:
    if len(reordering) > 0:  # noqa: SIM102 (decided at compile time)
        if is_skipped(order, tl.program_id(0)):
            return
    batch_head, batch, head, q_tile = own_tile(order, tl.program_id(0), rows, head_rows, heads, len(reordering) > 0)
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    row = read_row(indptr, indices, head * head_rows + q_tile, length, KEYS)

    if len(reordering) > 0:
        places, inside = reordered_rows(reordering, head, q_tile * QUERIES, q_tokens, QUERIES, DIM, PADDED_DIM, False)
        q = tl.load(places, mask=inside, other=0.0)
    else:
        q = load_tile(HeadSlice(q_source, batch, head), q_tile * QUERIES, q_tokens, QUERIES, DIM, PADDED_DIM, TMA)
    factor, shift = tl.full([], scale, tl.float32) * LOG2_E, 0.0
    k, v = HeadSlice(k_source, batch, head // group), HeadSlice(v_source, batch, head // group)
    if len(int8_tables) > 0:
        tables = tables_of(int8_tables, batch_head // group, tl.cdiv(kv_tokens, KEYS), PADDED_DIM)
        q, step, mean_product = quantize_queries(q, tl.arange(0, PADDED_DIM)[None, :], tables.k_mean)
        shift = mean_product * scale
        factor = factor * step + shift * 0.0  # a NaN in Q must reach the output
        acc, row_sum, row_max = int8_mainloop.mainloop(q, factor, k, v, tables, row, KEYS, TMA)
    else:
        FROZEN: tl.constexpr = out.dtype.element_ty != tl.float16  # float16 weights lack the range
        acc, row_sum, row_max = _mainloop(q, factor, k, v, row, length, KEYS, TURN, STEP, DIM, TMA, FROZEN)
        if FROZEN:  # noqa: SIM102 (decided at compile time)
            if tl.max(overflowed_rows(tl.sum(tl.abs(acc), 1), row_sum)) != 0:
                acc, row_sum, row_max = _mainloop(q, factor, k, v, row, length, KEYS, TURN, STEP, DIM, TMA, False)

    query = q_tile * QUERIES + tl.arange(0, QUERIES)
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    row_lse = tl.where(empty, float("-inf"), (row_max + tl.log2(row_sum)) * LN_2 + shift)
    tl.store(lse + batch_head.to(tl.int64) * q_tokens + query, row_lse, mask=query < q_tokens)
    if len(reordering) > 0:
        places, inside = reordered_rows(reordering, head, q_tile * QUERIES, q_tokens, QUERIES, DIM, PADDED_DIM, True)
        tl.store(places, acc * (1.0 / row_sum)[:, None], mask=inside)
    else:
        store_tile(out, acc * (1.0 / row_sum)[:, None], batch, head, query, q_tokens, heads, DIM)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiles: Tiles,
    kv_lengths: Tensor | None,
    scale: float,
    int8: bool,
    arch: int,
    build: Build,
    reordering: Reordering | None = None,
) -> tuple[Tensor, Tensor]:
    """Tiles are powers of two from 32 up to 128, and the head size is at most 128. `arch` is like 89 for sm89.

    Under a `reordering`, the log-sum-exp stays in the permuted order.
    """
    if build.gluon:
        from radial_attn.kernels.sm80 import forward

        return forward.attention(q, k, v, tiles, kv_lengths, scale, int8, build, reordering)
    batch, _, heads, dim = q.shape
    padded_dim = pad_head_dim(dim)
    q = with_aligned_rows(q) if int8 else q
    out, lse = q.new_empty(q.shape) if reordering is None else reordering.out, new_lse(q)
    keys, values, tables = quantize_keys_and_values(k, v, kv_lengths, tiles.width, padded_dim) if int8 else (k, v, ())
    use_tma = can_use_tma(arch, q, keys, values)
    step = tiles.width if int8 else min(build.keys, tiles.width)

    attention_kernel[(batch * heads * tiles.rows,)](
        source(q, tiles.height, padded_dim, use_tma),
        source(keys, step, padded_dim, use_tma),
        source(values, *((padded_dim, step) if int8 else (step, padded_dim)), use_tma),
        out,
        lse,
        tables,
        scale,
        **tiles.arguments(q, k, kv_lengths),
        QUERIES=tiles.height,
        KEYS=tiles.width,
        TURN=min(build.turn, tiles.width),
        STEP=step,
        DIM=dim,
        PADDED_DIM=padded_dim,
        TMA=use_tma,
        reordering=() if reordering is None else reordering.argument(q),
        enable_fp_fusion=True,
        num_warps=build.warps if tiles.height == 128 else 4,
        num_stages=build.stages,
    )
    return out, lse

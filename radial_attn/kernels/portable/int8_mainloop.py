"""The portable forward kernel's pass over a row of keys, with both products in 8 bits."""

import triton
import triton.language as tl

from radial_attn.kernels.common.int8_products import (
    BIAS,
    Tables,
    offset_place,
    restore_values,
    round_weights,
    steps_of,
    tile_weights,
)
from radial_attn.kernels.common.rows import Row
from radial_attn.kernels.portable.tiles import HeadSlice, load_tile


@triton.jit
def _add_tile(
    state: tl.tuple,
    queries: tl.tuple,
    k: HeadSlice,
    v: HeadSlice,
    tables: Tables,
    column: tl.tensor,
    skip: "tl.tensor | None",
    KEYS: tl.constexpr,
    TMA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax. The first `skip` keys are masked."""
    acc, row_sum, row_max = state
    q, q_factor = queries
    DIM: tl.constexpr = q.shape[1]
    k_step, v_step = steps_of(tables, column)
    column = tl.maximum(column, 0)
    qk = tl.dot(q, load_tile(k, column * KEYS, None, KEYS, DIM, DIM, TMA).T)
    if skip is not None:
        qk = tl.where(tl.arange(0, KEYS)[None, :] >= skip, qk.to(tl.float32), float("-inf"))
    p, level = tile_weights(qk, q_factor * k_step)
    new_max = tl.maximum(row_max, level)
    rescale, weight = tl.exp2(row_max - new_max), tl.exp2(level - new_max)
    offsets = tl.load(tables.offsets + column * 2 * DIM + offset_place(tl.arange(0, DIM)))[None, :]
    biased = tl.dot(round_weights(p), load_tile(v, column * DIM, None, DIM, KEYS, KEYS, TMA).T) + offsets
    acc = acc * rescale[:, None] + (biased.to(tl.float32, bitcast=True) - BIAS) * (weight * v_step)[:, None]
    return acc, row_sum * rescale + tl.sum(p, 1) * weight, new_max


@triton.jit
def mainloop(
    q: tl.tensor,
    q_factor: tl.tensor,
    k: HeadSlice,
    v: HeadSlice,
    tables: Tables,
    row: Row,
    KEYS: tl.constexpr,
    TMA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weighted sum of V, the sum of the weights, and the maximum that was subtracted."""
    state = tl.zeros(q.shape, tl.float32), tl.zeros([q.shape[0]], tl.float32), tl.full([q.shape[0]], -1e38, tl.float32)
    for j in range(row.count):
        state = _add_tile(state, (q, q_factor), k, v, tables, tl.load(row.inner + j), None, KEYS, TMA)
    acc, row_sum, row_max = _add_tile(state, (q, q_factor), k, v, tables, row.edge, row.edge_skip, KEYS, TMA)
    return restore_values(acc, row_sum[:, None], tl.arange(0, q.shape[1])[None, :], tables), row_sum, row_max

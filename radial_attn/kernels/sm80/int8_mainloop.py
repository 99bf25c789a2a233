"""One pass over a row of keys, with both products in 8 bits (see `common/int8_products.py`).

A warp has 16 queries, and an iteration takes a whole tile of keys. V is copied during the score product, and the next K
during the other.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from radial_attn.kernels.common.gluon import Shared, async_load, per_row, sync_threads
from radial_attn.kernels.common.int8_products import (
    BIAS,
    BIAS_BITS,
    Tables,
    restore_values,
    round_weights,
    steps_of,
    tile_weights,
)
from radial_attn.kernels.common.rows import Row, column_at, thread_sums
from radial_attn.kernels.sm80.tiles import copy_layout, new_tile, product_layout

# Each product brings `BIAS` into the sum. Taking it out once in so many tiles costs little time and little precision.
_SETTLE_EVERY = gl.constexpr(16)


class _Buffers(NamedTuple):
    k: Shared
    v: Shared
    offsets: Shared


class _Sums(NamedTuple):
    acc: gl.tensor  # the weighted sum of V, plus `BIAS * owed`
    owed: gl.tensor
    row_sum: gl.tensor  # four partial sums of each row's weights
    row_max: gl.tensor  # the base-2 score that has a weight of 1


@gluon.jit
def _swap(buffer: Shared, tiles: gl.tensor, column: gl.tensor) -> None:
    """Wait for the copy in flight, and start the next one into the buffer that every warp has just finished with."""
    async_copy.wait_group(0)
    sync_threads()
    LAYOUT: gl.constexpr = copy_layout(buffer.shape[1], 8, gl.num_warps())
    within = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, LAYOUT))[:, None] * buffer.shape[1]
    within += gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    async_load(buffer, tiles + column.to(gl.int64) * buffer.numel + within, None, ".cg")


@gluon.jit
def _fetch_keys(buffers: _Buffers, k: gl.tensor, column: gl.tensor) -> None:
    _swap(buffers.k, k, column)
    async_copy.commit_group()


@gluon.jit
def _fetch_values(buffers: _Buffers, v: gl.tensor, tables: Tables, column: gl.tensor) -> None:
    _swap(buffers.v, v, column)
    COUNT: gl.constexpr = buffers.offsets.shape[0]
    LAYOUT: gl.constexpr = gl.BlockedLayout([max(1, COUNT // (32 * gl.num_warps()))], [32], [gl.num_warps()], [0])
    async_load(buffers.offsets, tables.offsets + column * COUNT + gl.arange(0, COUNT, LAYOUT))
    async_copy.commit_group()


@gluon.jit
def _products(q: gl.tensor, k: Shared, START: gl.constexpr) -> gl.tensor:
    PRODUCT: gl.constexpr = product_layout(gl.num_warps())
    keys = k.permute((1, 0)).load(gl.DotOperandLayout(1, PRODUCT, 4))
    return mma_v2(q, keys, gl.full([q.shape[0], k.shape[0]], START, gl.int32, PRODUCT))


@gluon.jit
def _product_start(offsets: Shared, ROWS: gl.constexpr) -> gl.tensor:
    """The offsets in every row of a product. A thread loads 16 bytes at a time, and moves none of them."""
    DIM: gl.constexpr = offsets.shape[0] // 2
    start = offsets.load(gl.SliceLayout(0, gl.BlockedLayout([1, 4], [8, 4], [gl.num_warps(), 1], [1, 0])))
    start = start[None, :].broadcast_to(ROWS // 2, 2 * DIM).reshape(ROWS // 16, 8, DIM // 2, 2, 2)
    start = start.permute(0, 3, 1, 2, 4).reshape(ROWS, DIM)
    return gl.convert_layout(start, product_layout(gl.num_warps()), assert_trivial=True)


@gluon.jit
def _accumulate(
    sums: _Sums, p: gl.tensor, level: gl.tensor, v_step: gl.tensor, buffers: _Buffers, FROZEN: gl.constexpr
) -> _Sums:
    """Add a tile whose weights are `p * exp2(level)`."""
    acc, owed, row_sum, row_max = sums
    if not FROZEN:
        new_max = gl.maximum(row_max, level)
        rescale, row_max = gl.exp2(row_max - new_max), new_max
        acc, owed, row_sum = acc * rescale[:, None], owed * rescale, row_sum * per_row(rescale, row_sum)
    weight = gl.exp2(level - row_max)
    row_sum += thread_sums(p) * per_row(weight, row_sum)
    operand = gl.convert_layout(round_weights(p), gl.DotOperandLayout(0, acc.type.layout, 4), assert_trivial=True)
    start = _product_start(buffers.offsets, p.shape[0])
    biased = mma_v2(operand, buffers.v.permute((1, 0)).load(gl.DotOperandLayout(1, acc.type.layout, 4)), start)
    scale = weight * v_step
    return _Sums(acc + biased.to(gl.float32, bitcast=True) * scale[:, None], owed + scale, row_sum, row_max)


@gluon.jit
def _settle(sums: _Sums) -> _Sums:
    return _Sums(sums.acc - (sums.owed * BIAS)[:, None], gl.zeros_like(sums.owed), sums.row_sum, sums.row_max)


@gluon.jit
def mainloop(
    queries: Shared,
    q_factor: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    tables: Tables,
    row: Row,
    KEYS: gl.constexpr,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One pass over the row: the weighted sum of V, the sum of the weights, and the maximum that was subtracted."""
    DIM: gl.constexpr = queries.shape[1]
    PRODUCT: gl.constexpr = product_layout(gl.num_warps())
    q = queries.load(gl.DotOperandLayout(0, PRODUCT, 4))
    offsets = gl.allocate_shared_memory(gl.int32, [2 * DIM], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    buffers = _Buffers(new_tile(gl.int8, KEYS, DIM), new_tile(gl.int8, DIM, KEYS), offsets)

    _fetch_keys(buffers, k, gl.maximum(row.edge, 0))
    column, upcoming = column_at(row, 0), column_at(row, 1)
    k_step, v_step = steps_of(tables, row.edge)
    _fetch_values(buffers, v, tables, gl.maximum(row.edge, 0))
    next_steps = steps_of(tables, column)
    is_own = gl.arange(0, KEYS, gl.SliceLayout(0, PRODUCT))[None, :] >= row.edge_skip
    qk = gl.where(is_own, _products(q, buffers.k, 0).to(gl.float32), float("-inf"))
    p, level = tile_weights(qk, q_factor * k_step)
    _fetch_keys(buffers, k, column)
    acc = gl.full(queries.shape, 0, gl.float32, PRODUCT)
    sums = _Sums(acc, gl.zeros_like(level), gl.zeros_like(thread_sums(p)), gl.maximum(level, -1e38))
    sums = _accumulate(sums, p, level, v_step, buffers, True)

    for first in range(0, row.count, _SETTLE_EVERY):  # with a condition in one loop, every iteration would pay
        for j in range(first, gl.minimum(first + _SETTLE_EVERY, row.count)):
            _fetch_values(buffers, v, tables, column)
            k_step, v_step = next_steps  # scales are loaded one iteration ahead and columns two, to hide their latency
            next_steps, later = steps_of(tables, upcoming), column_at(row, j + 2)
            p, level = tile_weights(_products(q, buffers.k, BIAS_BITS), q_factor * k_step, True)
            _fetch_keys(buffers, k, upcoming)
            sums = _accumulate(sums, p, level, v_step, buffers, FROZEN)
            column, upcoming = upcoming, later
        sums = _settle(sums)
    async_copy.wait_group(0)  # the last iteration fetched a spare tile
    sync_threads()
    acc, _, row_sum, row_max = _settle(sums)
    row_sum = gl.convert_layout(gl.sum(row_sum, 1), row_max.type.layout)
    channel = gl.arange(0, DIM, gl.SliceLayout(0, PRODUCT))[None, :]
    return restore_values(acc, row_sum[:, None], channel, tables), row_sum, row_max

"""One pass over a row of keys, with both products in 8 bits. The next tile is copied while this one is multiplied."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from radial_attn.kernels.common.gluon import Shared, async_load, sync_threads
from radial_attn.kernels.common.int8_products import BIAS_BITS, Tables, round_weights, steps_of, tile_weights
from radial_attn.kernels.common.int8_sums import SETTLE_EVERY, Sums, add_product, add_weights, new_sums, offsets_layout, product_start, settle, totals
from radial_attn.kernels.common.rows import Row
from radial_attn.kernels.sm80.mainloop import PRODUCT, WARPS, copy_layout, swizzled

import os
QREG = gl.constexpr('QREG' in os.environ)
MODE = gl.constexpr(os.environ.get('MODE',''))
EARLY = gl.constexpr('EARLY' in os.environ)
OFF = gl.constexpr(os.environ.get("OFF", "dup"))
_LEFT, _RIGHT = (gl.constexpr(gl.DotOperandLayout(index, PRODUCT.value, 4)) for index in range(2))


class _Stream(NamedTuple):
    """One head's contiguous tiles, and two buffers for them."""

    buffers: Shared
    base: gl.tensor


@gluon.jit
def _stream(base: gl.tensor, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> _Stream:
    return _Stream(gl.allocate_shared_memory(gl.int8, [2, ROWS, COLUMNS], swizzled(COLUMNS, 8)), base)


@gluon.jit
def _copy(stream: _Stream, stage: gl.tensor, column: gl.tensor) -> None:
    ROWS: gl.constexpr = stream.buffers.shape[1]
    COLUMNS: gl.constexpr = stream.buffers.shape[2]
    LAYOUT: gl.constexpr = copy_layout(COLUMNS, 8)
    within = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None] * COLUMNS
    within += gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    async_load(stream.buffers.index(stage), stream.base + column.to(gl.int64) * (ROWS * COLUMNS) + within, None, ".cg")


@gluon.jit
def _fetch(streams: gl.tuple, stage: gl.tensor, column: gl.tensor) -> None:
    k, v, offsets, steps = streams
    _copy(k, stage, column)
    _copy(v, stage, column)
    COUNT: gl.constexpr = offsets.buffers.shape[1]
    place = gl.arange(0, COUNT, gl.BlockedLayout([max(1,COUNT // (32*WARPS))], [32], [WARPS], [0]))
    async_load(offsets.buffers.index(stage), offsets.base + column * COUNT + place)
    async_load(steps.buffers.index(stage), steps.base + column * 2 + gl.arange(0, 2, gl.BlockedLayout([1], [32], [WARPS], [0])))
    async_copy.commit_group()


@gluon.jit
def _products(q: Shared, streams: gl.tuple, stage: gl.tensor, upcoming: gl.tensor, START: gl.constexpr) -> gl.tensor:
    """Wait for this stage, start to fill the one that every warp has finished with, and multiply Q and K."""
    async_copy.wait_group(0)
    sync_threads()
    _fetch(streams, 1 - stage, upcoming)
    keys = streams[0].buffers.index(stage).permute((1, 0))
    return mma_v2(q if QREG else q.load(_LEFT), keys.load(_RIGHT), gl.full([q.shape[0], keys.shape[1]], START, gl.int32, PRODUCT))


@gluon.jit
def _accumulate(
    sums: Sums,
    p: gl.tensor,
    level: gl.tensor,
    v_step: gl.tensor,
    streams: gl.tuple,
    stage: gl.tensor,
    FROZEN: gl.constexpr,
) -> Sums:
    sums, weight = add_weights(sums, p, level, FROZEN)
    operand = gl.convert_layout(round_weights(p), _LEFT, assert_trivial=True)
    if OFF == "dup":
        offsets = streams[2].buffers.index(stage).load(gl.SliceLayout(0, offsets_layout(WARPS)))
        offsets = product_start(offsets[None, :], p.shape[0], PRODUCT)
    elif OFF == "none":
        offsets = gl.full(sums.acc.shape, BIAS_BITS, gl.int32, PRODUCT)
    else:
        offsets = streams[2].buffers.index(stage).slice(0, sums.acc.shape[1]).load(gl.SliceLayout(0, PRODUCT))[None, :].broadcast_to(sums.acc.shape)
    values = streams[1].buffers.index(stage).permute((1, 0)).load(_RIGHT)
    return add_product(sums, mma_v2(operand, values, offsets), weight * v_step)


@gluon.jit
def _column(row: Row, j: gl.tensor) -> gl.tensor:
    return gl.load(row.inner + j, mask=j < row.count, other=0).to(gl.uint32)


@gluon.jit
def mainloop(
    q: Shared,
    q_factor: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    tables: Tables,
    row: Row,
    KEYS: gl.constexpr,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One pass over the row: the weighted sum of V, the sum of the weights, and the maximum that was subtracted."""
    DIM: gl.constexpr = q.shape[1]
    if QREG:
        q = q.load(_LEFT)
    offsets = gl.allocate_shared_memory(gl.int32, [2, 2 * DIM], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    steps = gl.allocate_shared_memory(gl.float32, [2, 2], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    streams = _stream(k, KEYS, DIM), _stream(v, DIM, KEYS), _Stream(offsets, tables.offsets), _Stream(steps, tables.steps)
    _fetch(streams, 1, gl.maximum(row.edge, 0))
    column, upcoming = _column(row, 0), _column(row, 1)
    k_step, v_step = steps_of(tables, row.edge)
    is_own = gl.arange(0, KEYS, gl.SliceLayout(0, PRODUCT))[None, :] >= row.edge_skip
    qk = gl.where(is_own, _products(q, streams, 1, column, 0).to(gl.float32), float("-inf"))
    p, level = tile_weights(qk, q_factor * k_step)
    sums = _accumulate(new_sums(p, level, DIM, PRODUCT), p, level, v_step, streams, 1, True)

    for first in range(0, row.count, SETTLE_EVERY):
        for j in range(first, gl.minimum(first + SETTLE_EVERY, row.count)):
            biased = _products(q, streams, j & 1, upcoming, BIAS_BITS)
            upcoming = _column(row, j + 2)
            k_step, v_step = gl.split(steps.index(j & 1).load(gl.SliceLayout(0, gl.BlockedLayout([1, 2], [32, 1], [WARPS, 1], [1, 0]))))
            p, level = tile_weights(biased, q_factor * k_step, True)
            sums = _accumulate(sums, p, level, v_step, streams, j & 1, FROZEN)
        sums = settle(sums)
    async_copy.wait_group(0)  # the last iteration fetched a spare tile
    sync_threads()
    return totals(sums, tables)


@gluon.jit
def _one(tile, source):
    ROWS: gl.constexpr = tile.shape[0]
    COLUMNS: gl.constexpr = tile.shape[1]
    LAYOUT: gl.constexpr = copy_layout(COLUMNS, 8)
    within = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None] * COLUMNS
    within += gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    async_load(tile, source + within, None, ".cg")


@gluon.jit
def _swap_v(vt, ot, v, tables, column):
    async_copy.wait_group(0)
    sync_threads()
    _one(vt, v + column.to(gl.int64) * vt.numel)
    COUNT: gl.constexpr = ot.shape[0]
    place = gl.arange(0, COUNT, gl.BlockedLayout([max(1, COUNT // (32 * WARPS))], [32], [WARPS], [0]))
    async_load(ot, tables.offsets + column * COUNT + place)
    async_copy.commit_group()


@gluon.jit
def _swap_k(kt, k, column):
    async_copy.wait_group(0)
    sync_threads()
    _one(kt, k + column.to(gl.int64) * kt.numel)
    async_copy.commit_group()


@gluon.jit
def _pv(sums, p, level, v_step, vt, ot, FROZEN: gl.constexpr):
    sums, weight = add_weights(sums, p, level, FROZEN)
    operand = gl.convert_layout(round_weights(p), _LEFT, assert_trivial=True)
    offsets = product_start(ot.load(gl.SliceLayout(0, offsets_layout(WARPS)))[None, :], p.shape[0], PRODUCT)
    return add_product(sums, mma_v2(operand, vt.permute((1, 0)).load(_RIGHT), offsets), weight * v_step)


@gluon.jit
def single(q, q_factor, k, v, tables, row, KEYS: gl.constexpr, FROZEN: gl.constexpr):
    DIM: gl.constexpr = q.shape[1]
    q = q.load(_LEFT)
    ot = gl.allocate_shared_memory(gl.int32, [2 * DIM], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    kt = gl.allocate_shared_memory(gl.int8, [KEYS, DIM], swizzled(DIM, 8))
    vt = gl.allocate_shared_memory(gl.int8, [DIM, KEYS], swizzled(KEYS, 8))
    edge = gl.maximum(row.edge, 0)
    _swap_k(kt, k, edge)
    column, upcoming = _column(row, 0), _column(row, 1)
    k_step, v_step = steps_of(tables, row.edge)
    _swap_v(vt, ot, v, tables, edge)
    next_steps = steps_of(tables, column)
    is_own = gl.arange(0, KEYS, gl.SliceLayout(0, PRODUCT))[None, :] >= row.edge_skip
    qk = mma_v2(q, kt.permute((1, 0)).load(_RIGHT), gl.full([q.shape[0], KEYS], 0, gl.int32, PRODUCT))
    p, level = tile_weights(gl.where(is_own, qk.to(gl.float32), float("-inf")), q_factor * k_step)
    _swap_k(kt, k, column)
    sums = _pv(new_sums(p, level, DIM, PRODUCT), p, level, v_step, vt, ot, True)
    for first in range(0, row.count, SETTLE_EVERY):
        for j in range(first, gl.minimum(first + SETTLE_EVERY, row.count)):
            _swap_v(vt, ot, v, tables, column)
            k_step, v_step = next_steps
            next_steps, later = steps_of(tables, upcoming), _column(row, j + 2)
            biased = mma_v2(q, kt.permute((1, 0)).load(_RIGHT), gl.full([q.shape[0], KEYS], BIAS_BITS, gl.int32, PRODUCT))
            if EARLY:
                _swap_k(kt, k, upcoming)
            p, level = tile_weights(biased, q_factor * k_step, True)
            if not EARLY:
                _swap_k(kt, k, upcoming)
            sums = _pv(sums, p, level, v_step, vt, ot, FROZEN)
            column, upcoming = upcoming, later
        sums = settle(sums)
    async_copy.wait_group(0)
    sync_threads()
    return totals(sums, tables)

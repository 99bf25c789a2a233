"""The Hopper forward kernel's inner loops: one warpgroup's pass over its row of keys, and then over the summaries."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from radial_attn.kernels.common.gluon import Shared, per_row
from radial_attn.kernels.common.rows import Row, thread_sums
from radial_attn.kernels.sm90.pipeline import Pipeline, consumer_release, consumer_wait
from radial_attn.kernels.sm90.tiles import product_layout


class Pipelines(NamedTuple):
    q: Pipeline  # a stage for each warpgroup, which later stages its output there
    k: Pipeline
    v: Pipeline
    votes: Shared  # for each warpgroup, whether it needs a second pass
    voted: Shared


class SummaryTiles(NamedTuple):
    """A row's summaries. Without any, the kernel is compiled with an empty tuple in its place."""

    count: gl.tensor  # of tiles
    log_weights: gl.tensor
    k_scales: gl.tensor
    slope: gl.tuple  # empty, or the head's offset and size; its matrix is then one more tile of V


@gluon.jit
def mainloop(
    q: gl.tensor,
    q_tile: Shared,
    q_factor: gl.tensor,
    k_scales: gl.tensor,
    pipelines: Pipelines,
    row: Row,
    summaries: SummaryTiles,
    step: gl.tensor,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One pass over the row: the weighted sum of V, the sum of the weights, and the maximum that was subtracted."""
    KEYS: gl.constexpr = pipelines.k.tiles.shape[3]
    DIM: gl.constexpr = pipelines.v.tiles.shape[4]
    INT8: gl.constexpr = q.dtype == gl.int8
    SCORES: gl.constexpr = product_layout(KEYS)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, product_layout(DIM), 2)
    unused = gl.zeros([64, KEYS], gl.int32 if INT8 else gl.float32, product_layout(KEYS, q.dtype.primitive_bitwidth))

    factor = q_factor
    if INT8:  # prefetch scales one tile ahead and their columns two, to hide their latency
        factor = q_factor * gl.load(k_scales + gl.maximum(row.edge, 0))
        k_scale = gl.load(k_scales + _column(row, 0))
        column = _column(row, 1)
    qk = warpgroup_mma(q, consumer_wait(pipelines.k, step).permute((1, 0)), unused, use_acc=False)
    consumer_release(pipelines.k, step)
    own = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :] >= row.edge_skip
    scores = gl.where(own, _as_float(qk, SCORES), float("-inf"))
    # In a row with no key, the first summary sets the maximum, or overflows a frozen one.
    row_max = gl.where(row.edge < 0, -1e38, gl.max(scores, 1) * factor)
    p = gl.where(own, gl.exp2(scores * factor[:, None] - row_max[:, None]), 0.0)
    row_sum = thread_sums(p)
    operand = gl.convert_layout(p.to(pipelines.v.tiles.dtype), WEIGHTS)
    acc = gl.zeros([64, DIM], gl.float32, product_layout(DIM))

    for j in range(row.count):
        keys = consumer_wait(pipelines.k, step + j + 1).permute((1, 0))
        pending_qk = warpgroup_mma(q, keys, unused, use_acc=False, is_async=True)
        pending_acc = warpgroup_mma(operand, consumer_wait(pipelines.v, step + j), acc, is_async=True)
        if INT8:
            factor = q_factor * k_scale
            k_scale = gl.load(k_scales + column)
            column = _column(row, j + 2)
        qk = warpgroup_mma_wait(1, deps=[pending_qk])
        consumer_release(pipelines.k, step + j + 1)
        scores = _as_float(qk, SCORES)
        if not FROZEN:
            new_max = gl.maximum(row_max, gl.max(scores, 1) * factor)
            rescale = gl.exp2(row_max - new_max)
            row_sum *= per_row(rescale, row_sum)
            row_max = new_max
        p = gl.exp2(scores * factor[:, None] - row_max[:, None])
        row_sum += thread_sums(p)
        acc, _ = warpgroup_mma_wait(0, deps=[pending_acc, operand])  # the product reads `operand` until now
        consumer_release(pipelines.v, step + j)
        if not FROZEN:
            acc *= per_row(rescale, acc)
        operand = gl.convert_layout(p.to(operand.dtype), WEIGHTS)

    if len(summaries) > 0:  # load the first tile's log-weights while the row's last product runs
        log_weights = gl.load(summaries.log_weights + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES)))
    acc = warpgroup_mma(operand, consumer_wait(pipelines.v, step + row.count), acc)
    consumer_release(pipelines.v, step + row.count)
    if len(summaries) > 0:
        acc, row_sum, row_max = _add_summaries(
            (acc, row_sum, row_max),
            log_weights,
            q,
            q_tile,
            q_factor,
            unused,
            pipelines,
            summaries,
            step + row.count + 1,
            FROZEN,
        )
    return acc, gl.convert_layout(gl.sum(row_sum, 1), row_max.type.layout), row_max


@gluon.jit
def _add_summaries(
    state: gl.tuple,
    log_weights: gl.tensor,
    q: gl.tensor,
    q_tile: Shared,
    q_factor: gl.tensor,
    unused: gl.tensor,
    pipelines: Pipelines,
    summaries: SummaryTiles,
    step: gl.tensor,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Add the summaries to the row. Their products are not overlapped, because that would slow the main loop."""
    acc, row_sum, row_max = state
    KEYS: gl.constexpr = unused.shape[1]
    SCORES: gl.constexpr = product_layout(KEYS)
    index = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    exact_sum = row_sum
    for j in range(summaries.count):
        factor = q_factor * gl.load(summaries.k_scales + j) if q.dtype == gl.int8 else q_factor
        qk = warpgroup_mma(q, consumer_wait(pipelines.k, step + j).permute((1, 0)), unused, use_acc=False)
        consumer_release(pipelines.k, step + j)
        scores = _as_float(qk, SCORES) * factor[:, None] + log_weights[None, :]
        log_weights = gl.load(summaries.log_weights + gl.minimum(j + 1, summaries.count - 1) * KEYS + index)
        if not FROZEN:
            new_max = gl.maximum(row_max, gl.max(scores, 1))
            rescale, row_max = gl.exp2(row_max - new_max), new_max
            acc, row_sum = acc * per_row(rescale, acc), row_sum * per_row(rescale, row_sum)
            exact_sum *= per_row(rescale, exact_sum)
        p = gl.exp2(scores - row_max[:, None])
        row_sum += thread_sums(p)
        operand = gl.convert_layout(p.to(pipelines.v.tiles.dtype), gl.DotOperandLayout(0, acc.type.layout, 2))
        acc = warpgroup_mma(operand, consumer_wait(pipelines.v, step + j), acc)
        consumer_release(pipelines.v, step + j)
    if len(summaries.slope) > 0:
        acc = _add_slope(
            acc, gl.sum(row_sum - exact_sum, 1), q_tile, pipelines, summaries.slope, step + summaries.count
        )
    return acc, row_sum, row_max


@gluon.jit
def _add_slope(
    acc: gl.tensor, summary_sum: gl.tensor, q_tile: Shared, pipelines: Pipelines, slope: gl.tuple, step: gl.tensor
) -> gl.tensor:
    DIM: gl.constexpr = acc.shape[1]
    offset, size = gl.load(slope[0] + gl.arange(0, DIM, gl.SliceLayout(0, acc.type.layout))), gl.load(slope[1])
    moved = warpgroup_mma(q_tile, consumer_wait(pipelines.v, step).slice(0, DIM), gl.zeros_like(acc), use_acc=False)
    consumer_release(pipelines.v, step)
    consumer_wait(pipelines.k, step)  # a spare tile, which keeps the two pipelines in step
    consumer_release(pipelines.k, step)
    moved -= offset[None, :]
    return acc + moved * (per_row(summary_sum, acc) * (gl.rsqrt(gl.sum(moved * moved, 1) + 1.0) * size)[:, None])


@gluon.jit
def _column(row: Row, j: gl.tensor) -> gl.tensor:
    return gl.load(row.inner + j, mask=j < row.count, other=0)


@gluon.jit
def _as_float(qk: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(qk.to(gl.float32), LAYOUT, assert_trivial=True)

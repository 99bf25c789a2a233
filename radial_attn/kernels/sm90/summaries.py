"""The end of a Hopper warpgroup's pass: the summaries of the keys that its row skips, whose values keep 16 bits."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from radial_attn.kernels.common.gluon import Shared, per_row
from radial_attn.kernels.common.rows import thread_sums
from radial_attn.kernels.sm90.pipeline import Pipeline, consumer_release, consumer_wait
from radial_attn.kernels.sm90.tiles import product_layout


class SummaryTiles(NamedTuple):
    """A row's summaries. Without any, the kernel is compiled with an empty tuple in its place."""

    count: gl.tensor  # of tiles
    log_weights: gl.tensor
    k_scales: gl.tensor
    slope: gl.tuple  # empty, or the head's offset and size; its matrix is then one more tile of values


@gluon.jit
def summary_steps(summaries: SummaryTiles) -> gl.tensor:
    """The number of tiles of keys, and of values, that the summaries take."""
    return summaries.count + len(summaries.slope) // 2 if len(summaries) > 0 else 0


@gluon.jit
def load_log_weights(summaries: SummaryTiles, tile: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    return gl.load(summaries.log_weights + tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, product_layout(KEYS))))


@gluon.jit
def add_summaries(
    state: gl.tuple,
    log_weights: gl.tensor,
    q: gl.tensor,
    q_tile: Shared,
    q_factor: gl.tensor,
    keys: Pipeline,
    values: Pipeline,
    summaries: SummaryTiles,
    k_step: gl.tensor,
    v_step: gl.tensor,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Add the summaries to the row. Their products are not overlapped, because that would slow the main loop.

    `q` is the score product's operand, `q_tile` has the queries in 16 bits, and `log_weights` are the first tile's.
    """
    acc, row_sum, row_max = state
    KEYS: gl.constexpr = keys.tiles.shape[3]
    INT8: gl.constexpr = q.dtype == gl.int8
    unused = gl.zeros([64, KEYS], gl.int32 if INT8 else gl.float32, product_layout(KEYS, q.dtype.primitive_bitwidth))
    exact_sum = row_sum
    for j in range(summaries.count):
        factor = q_factor * gl.load(summaries.k_scales + j) if INT8 else q_factor
        qk = warpgroup_mma(q, consumer_wait(keys, k_step + j).permute((1, 0)), unused, use_acc=False)
        consumer_release(keys, k_step + j)
        scores = gl.convert_layout(qk.to(gl.float32), product_layout(KEYS), assert_trivial=True)
        scores = scores * factor[:, None] + log_weights[None, :]
        log_weights = load_log_weights(summaries, gl.minimum(j + 1, summaries.count - 1), KEYS)
        if not FROZEN:
            new_max = gl.maximum(row_max, gl.max(scores, 1))
            rescale, row_max = gl.exp2(row_max - new_max), new_max
            acc, row_sum = acc * per_row(rescale, acc), row_sum * per_row(rescale, row_sum)
            exact_sum *= per_row(rescale, exact_sum)
        p = gl.exp2(scores - row_max[:, None])
        row_sum += thread_sums(p)
        operand = gl.convert_layout(p.to(values.tiles.dtype), gl.DotOperandLayout(0, acc.type.layout, 2))
        acc = warpgroup_mma(operand, consumer_wait(values, v_step + j), acc)
        consumer_release(values, v_step + j)
    if len(summaries.slope) > 0:
        summary_sum = gl.sum(row_sum - exact_sum, 1)
        DIM: gl.constexpr = acc.shape[1]
        offset = gl.load(summaries.slope[0] + gl.arange(0, DIM, gl.SliceLayout(0, acc.type.layout)))
        size = gl.load(summaries.slope[1])
        matrix = consumer_wait(values, v_step + summaries.count).slice(0, DIM)
        moved = warpgroup_mma(q_tile, matrix, gl.zeros_like(acc), use_acc=False)
        consumer_release(values, v_step + summaries.count)
        consumer_wait(keys, k_step + summaries.count)  # a spare tile, which keeps the two pipelines in step
        consumer_release(keys, k_step + summaries.count)
        moved -= offset[None, :]
        acc += moved * (per_row(summary_sum, acc) * (gl.rsqrt(gl.sum(moved * moved, 1) + 1.0) * size)[:, None])
    return acc, row_sum, row_max

"""The Hopper forward kernel's inner loop in 8 bits: Q and K are int8, and the softmax's weights and V are fp8 (e4m3).

As in `common/int8_products.py`, each tile's weights have their own scale, and its product is added to a float32 sum.
Hopper needs that sum in any case, because its fp8 products accumulate with only about 14 bits.

No exponential is computed for a weight. Read as an integer, an fp8 number's bits are close to 8 times its base-2
logarithm plus a constant, so rounding a scaled score gives the weight's bits (Schraudolph, 1999). That errs by 3.1%
rms, where rounding the true weight would by 2.6%. The row's sum is of these same weights, from a product with ones.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from radial_attn.kernels.common.gluon import Shared, per_row
from radial_attn.kernels.common.int8_products import FP8_PEAK, LARGEST_FACTOR, steps_of
from radial_attn.kernels.common.rows import Row, column_at, thread_sums
from radial_attn.kernels.sm90.int8_operands import Int8Operands, as_operand, rotation_steps
from radial_attn.kernels.sm90.pipeline import Pipeline, consumer_release, consumer_wait
from radial_attn.kernels.sm90.summaries import SummaryTiles, add_summaries, load_log_weights, summary_steps
from radial_attn.kernels.sm90.tiles import product_layout

_PEAK_BITS = gl.constexpr(126.0)  # those of `FP8_PEAK`, whose own error is the mean of all the weights' errors
# A masked key has this product, which any factor from this one up turns into a weight of 0.
_MASKED, _LEAST_FACTOR = gl.constexpr(-(2**31)), gl.constexpr(2.0**-26)


@gluon.jit
def _tile_weights(qk: gl.tensor, factor: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The weights `exp2(qk * factor)` with each row's largest scaled to `FP8_PEAK`, and that largest's logarithm."""
    top = gl.max(qk, 1).to(gl.float32)
    slope = 8.0 * gl.minimum(gl.maximum(factor, _LEAST_FACTOR), LARGEST_FACTOR)
    bits = qk.to(gl.float32) * slope[:, None] + (_PEAK_BITS - top * slope)[:, None]
    return as_operand(bits, "u8").to(gl.float8e4nv, bitcast=True), top * factor


@gluon.jit
def _start_product(operand: gl.tensor, matrix: Shared, SUMS: gl.constexpr) -> gl.tensor:
    """Start to multiply `operand` by the transpose of `matrix`."""
    COLUMNS: gl.constexpr = matrix.shape[0]
    LAYOUT: gl.constexpr = product_layout(COLUMNS, 8)
    operand = gl.convert_layout(operand, gl.DotOperandLayout(0, LAYOUT, 4), assert_trivial=True)
    unused = gl.zeros([64, COLUMNS], SUMS, LAYOUT)
    return warpgroup_mma(operand, matrix.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def int8_mainloop(
    q: gl.tensor,
    q_tile: Shared,
    q_factor: gl.tensor,
    k: Pipeline,
    v: Pipeline,
    operands: Int8Operands,
    row: Row,
    summaries: SummaryTiles,
    PASS: gl.constexpr,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One pass over the row, as in `mainloop.py`. `PASS` counts the passes before it."""
    KEYS: gl.constexpr = k.tiles.shape[3]
    DIM: gl.constexpr = k.tiles.shape[4]
    SCORES: gl.constexpr = product_layout(KEYS, 8)
    tables, factor = operands.tables, gl.convert_layout(q_factor, gl.SliceLayout(1, SCORES))
    v_first = PASS * (row.count + 1)
    k_first = v_first + PASS * summary_steps(summaries)

    k_step, v_step = steps_of(tables, row.edge)
    column = column_at(row, 0)
    qk = warpgroup_mma_wait(0, deps=[_start_product(q, consumer_wait(k, k_first), gl.int32)])
    own = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :] >= row.edge_skip
    qk = gl.where(own, qk, gl.where(row.edge < 0, 0, _MASKED))
    row_max = gl.max(qk, 1).to(gl.float32) * (factor * k_step)
    acc = gl.zeros([64, DIM], gl.float32, product_layout(DIM, 8))
    row_sums = gl.zeros([64, 8], gl.float32, product_layout(8, 8))  # all its columns are the same

    # The two products take turns in the same registers, while the other warpgroup keeps the matrix units busy.
    for j in range(row.count + 1):
        # Scales are loaded one tile ahead and their columns two, to hide their latency.
        next_steps, column = steps_of(tables, column), column_at(row, j + 1)
        weights, level = _tile_weights(qk, factor * k_step)
        pending = (
            _start_product(weights, consumer_wait(v, v_first + j), gl.float32),
            _start_product(weights, operands.ones, gl.float32),
        )
        if not FROZEN:
            new_max = gl.maximum(row_max, level)
            rescale, row_max = gl.exp2(row_max - new_max), new_max
            acc, row_sums = acc * per_row(rescale, acc), row_sums * per_row(rescale, row_sums)
        product, sums = warpgroup_mma_wait(0, deps=pending)
        consumer_release(v, v_first + j)
        weight = gl.exp2(level - row_max)
        acc += product * per_row(weight * v_step, acc)
        row_sums += sums * per_row(weight, sums)
        # The last iteration multiplies its keys again. A peeled one would be more code that runs only once.
        keys = consumer_wait(k, k_first + gl.minimum(j + 1, row.count))
        qk = warpgroup_mma_wait(0, deps=[_start_product(q, keys, gl.int32)])
        consumer_release(k, k_first + j)
        k_step, v_step = next_steps

    # In a row with no key, the first summary sets the maximum, or overflows a frozen one.
    row_max = gl.convert_layout(gl.where(row.edge < 0, -1e38, row_max), q_factor.type.layout)
    row_sum = gl.convert_layout(
        gl.where(row.edge < 0, 0.0, gl.max(row_sums, 1) * (1.0 / FP8_PEAK)), row_max.type.layout
    )
    acc = gl.convert_layout(acc, product_layout(DIM), assert_trivial=True)
    CHANNELS: gl.constexpr = gl.SliceLayout(0, acc.type.layout)
    acc = (
        acc * operands.v_spread.load(CHANNELS)[None, :]
        + per_row(row_sum, acc) * operands.v_mean.load(CHANNELS)[None, :]
    )
    if len(summaries) > 0:
        parts = thread_sums(gl.zeros([64, KEYS], gl.float32, product_layout(KEYS)))
        acc, parts, row_max = add_summaries(
            (acc, parts + per_row(0.25 * row_sum, parts), row_max),
            load_log_weights(summaries, 0, KEYS),
            gl.convert_layout(q, gl.DotOperandLayout(0, SCORES, 4), assert_trivial=True),
            q_tile,
            q_factor,
            k,
            operands.wide,
            summaries,
            k_first + row.count + 1,
            rotation_steps(KEYS, DIM) + PASS * summary_steps(summaries),
            FROZEN,
        )
        row_sum = gl.convert_layout(gl.sum(parts, 1), row_max.type.layout)
    return acc, row_sum, row_max

"""The Hopper forward kernel's inner loop in 16 bits: one warpgroup's pass over its row of keys.

It starts the next score product before the current value product has finished.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from radial_attn.kernels.common.gluon import Shared, per_row
from radial_attn.kernels.common.rows import Row, thread_sums
from radial_attn.kernels.sm90.pipeline import Pipeline, consumer_release, consumer_wait
from radial_attn.kernels.sm90.summaries import SummaryTiles, add_summaries, load_log_weights
from radial_attn.kernels.sm90.tiles import product_layout


@gluon.jit
def mainloop(
    q: Shared,
    factor: gl.tensor,
    k: Pipeline,
    v: Pipeline,
    row: Row,
    summaries: SummaryTiles,
    step: gl.tensor,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One pass over the row: the weighted sum of V, the sum of the weights, and the maximum that was subtracted."""
    KEYS: gl.constexpr = k.tiles.shape[3]
    DIM: gl.constexpr = v.tiles.shape[4]
    SCORES: gl.constexpr = product_layout(KEYS)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, product_layout(DIM), 2)
    unused = gl.zeros([64, KEYS], gl.float32, SCORES)

    scores = warpgroup_mma(q, consumer_wait(k, step).permute((1, 0)), unused, use_acc=False)
    consumer_release(k, step)
    own = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :] >= row.edge_skip
    scores = gl.where(own, scores, float("-inf"))
    # In a row with no key, the first summary sets the maximum, or overflows a frozen one.
    row_max = gl.where(row.edge < 0, -1e38, gl.max(scores, 1) * factor)
    p = gl.where(own, gl.exp2(scores * factor[:, None] - row_max[:, None]), 0.0)
    row_sum = thread_sums(p)
    operand = gl.convert_layout(p.to(v.tiles.dtype), WEIGHTS)
    acc = gl.zeros([64, DIM], gl.float32, product_layout(DIM))

    for j in range(row.count):
        keys = consumer_wait(k, step + j + 1).permute((1, 0))
        pending_scores = warpgroup_mma(q, keys, unused, use_acc=False, is_async=True)
        pending_acc = warpgroup_mma(operand, consumer_wait(v, step + j), acc, is_async=True)
        scores = warpgroup_mma_wait(1, deps=[pending_scores])
        consumer_release(k, step + j + 1)
        if not FROZEN:
            new_max = gl.maximum(row_max, gl.max(scores, 1) * factor)
            rescale = gl.exp2(row_max - new_max)
            row_sum *= per_row(rescale, row_sum)
            row_max = new_max
        p = gl.exp2(scores * factor[:, None] - row_max[:, None])
        row_sum += thread_sums(p)
        acc, _ = warpgroup_mma_wait(0, deps=[pending_acc, operand])  # the product reads `operand` until now
        consumer_release(v, step + j)
        if not FROZEN:
            acc *= per_row(rescale, acc)
        operand = gl.convert_layout(p.to(operand.dtype), WEIGHTS)

    if len(summaries) > 0:  # these load while the row's last product runs
        log_weights = load_log_weights(summaries, 0, KEYS)
    acc = warpgroup_mma(operand, consumer_wait(v, step + row.count), acc)
    consumer_release(v, step + row.count)
    if len(summaries) > 0:
        after = step + row.count + 1
        acc, row_sum, row_max = add_summaries(
            (acc, row_sum, row_max), log_weights, q, q, factor, k, v, summaries, after, after, FROZEN
        )
    return acc, gl.convert_layout(gl.sum(row_sum, 1), row_max.type.layout), row_max

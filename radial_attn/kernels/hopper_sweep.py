"""The Hopper forward kernel's inner loops: one warpgroup's pass over its row of keys, and then over the pools."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from radial_attn.kernels.channel import Channel, Shared, receive, release
from radial_attn.kernels.hopper_tiles import product_layout
from radial_attn.kernels.rows import Row


class Pipes(NamedTuple):
    q: Channel  # a slot for each warpgroup, which later stages its output there
    k: Channel
    v: Channel
    votes: Shared  # for each warpgroup, whether it needs a second sweep
    voted: Shared


class Far(NamedTuple):
    """A row's pools. With no far field, the kernel is compiled with an empty tuple in its place."""

    count: gl.tensor  # of tiles
    log_counts: gl.tensor
    k_scales: gl.tensor


@gluon.jit
def sweep(
    q: gl.tensor,
    q_factor: gl.tensor,
    k_scales: gl.tensor,
    pipes: Pipes,
    row: Row,
    far: Far,
    step: gl.tensor,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One pass over the row: the weighted sum of V, the sum of the weights, and the score that has weight 1."""
    KEYS: gl.constexpr = pipes.k.tiles.shape[3]
    DIM: gl.constexpr = pipes.v.tiles.shape[4]
    INT8: gl.constexpr = q.dtype == gl.int8
    SCORES: gl.constexpr = product_layout(KEYS)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, product_layout(DIM), 2)
    unused = gl.zeros([64, KEYS], gl.int32 if INT8 else gl.float32, product_layout(KEYS, q.dtype.primitive_bitwidth))

    factor = q_factor
    if INT8:  # scales are fetched one tile ahead and their columns two, so that no load is waited for
        factor = q_factor * gl.load(k_scales + gl.maximum(row.edge, 0))
        k_scale = gl.load(k_scales + _column(row, 0))
        column = _column(row, 1)
    products = warpgroup_mma(q, receive(pipes.k, step).permute((1, 0)), unused, use_acc=False)
    release(pipes.k, step)
    own = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :] >= row.edge_skip
    scores = gl.where(own, _as_float(products, SCORES), float("-inf"))
    # In a row with no key, the first pool sets the maximum, or overflows a frozen one.
    top = gl.where(row.edge < 0, -1e38, gl.max(scores, 1) * factor)
    weights = gl.where(own, gl.exp2(scores * factor[:, None] - top[:, None]), 0.0)
    total = _thread_sums(weights)
    operand = gl.convert_layout(weights.to(pipes.v.tiles.dtype), WEIGHTS)
    acc = gl.zeros([64, DIM], gl.float32, product_layout(DIM))

    for j in range(row.count):
        keys = receive(pipes.k, step + j + 1).permute((1, 0))
        pending_products = warpgroup_mma(q, keys, unused, use_acc=False, is_async=True)
        pending_acc = warpgroup_mma(operand, receive(pipes.v, step + j), acc, is_async=True)
        if INT8:
            factor = q_factor * k_scale
            k_scale = gl.load(k_scales + column)
            column = _column(row, j + 2)
        products = warpgroup_mma_wait(1, deps=[pending_products])
        release(pipes.k, step + j + 1)
        scores = _as_float(products, SCORES)
        if not FROZEN:
            new_top = gl.maximum(top, gl.max(scores, 1) * factor)
            fade = gl.exp2(top - new_top)
            total *= per_row(fade, total)
            top = new_top
        weights = gl.exp2(scores * factor[:, None] - top[:, None])
        total += _thread_sums(weights)
        acc, _ = warpgroup_mma_wait(0, deps=[pending_acc, operand])  # the product reads `operand` until now
        release(pipes.v, step + j)
        if not FROZEN:
            acc *= per_row(fade, acc)
        operand = gl.convert_layout(weights.to(operand.dtype), WEIGHTS)

    if len(far) > 0:  # the first tile's are fetched under the row's last product
        log_counts = gl.load(far.log_counts + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES)))
    acc = warpgroup_mma(operand, receive(pipes.v, step + row.count), acc)
    release(pipes.v, step + row.count)
    if len(far) > 0:
        acc, total, top = _add_pools(
            (acc, total, top), log_counts, q, q_factor, unused, pipes, far, step + row.count + 1, FROZEN
        )
    return acc, gl.convert_layout(gl.sum(total, 1), top.type.layout), top


@gluon.jit
def _add_pools(
    state: gl.tuple,
    log_counts: gl.tensor,
    q: gl.tensor,
    q_factor: gl.tensor,
    unused: gl.tensor,
    pipes: Pipes,
    far: Far,
    step: gl.tensor,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The rest of a sweep. Its products do not overlap: sharing a pipeline with the row's loop slows that loop."""
    acc, total, top = state
    KEYS: gl.constexpr = unused.shape[1]
    SCORES: gl.constexpr = product_layout(KEYS)
    pool = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    for j in range(far.count):
        factor = q_factor * gl.load(far.k_scales + j) if q.dtype == gl.int8 else q_factor
        products = warpgroup_mma(q, receive(pipes.k, step + j).permute((1, 0)), unused, use_acc=False)
        release(pipes.k, step + j)
        scores = _as_float(products, SCORES) * factor[:, None] + log_counts[None, :]
        log_counts = gl.load(far.log_counts + gl.minimum(j + 1, far.count - 1) * KEYS + pool)
        if not FROZEN:
            new_top = gl.maximum(top, gl.max(scores, 1))
            fade, top = gl.exp2(top - new_top), new_top
            acc, total = acc * per_row(fade, acc), total * per_row(fade, total)
        weights = gl.exp2(scores - top[:, None])
        total += _thread_sums(weights)
        operand = gl.convert_layout(weights.to(pipes.v.tiles.dtype), gl.DotOperandLayout(0, acc.type.layout, 2))
        acc = warpgroup_mma(operand, receive(pipes.v, step + j), acc)
        release(pipes.v, step + j)
    return acc, total, top


@gluon.jit
def _column(row: Row, j: gl.tensor) -> gl.tensor:
    return gl.load(row.inner + j, mask=j < row.count, other=0)


@gluon.jit
def _as_float(products: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(products.to(gl.float32), LAYOUT, assert_trivial=True)


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """Row sums as four partial sums, one for each thread that holds a part of the row, so that no shuffle is needed."""
    return gl.sum(gl.sum(weights.reshape([64, weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def per_row(values: gl.tensor, matrix: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, matrix.type.layout))[:, None]

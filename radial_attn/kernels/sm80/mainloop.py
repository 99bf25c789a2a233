"""One pass over a row of keys, in 16 bits. V is copied during the score product, and the next K during the other."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from radial_attn.kernels.common.gluon import Shared, async_load, per_row, sync_threads
from radial_attn.kernels.common.rows import Row, thread_sums
from radial_attn.kernels.sm80.tiles import copy_layout, product_layout

WARPS = gl.constexpr(4)
PRODUCT = gl.constexpr(product_layout(WARPS.value))


class Stream(NamedTuple):
    """One head of K or V, and the buffer that holds one iteration's tokens of it."""

    tile: Shared
    base: gl.tensor
    stride: gl.tensor  # between tokens; the channel stride is 1


@gluon.jit
def _fetch(stream: Stream, at: gl.tensor, EDGE: gl.constexpr) -> None:
    """Start to copy the tokens from `at` on. At the edge, those before the first come as zeros."""
    LAYOUT: gl.constexpr = copy_layout(stream.tile.shape[1], stream.tile.dtype.primitive_bitwidth, WARPS)
    token = gl.arange(0, stream.tile.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    channel = gl.arange(0, stream.tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    sources = stream.base + at.to(gl.int64) * stream.stride + (token * stream.stride + channel)
    async_load(stream.tile, sources, at + token >= 0 if EDGE else None, ".cg")
    async_copy.commit_group()


@gluon.jit
def _swap(upcoming: Stream, at: gl.tensor, EDGE: gl.constexpr) -> None:
    """Wait for the copy in flight, and start the next one into the buffer that every warp has just finished with."""
    async_copy.wait_group(0)
    sync_threads()
    _fetch(upcoming, at, EDGE)


@gluon.jit
def _products(q: Shared, k: Shared) -> gl.tensor:
    keys = k.permute((1, 0)).load(gl.DotOperandLayout(1, PRODUCT, 2))
    qk = gl.full([q.shape[0], k.shape[0]], 0, gl.float32, PRODUCT)
    return mma_v2(q.load(gl.DotOperandLayout(0, PRODUCT, 2)), keys, qk)


@gluon.jit
def _accumulate(qk: gl.tensor, factor: gl.tensor, v: Shared, state: gl.tuple, FROZEN: gl.constexpr) -> gl.tuple:
    acc, row_sum, row_max = state
    if not FROZEN:
        new_max = gl.maximum(row_max, gl.max(qk, 1) * factor)
        rescale = gl.exp2(row_max - new_max)
        acc, row_sum, row_max = acc * rescale[:, None], row_sum * per_row(rescale, row_sum), new_max
    p = gl.exp2(qk * factor[:, None] - row_max[:, None])
    weights = gl.convert_layout(p.to(v.dtype), gl.DotOperandLayout(0, PRODUCT, 2))
    acc = mma_v2(weights, v.load(gl.DotOperandLayout(1, PRODUCT, 2)), acc)
    return acc, row_sum + thread_sums(p), row_max


@gluon.jit
def mainloop(
    q: Shared,
    factor: gl.tensor,
    k: Stream,
    v: Stream,
    row: Row,
    KEYS: gl.constexpr,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One pass over the row: the weighted sum of V, the sum of the weights, and the maximum that was subtracted."""
    TURN: gl.constexpr = k.tile.shape[0]
    TURNS: gl.constexpr = KEYS // TURN
    gl.static_assert(TURNS >= 2)
    _fetch(k, row.edge_at, True)
    at = gl.load(row.inner, mask=row.count > 0, other=-1) * KEYS
    state = (
        gl.full(q.shape, 0, gl.float32, PRODUCT),
        thread_sums(gl.full([q.shape[0], TURN], 0, gl.float32, PRODUCT)),
        gl.full([q.shape[0]], -1e38, gl.float32, gl.SliceLayout(1, PRODUCT)),  # finite: an iteration may be all masked
    )
    for first in range(0, KEYS, TURN):
        _swap(v, row.edge_at + first, True)
        is_own = first + gl.arange(0, TURN, gl.SliceLayout(0, PRODUCT))[None, :] >= row.edge_skip
        qk = gl.where(is_own, _products(q, k.tile), float("-inf"))
        _swap(k, gl.where(first + TURN < KEYS, row.edge_at + first + TURN, at), True)
        state = _accumulate(qk, factor, v.tile, state, False)

    turns, upcoming = row.count * TURNS, at + TURN
    for j in range(turns):  # load columns two iterations ahead, to hide their latency
        _swap(v, at, False)
        qk = _products(q, k.tile)
        _swap(k, upcoming, False)
        later = gl.minimum(j + 2, turns - 1).to(gl.uint32)  # unsigned, so that dividing is a shift
        at, upcoming = upcoming, gl.load(row.inner + later // TURNS) * KEYS + (later % TURNS * TURN).to(gl.int32)
        state = _accumulate(qk, factor, v.tile, state, FROZEN)
    async_copy.wait_group(0)  # the last iteration fetched its own keys again
    sync_threads()
    acc, row_sum, row_max = state
    return acc, gl.convert_layout(gl.sum(row_sum, 1), row_max.type.layout), row_max

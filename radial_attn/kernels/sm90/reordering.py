"""How a Hopper warpgroup gathers its 64 queries and scatters their output, where TMA cannot."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from radial_attn.kernels.sm90.pipeline import Shared, sync_threads


class HeadRows(NamedTuple):
    """One head's part of a `Reordering`. Without one, the kernel is compiled with an empty tuple in its place."""

    order: gl.tensor
    q: gl.tensor
    q_stride: gl.tensor  # between tokens; the channels adjoin
    out: gl.tensor
    out_stride: gl.tensor


@gluon.jit
def head_rows_of(reordering: gl.tuple, head: gl.tensor) -> HeadRows:
    head = head.to(gl.int64)
    order, q, out = (
        reordering[0] + head * reordering[1],
        reordering[2] + head * reordering[4],
        reordering[5] + head * reordering[7],
    )
    return HeadRows(order, q, gl.to_tensor(reordering[3]), out, gl.to_tensor(reordering[6]))


@gluon.jit
def _addresses(
    order: gl.tensor, x: gl.tensor, stride: gl.tensor, tokens: gl.tensor, WIDTH: gl.constexpr, DIM: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
    token = gl.load(order + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)))[:, None]
    channel = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return x + token.to(gl.int64) * stride + channel, (token < tokens) & (channel < DIM)


@gluon.jit
def gather_queries(tile: Shared, rows: HeadRows, place: gl.tensor, tokens: gl.tensor, DIM: gl.constexpr) -> None:
    sources, inside = _addresses(rows.order + place, rows.q, rows.q_stride, tokens, tile.shape[1], DIM)
    tile.store(gl.load(sources, mask=inside, other=0.0))
    fence_async_shared()  # the tensor cores must see these stores,
    sync_threads()  # from all four warps


@gluon.jit
def scatter_output(
    tile: Shared, result: gl.tensor, rows: HeadRows, place: gl.tensor, tokens: gl.tensor, DIM: gl.constexpr
) -> None:
    """`tile` held the queries. The result passes through it, so that a thread writes 16 bytes at a time."""
    targets, inside = _addresses(rows.order + place, rows.out, rows.out_stride, tokens, tile.shape[1], DIM)
    tile.store(result.to(tile.dtype))
    sync_threads()
    gl.store(targets, tile.load(targets.type.layout), mask=inside)

"""How a Hopper warpgroup gathers its 64 queries and scatters their output, where TMA cannot."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from radial_attn.kernels.common.gluon import HeadRows, Shared, sync_threads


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

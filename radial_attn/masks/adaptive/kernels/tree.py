"""Sort tokens by recursive bisection, so that each block holds similar ones. Each level of the tree is one launch.

Node `i` of `n` holds the blocks from `i * blocks // n` on, so no block is ever short. A program fits a direction on a
sample of one node, and quantises each token's projection onto it into 64 *bands*. It then partitions the tokens into
those below the band that holds the cut, those in that band, and those above.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.grid import ceil_div
from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.features import project
from radial_attn.masks.adaptive.kernels.method import Ordering, Sizes
from radial_attn.masks.adaptive.kernels.tokens import BLOCK, PART, finite_or_zero, load_tokens, spread

_RANK, _SAMPLES = tl.constexpr(method.RANK), tl.constexpr(method.CUT_SAMPLES)
_STARTS, _ROUNDS = tl.constexpr(method.CUT_STARTS), tl.constexpr(method.CUT_ROUNDS)
_MISFIT_LIMIT, _LEAST_MISFIT = tl.constexpr(method.MISFIT_LIMIT), tl.constexpr(method.LEAST_MISFIT)
_BAND_BITS = tl.constexpr(6)
_BANDS = tl.constexpr(64)

# For nodes of up to so many blocks: the tokens in a tile, and the warps. Each entry is a kernel to compile. On an H100
# a third gains nothing, and with only one the sort takes up to a quarter longer.
_LAUNCHES = ((64, 512, 2), (1 << 30, 2048, 8))


@triton.jit
def _features_of(features: tl.tensor, token: tl.tensor) -> tl.tensor:
    return tl.load(features + token[:, None] * _RANK + tl.arange(0, _RANK)[None, :])


@triton.jit
def _fit_cut(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The direction and offset that map a token to its band. The bands span one mean absolute deviation each way.

    This is 2-means with the boundary through the mean. One tensor-core product advances all the starts at once.
    """
    SAMPLES: tl.constexpr = x.shape[0]
    mean = tl.sum(x.to(tl.float32), 0) * (1.0 / SAMPLES)
    x -= mean.to(tl.float16)[None, :]
    start = tl.arange(0, _STARTS)
    sides = (start[:, None] * (SAMPLES // _STARTS) == tl.arange(0, SAMPLES)[None, :]).to(tl.float16)
    for turn in tl.static_range(_ROUNDS + 1):
        directions = tl.dot(sides, x)
        gaps = tl.sum(directions * directions, 1) + 1e-20
        if turn < _ROUNDS:
            scores = tl.dot((directions * tl.rsqrt(gaps)[:, None]).to(tl.float16), x.T)
            sides = (scores if turn == 0 else tl.where(scores > 0, 1.0, -1.0)).to(tl.float16)
    best = tl.argmax(gaps, 0)
    direction = tl.sum(tl.where(start[:, None] == best, directions / gaps[:, None], 0.0), 0) * (SAMPLES * _BANDS // 2)
    return direction, -tl.sum(direction * mean) + _BANDS // 2


@triton.jit
def _bands(x: tl.tensor, direction: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return tl.clamp(tl.sum(x.to(tl.float32) * direction[None, :], 1) + offset, 0.0, _BANDS - 1.0).to(tl.int32)


@triton.jit
def _narrow(search: tl.tuple, trial: tl.tensor, count: tl.tensor, left: tl.tensor) -> tl.tuple:
    """One step of the binary search for the cut's band. It also tracks the token counts below and through the band."""
    band, below, through = search
    fits = count <= left
    return tl.where(fits, trial, band), tl.where(fits, count, below), tl.where(fits, through, count)


@triton.jit
def _partition(bands: tl.tensor, band: tl.tensor, ends: tl.tuple) -> tuple[tl.tensor, tl.tuple]:
    """Partition a tile three ways. Given each partition's next free position, return the new positions and ends."""
    piles = tl.where(bands < band, 1, tl.where(bands == band, 1 << 16, 0))  # two counts in one number
    before, total = tl.cumsum(piles, 0) - piles, tl.sum(piles)
    lower, within, index = before & 0xFFFF, before >> 16, tl.arange(0, bands.shape[0])
    place = tl.where(
        bands < band, ends[0] + lower, tl.where(bands == band, ends[1] + within, ends[2] + index - lower - within)
    )
    lower, within = total & 0xFFFF, total >> 16
    return place, (ends[0] + lower, ends[1] + within, ends[2] + bands.shape[0] - lower - within)


@triton.jit
def _node(counts: tl.tensor, nodes: tl.tensor, heads: tl.tensor, places: tl.tensor) -> tl.tuple:
    """The offset of this program's permutation, and its node's start, size and left child's size, in tokens."""
    order, node = tl.program_id(0) // nodes, (tl.program_id(0) % nodes).to(tl.int64)
    blocks = tl.load(counts + order // heads)
    start, middle, end = node * blocks // nodes, (2 * node + 1) * blocks // (2 * nodes), (node + 1) * blocks // nodes
    return (
        order.to(tl.int64) * places,
        start * BLOCK,
        (end - start).to(tl.int32) * BLOCK,
        (middle - start).to(tl.int32) * BLOCK,
    )


@triton.jit(do_not_specialize=["nodes", "heads", "leading"])
def _halve_large(
    features: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    scratch: tl.tensor,
    counts: tl.tensor,
    nodes: tl.tensor,
    heads: tl.tensor,
    places: tl.tensor,
    leading: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    first, start, size, left = _node(counts, nodes, heads, places)
    if size == 0:
        return
    features += (first - leading) * _RANK
    source, target, scratch = source + first + start, target + first + start, scratch + first + start
    direction, offset = _fit_cut(
        _features_of(features, tl.load(source + spread(tl.arange(0, _SAMPLES), _SAMPLES, size)))
    )
    for tile in range(tl.cdiv(size, TILE)):
        place = tile * TILE + tl.arange(0, TILE)
        x = _features_of(features, tl.load(source + place, mask=place < size, other=leading))
        tl.store(scratch + place, _bands(x, direction, offset).to(tl.int8), mask=place < size)
    tl.debug_barrier()  # other threads read these bands

    search = size * 0, size * 0, size
    for bit in range(_BAND_BITS):
        trial, count = search[0] + (_BANDS // 2 >> bit), size * 0
        for tile in range(tl.cdiv(size, 4 * TILE)):
            wide = tile * 4 * TILE + tl.arange(0, 4 * TILE)
            count += tl.sum((tl.load(scratch + wide, mask=wide < size, other=_BANDS) < trial).to(tl.int32))
        search = _narrow(search, trial, count, left)

    ends = size * 0, search[1], search[2]
    for tile in range(tl.cdiv(size, TILE)):
        place = tile * TILE + tl.arange(0, TILE)
        new_place, ends = _partition(tl.load(scratch + place, mask=place < size, other=_BANDS), search[0], ends)
        tl.store(target + new_place, tl.load(source + place, mask=place < size), mask=place < size)


@triton.jit
def _halve_small(features: tl.tensor, order: tl.tensor, SIZE: tl.constexpr) -> None:
    """Bisect a node that fits in registers, in place."""
    token = tl.load(order + tl.arange(0, SIZE))
    x = _features_of(features, token)
    direction, offset = _fit_cut(x)
    bands, zero = _bands(x, direction, offset), tl.full([], 0, tl.int32)
    search = zero, zero, zero + SIZE
    for bit in tl.static_range(_BAND_BITS):
        trial = search[0] + (_BANDS // 2 >> bit)
        search = _narrow(search, trial, tl.sum((bands < trial).to(tl.int32)), SIZE // 2)
    place, _ends = _partition(bands, search[0], (0, search[1], search[2]))
    tl.debug_barrier()  # every thread must have read its tokens
    tl.store(order + place, token)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["nodes", "heads", "leading"])
def _halve_pairs(
    features: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    nodes: tl.tensor,
    heads: tl.tensor,
    places: tl.tensor,
    leading: tl.tensor,
) -> None:
    first, start, size, _ = _node(counts, nodes, heads, places)
    if size == 2 * BLOCK:
        _halve_small(features + (first - leading) * _RANK, order + first + start, 2 * BLOCK)


@triton.jit(do_not_specialize=["heads", "leading"])
def _split_blocks(
    features: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    q: tl.tensor,
    q_strides: tl.tuple,
    moments: tl.tensor,
    q_means: tl.tensor,
    misfits: tl.tensor,
    block_misfits: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    places: tl.tensor,
    leading: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Bisect a block of keys into runs, or a block of queries into parts. For queries, also store means and misfits."""
    block, head, side = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if block >= tl.load(counts + side):
        return
    first = (side * heads + head).to(tl.int64) * places
    features, order = features + (first - leading) * _RANK, order + first + block * BLOCK
    _halve_small(features, order, BLOCK)
    if side == 0:
        for half in range(2):
            _halve_small(features, order + half * (BLOCK // 2), BLOCK // 2)
        means = q_means + (first + block * BLOCK) // PART * PADDED_DIM + tl.arange(0, PADDED_DIM)
        k_variance = tl.load(moments + (head * 3 + 2) * PADDED_DIM + tl.arange(0, PADDED_DIM)) * scale * scale
        sums = tl.zeros([PART], tl.float32)
        for part in range(BLOCK // PART):
            token = tl.load(order + part * PART + tl.arange(0, PART))
            queries = load_tokens(q, q_strides, head, token, token >= 0, DIM, PADDED_DIM).to(tl.float32)
            queries = finite_or_zero(queries)
            mean = tl.sum(queries, 0) * (1.0 / PART)
            tl.store(means + part * PADDED_DIM, mean)
            queries -= mean[None, :]
            variance = tl.sum(queries * queries * k_variance[None, :], 1)
            variance = tl.where(variance < _MISFIT_LIMIT, variance, _MISFIT_LIMIT)
            misfit = variance * variance * variance + _LEAST_MISFIT
            tl.store(misfits + first + block * BLOCK + part * PART + tl.arange(0, PART), misfit)
            sums += misfit
        tl.store(block_misfits + first // BLOCK + block, tl.sum(sums))


def find_orders(q: Tensor, k: Tensor, length: Tensor | None, sizes: Sizes, arch: int, scale: float) -> Ordering:
    """The arguments are those of `project`, and the factor of the scores."""
    features, orders, moments, counts = project(q, k, length, sizes, arch)
    (_, _, heads, places), leading, most_blocks = orders.shape, sizes.leading, max(sizes.q_blocks, sizes.k_blocks)
    order, spare, scratch = orders[0], orders[1], orders.new_empty((2, heads, places), dtype=torch.int8)
    nodes = 1
    while (largest := ceil_div(most_blocks, nodes)) > 2:
        tile, warps = next(launch for limit, *launch in _LAUNCHES if largest <= limit)
        _halve_large[(2 * heads * nodes,)](
            features,
            order,
            spare,
            scratch,
            counts,
            nodes,
            heads,
            places,
            leading,
            tile,
            num_warps=warps,
            enable_fp_fusion=True,
        )
        order, spare, nodes = spare, order, 2 * nodes
    _halve_pairs[(2 * heads * nodes,)](
        features, order, counts, nodes, heads, places, leading, num_warps=1, enable_fp_fusion=True
    )
    dims = q.shape[2], moments.shape[2]
    q_means = q.new_empty((heads, places // method.PART, dims[1]))
    misfits = moments.new_empty((heads, places)), moments.new_empty((heads, places // method.BLOCK))
    _split_blocks[most_blocks, heads, 2](
        features,
        order,
        counts,
        q,
        q.stride(),
        moments,
        q_means,
        *misfits,
        scale,
        heads,
        places,
        leading,
        *dims,
        num_warps=1,
        enable_fp_fusion=True,
    )
    return Ordering(order[0], order[1], moments, q_means, *misfits, counts)

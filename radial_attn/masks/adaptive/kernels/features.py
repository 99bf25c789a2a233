"""Low-rank features for sorting tokens. Two queries are close if their scores are similar, and likewise two keys.

The features are the leading singular vectors of the centred matrix of scores, each times its singular value.
Subspace iteration finds them from the covariances of Q and K, using only matrix products.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import pad_head_dim
from radial_attn.kernels.common.quantize import magnitude
from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.method import Sizes
from radial_attn.masks.adaptive.kernels.tokens import BLOCK, finite_or_zero, load_tokens, spread

_RANK, _SAMPLES = tl.constexpr(method.RANK), tl.constexpr(method.MOMENT_SAMPLES)
_OUTLIER_RATIO, _FIT_ROUNDS = tl.constexpr(method.OUTLIER_RATIO), tl.constexpr(method.FIT_ROUNDS)
_FEATURE_LIMIT = tl.constexpr(method.FEATURE_LIMIT)
_DENSITY_BITS, _TILE = tl.constexpr(method.DENSITY_BITS), tl.constexpr(128)
_TINY, _RIDGE = tl.constexpr(1e-30), tl.constexpr(0.01)


@triton.jit
def _moments(
    x: tl.tensor,
    strides: tl.tuple,
    head: tl.tensor,
    leading: tl.tensor,
    tokens: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mean and each channel's variance, and the covariance in float16, divided by the largest variance."""
    sample = tl.arange(0, _TILE)
    first = load_tokens(x, strides, head, leading + spread(sample, _TILE, tokens), sample < tokens, DIM, PADDED_DIM)
    sizes = tl.max(magnitude(first.to(tl.float32)), 1)
    usual = (sizes > 0) & (sizes < float("inf"))
    limit = tl.exp2(tl.sum(tl.log2(tl.where(usual, sizes, 1.0))) / tl.maximum(tl.sum(usual.to(tl.float32)), 1.0))
    limit *= _OUTLIER_RATIO

    products, sums = tl.zeros([PADDED_DIM, PADDED_DIM], tl.float32), tl.zeros([PADDED_DIM], tl.float32)
    taken = tl.zeros([_TILE], tl.float32)
    for tile in range(_SAMPLES // _TILE):
        token = leading + spread(sample + tile * _TILE, _SAMPLES, tokens)
        rows = load_tokens(x, strides, head, token, sample < tokens, DIM, PADDED_DIM)
        inlier = tl.max(magnitude(rows.to(tl.float32)), 1) <= limit
        rows = tl.where(inlier[:, None], rows, 0.0).to(rows.dtype)
        products = tl.dot(rows.T, rows, products)
        sums += tl.sum(rows.to(tl.float32), 0)
        taken += inlier.to(tl.float32)
    share = 1.0 / tl.maximum(tl.sum(taken), 1.0)
    mean = sums * share
    covariance = finite_or_zero(products * share - mean[:, None] * mean[None, :])
    channel = tl.arange(0, PADDED_DIM)
    variance = tl.maximum(tl.sum(tl.where(channel[:, None] == channel[None, :], covariance, 0.0), 1), 0.0)
    # A little more on the diagonal keeps it positive definite when it is rounded, whatever its rank.
    covariance = tl.where(channel[:, None] == channel[None, :], variance[None, :] * (1 + _RIDGE), covariance)
    return mean, variance, tl.clamp(covariance / (tl.max(variance) + _TINY), -2.0, 2.0).to(tl.float16)


@triton.jit
def _other_side(covariance: tl.tensor, projection: tl.tensor) -> tl.tensor:
    """Half an iteration: from K's covariance and projection, compute Q's whitened projection, or the reverse."""
    projection = (projection / (tl.max(tl.abs(projection), 0)[None, :] + _TINY)).to(tl.float16)
    result = tl.dot(covariance, projection)
    gram = tl.dot(projection.to(tl.float32).T, result, input_precision="ieee")
    index = tl.arange(0, _RANK)
    floors = 1e-4 * tl.sum(tl.where(index[:, None] == index[None, :], tl.abs(gram), 0.0), 0) + 1e-6
    for j in range(_RANK):  # Gram-Schmidt
        overlaps = tl.sum(tl.where(index[:, None] == j, gram, 0.0), 0)
        pivot, floor = tl.sum(tl.where(index == j, overlaps, 0.0)), tl.sum(tl.where(index == j, floors, 0.0))
        # What is left of a dependent column is rounding. It is damped, and must not be taken out of the later ones.
        shares = tl.where(index > j, overlaps, 0.0) / tl.where(pivot > floor, pivot, float("inf"))
        pivot = tl.maximum(pivot, floor)
        column = tl.sum(tl.where(index[None, :] == j, result, 0.0), 1)
        result = (result - column[:, None] * shares[None, :]) * tl.where(index == j, tl.rsqrt(pivot), 1.0)[None, :]
        gram -= overlaps[:, None] * shares[None, :]
    return finite_or_zero(result)


@triton.jit
def _store_map(
    target: tl.tensor, projection: tl.tensor, mean: tl.tensor, variance: tl.tensor, covariance: tl.tensor
) -> None:
    """Store the projection, then the projected mean, then the factor that gives the features an RMS norm of 1."""
    PADDED_DIM: tl.constexpr = projection.shape[0]
    projection = (projection / (tl.max(tl.abs(projection)) + _TINY)).to(tl.float16)
    size = tl.sum(tl.dot(covariance, projection) * projection.to(tl.float32)) * tl.max(variance)
    index = tl.arange(0, _RANK)
    tl.store(target + tl.arange(0, PADDED_DIM)[:, None] * _RANK + index[None, :], projection.to(tl.float32))
    tl.store(target + PADDED_DIM * _RANK + index, tl.sum(mean[:, None] * projection.to(tl.float32), 0))
    tl.store(target + (PADDED_DIM + 1) * _RANK + index, tl.rsqrt(tl.maximum(size, _TINY)))


@triton.jit(do_not_specialize=["kv_tokens", "pads_queries", "leading", "q_blocks", "k_blocks", "density", "group"])
def _fit(
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    length: "tl.tensor | None",
    counts: tl.tensor,
    maps: tl.tensor,
    moments: tl.tensor,
    kv_tokens: tl.tensor,
    pads_queries: tl.tensor,
    leading: tl.tensor,
    q_blocks: tl.tensor,
    k_blocks: tl.tensor,
    density: tl.tensor,
    group: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    head, channel = tl.program_id(0), tl.arange(0, PADDED_DIM)
    if length is not None:
        kv_tokens = tl.load(length)
    k_blocks = tl.minimum(tl.maximum(kv_tokens - leading, 0) // BLOCK, k_blocks)
    q_blocks = tl.where(pads_queries != 0, k_blocks, q_blocks)
    if head == 0:
        kept = ((2 * k_blocks.to(tl.int64) * density >> _DENSITY_BITS) + 1) // 2
        tl.store(counts, q_blocks)
        tl.store(counts + 1, k_blocks)
        tl.store(counts + 2, tl.minimum(tl.maximum(kept.to(tl.int32), 1), k_blocks))
        tl.store(counts + 3, kv_tokens)

    q_mean, q_variance, q_covariance = _moments(q, q_strides, head, leading, q_blocks * BLOCK, DIM, PADDED_DIM)
    tl.store(moments + head * 3 * PADDED_DIM + channel, q_mean)
    tl.store(moments + (head * 3 + 1) * PADDED_DIM + channel, q_variance)
    k_mean, k_variance, k_covariance = _moments(k, k_strides, head // group, leading, k_blocks * BLOCK, DIM, PADDED_DIM)
    tl.store(moments + (head * 3 + 2) * PADDED_DIM + channel, k_variance)
    for_keys = (channel[:, None] % _RANK == tl.arange(0, _RANK)[None, :]).to(tl.float32)
    for_queries = for_keys
    for _ in range(_FIT_ROUNDS):
        for_queries = _other_side(k_covariance, for_keys)
        for_keys = _other_side(q_covariance, for_queries)
    SIZE: tl.constexpr = (PADDED_DIM + 2) * _RANK
    _store_map(maps + head * SIZE, for_queries, q_mean, q_variance, q_covariance)
    _store_map(maps + (tl.num_programs(0) + head) * SIZE, for_keys, k_mean, k_variance, k_covariance)


@triton.jit(do_not_specialize=["leading", "heads", "group"])
def _project(
    q: tl.tensor,
    q_strides: tl.tuple,
    k: tl.tensor,
    k_strides: tl.tuple,
    counts: tl.tensor,
    maps: tl.tensor,
    features: tl.tensor,
    orders: tl.tensor,
    places: tl.tensor,
    leading: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Write the features of one block's tokens, and their entries in the permutation that the sort starts from."""
    side, head = tl.program_id(1), tl.program_id(0) % heads
    place, ordered = tl.program_id(0) // heads * BLOCK + tl.arange(0, BLOCK), tl.load(counts + side) * BLOCK
    first = (side * heads + head).to(tl.int64) * places
    token = tl.where(place < ordered, place + leading, tl.where(place < ordered + leading, place - ordered, place))
    tl.store(orders + first + place, token)
    tl.store(orders + 2 * heads.to(tl.int64) * places + first + place, token)

    if side == 0:
        rows = load_tokens(q, q_strides, head, place + leading, place < ordered, DIM, PADDED_DIM)
    else:
        rows = load_tokens(k, k_strides, head // group, place + leading, place < ordered, DIM, PADDED_DIM)
    index = tl.arange(0, _RANK)[None, :]
    maps += (side * heads + head) * (PADDED_DIM + 2) * _RANK + index
    projection = tl.load(maps + tl.arange(0, PADDED_DIM)[:, None] * _RANK).to(rows.dtype)
    result = (tl.dot(rows, projection) - tl.load(maps + PADDED_DIM * _RANK)) * tl.load(maps + (PADDED_DIM + 1) * _RANK)
    result = tl.clamp(finite_or_zero(result), -_FEATURE_LIMIT, _FEATURE_LIMIT)
    tl.store(features + (first + place[:, None]) * _RANK + index, result.to(tl.float16))


def project(
    q: Tensor, k: Tensor, length: Tensor | None, sizes: Sizes, arch: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compute features for one item's `[tokens, heads, dim]`. An int32 `length` of keys is valid; `arch` is like 89.

    Returns:
        The features, `[2, heads, places, rank]` by position in the video; two copies of the initial permutations,
        `[2, 2, heads, places]`; the channels' moments; and the `Counts`.
    """
    (q_tokens, heads, dim), (kv_tokens, kv_heads, _) = q.shape, k.shape
    padded_dim, blocks = pad_head_dim(dim), ceil_div(max(q_tokens, kv_tokens), method.BLOCK)
    inputs, places, last = (q, q.stride(), k, k.stride()), blocks * method.BLOCK, (heads // kv_heads, dim, padded_dim)
    counts = q.new_empty(4, dtype=torch.int32)
    maps = q.new_empty((2, heads, padded_dim + 2, method.RANK), dtype=torch.float32)
    moments = maps.new_empty((heads, 3, padded_dim))
    pads_queries = int(q_tokens == kv_tokens)
    stages = 1 if 100 <= arch < 120 else 2  # Triton 3.6 crashes as it pipelines this kernel for sm100
    _fit[(heads,)](
        *inputs,
        length,
        counts,
        maps,
        moments,
        kv_tokens,
        pads_queries,
        *sizes,
        *last,
        num_warps=8,
        num_stages=stages,
        enable_fp_fusion=True,
    )
    features = q.new_empty((2, heads, places, method.RANK), dtype=torch.float16)
    orders = counts.new_empty((2, 2, heads, places))
    _project[heads * blocks, 2](
        *inputs, counts, maps, features, orders, places, sizes.leading, heads, *last, enable_fp_fusion=True
    )
    return features, orders, moments, counts

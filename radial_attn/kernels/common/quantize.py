"""Keys as int8, for the kernels' 8-bit score product. Queries are quantised inside those kernels."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.launch import key_counts

_MEAN_SAMPLES = 512


class Int8Keys(NamedTuple):
    """`keys * scales + mean` is close to K. The last tile is shifted back to end at the last valid key (see `Row`)."""

    keys: Tensor  # int8 [batch, whole tiles of tokens, heads, padded dim]
    scales: Tensor  # float32 [batch, heads, tiles]
    mean: Tensor  # float32 [batch, heads, padded dim]


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """Round values within +-127 to the nearest: adding 1.5 * 2^23 leaves the integer in the float's low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def int8_step(largest: tl.tensor) -> tl.tensor:
    """The quantisation scale for data whose magnitudes reach `largest`. NaN and infinity propagate.

    The epsilon keeps the product of two scales above 0. A zero would turn a masked score of `-inf` into NaN.
    """
    return largest * (1.0 / 127.0) + 1e-15


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """`abs`, with NaN made infinite, since a maximum would skip it and the cast would turn it into a number."""
    return tl.where(x == x, tl.abs(x), float("inf"))


@triton.jit(do_not_specialize=["heads", "tiles"])
def _quantize(
    k: tl.tensor,
    strides: tl.tuple,
    kv_lengths: tl.tensor,
    mean: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    heads: tl.tensor,
    tiles: tl.tensor,
    dim: tl.tensor,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    head, tile, batch = program % heads, program // heads % tiles, program // heads // tiles
    token = tl.minimum(tile * KEYS, tl.load(kv_lengths + batch) - KEYS) + tl.arange(0, KEYS)[:, None]
    channel = tl.arange(0, DIM)[None, :].to(tl.int64)
    own = (token >= tile * KEYS) & (channel < dim)
    x = tl.load(k + batch * strides[0] + token * strides[1] + head * strides[2] + channel * strides[3], mask=own)
    batch_head = batch * heads + head
    x = tl.where(own, x.to(tl.float32) - tl.load(mean + batch_head * DIM + channel), 0.0)
    step = int8_step(tl.max(magnitude(x)))
    tl.store(scales + batch_head * tiles + tile, step)
    target = keys + (batch_head * tiles + tile) * (KEYS * DIM) + tl.arange(0, KEYS)[:, None] * DIM + channel
    tl.store(target, to_int8(x * (1.0 / step)))


def quantize_keys(
    k: Tensor, kv_lengths: Tensor | None, tile: int, padded_dim: int, mean: Tensor | None = None
) -> Int8Keys:
    """Pass `mean` to centre these keys like others that share their softmax, as summaries do."""
    batch, tokens, heads, dim = k.shape
    lengths, tiles = key_counts(kv_lengths, k), triton.cdiv(tokens, tile)
    if mean is None:
        mean = torch.nn.functional.pad(_sampled_mean(k, lengths), (0, padded_dim - dim)).contiguous()
    keys = k.new_empty((batch, heads, tiles * tile, padded_dim), dtype=torch.int8)
    scales = k.new_empty((batch, heads, tiles), dtype=torch.float32)
    _quantize[(batch * heads * tiles,)](
        k,
        k.stride(),
        lengths,
        mean,
        keys,
        scales,
        heads,
        tiles,
        dim,
        tile,
        padded_dim,
        num_warps=8,
        enable_fp_fusion=True,
    )
    return Int8Keys(keys.transpose(1, 2), scales, mean)


def _sampled_mean(k: Tensor, lengths: Tensor) -> Tensor:
    """The mean of evenly spread valid keys. Softmax ignores any shift of K, so a sample serves and saves a pass."""
    token = torch.arange(_MEAN_SAMPLES, device=k.device) * lengths[:, None] // _MEAN_SAMPLES
    sample = k[torch.arange(len(k), device=k.device)[:, None], token]
    return sample.mean(1, dtype=torch.float32).nan_to_num_(0, 0, 0)

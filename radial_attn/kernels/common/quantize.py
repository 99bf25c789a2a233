"""Queries and keys as int8, for the 8-bit score product. Keys have a kernel; the attention kernels do the queries.

Both are first rotated by one Hadamard matrix, as in FlashAttention 3 (arXiv 2407.08608). That leaves their products as
they are, and spreads a large channel over all, where it would otherwise set a scale too coarse for the rest.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.int8_products import operand_key
from radial_attn.kernels.common.launch import key_counts
from radial_attn.kernels.common.statistics import channel_statistics


class Int8Keys(NamedTuple):
    """`keys * scales` is close to `K - mean`, rotated. The last tile ends at the last valid key (see `Row`)."""

    keys: Tensor  # int8 [batch, whole tiles of tokens, heads, padded dim]
    scales: Tensor  # float32 [batch, heads, tiles]
    mean: Tensor  # float32 [batch, heads, padded dim]


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """Round values within +-127 to the nearest: adding 1.5 * 2^23 leaves the integer in the float's low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def int8_step(largest: tl.tensor) -> tl.tensor:
    """The quantisation scale for data whose magnitudes reach `largest`. It is NaN if they are not all finite.

    The epsilon keeps the product of two scales above 0. A zero would turn a masked score of `-inf` into NaN.
    """
    return largest * (1.0 / 127.0) + 1e-15 + largest * 0.0


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """`abs`, with NaN made infinite, since a maximum would skip it and the cast would turn it into a number."""
    return tl.where(x == x, tl.abs(x), float("inf"))


@triton.jit
def _rotate(x: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """The orthonormal Hadamard transform of each row, of up to 128 channels. `channel` holds each column's index.

    The channels first take the signs of the Rudin-Shapiro sequence, or a constant row would become one large channel.
    Pairs are added by `sum`, because that works in any of Gluon's layouts, where `split` does not.
    """
    ROWS: tl.constexpr = x.shape[0]
    DIM: tl.constexpr = x.shape[1]
    parity = channel & (channel >> 1)
    for fold in tl.static_range(3):
        parity ^= parity >> (4 >> fold)
    channel, x = tl.broadcast(channel, tl.where((parity & 1) == 0, x, -x))
    for bit in tl.static_range(7):
        if (1 << bit) < DIM:
            x = x.reshape(ROWS, DIM >> (bit + 1), 2, 1 << bit)
            channel = channel.reshape(x.shape)
            total = tl.sum(x, 2, keep_dims=True)
            x = tl.where((channel & (1 << bit)) == 0, total, total - 2.0 * x)
    return x.reshape(ROWS, DIM) * DIM**-0.5


@triton.jit
def _write_rotation(matrix: tl.tensor, DIM: tl.constexpr) -> None:
    row, channel = tl.program_id(0), tl.arange(0, DIM)[None, :]
    rotated = _rotate((channel == row).to(tl.float32), channel)
    tl.store(matrix + row * DIM + operand_key(channel), tl.where(rotated > 0, 1.0, -1.0))


def rotation_matrix(q: Tensor, dim: int) -> Tensor:
    """The signs of the rotation's matrix, as `[1, dim, 1, dim]`. `in_operand_order` puts its columns in order.

    Each call writes its own, since a copy from the host could queue behind the weights of an offloaded model.
    """
    matrix = q.new_empty((1, dim, 1, dim))
    _write_rotation[(dim,)](matrix, dim, num_warps=1, enable_fp_fusion=True)
    return matrix


@triton.jit
def quantize_queries(q: tl.tensor, channel: tl.tensor, k_mean: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile of Q as int8, each row's scale, and each row's dot product with the mean that was subtracted from K."""
    wide = q.to(tl.float32)
    mean_product = tl.sum(wide * tl.load(k_mean + channel), 1)
    rotated = _rotate(wide, channel)
    step = int8_step(tl.max(tl.abs(rotated), 1))
    return to_int8(rotated * (1.0 / step)[:, None]), step, mean_product


@triton.jit
def load_own_tokens(
    x: tl.tensor,
    strides: tl.tuple,
    kv_lengths: tl.tensor,
    mean: tl.tensor,
    heads: tl.tensor,
    tiles: tl.tensor,
    dim: tl.tensor,
    place: tl.tensor,
    channel: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tile of K or V less the mean, its `batch * heads + head`, and its index among all tiles.

    `place` is a column of the tile's tokens, and `channel` a row. Tokens that belong to the tile before are zeros.
    """
    KEYS: tl.constexpr = place.shape[0]
    program = tl.program_id(0).to(tl.int64)
    head, tile, batch = program % heads, program // heads % tiles, program // heads // tiles
    token = tl.minimum(tile * KEYS, tl.load(kv_lengths + batch) - KEYS) + place
    own = (token >= tile * KEYS) & (channel < dim)
    x += batch * strides[0] + token * strides[1] + head * strides[2] + channel.to(tl.int64) * strides[3]
    batch_head = batch * heads + head
    centred = tl.load(x, mask=own).to(tl.float32) - tl.load(mean + batch_head * channel.shape[1] + channel)
    return tl.where(own, centred, 0.0), batch_head, batch_head * tiles + tile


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
    place, channel = tl.arange(0, KEYS)[:, None], tl.arange(0, DIM)[None, :]
    x, _, tile = load_own_tokens(k, strides, kv_lengths, mean, heads, tiles, dim, place, channel)
    x = _rotate(x, channel)
    step = int8_step(tl.max(magnitude(x)))
    tl.store(scales + tile, step)
    tl.store(keys + tile * (KEYS * DIM) + place * DIM + channel, to_int8(x * (1.0 / step)))


def quantize_keys(
    k: Tensor, kv_lengths: Tensor | None, tile: int, padded_dim: int, mean: Tensor | None = None
) -> Int8Keys:
    """Pass `mean` to centre these keys like others that share their softmax, as summaries do."""
    batch, tokens, heads, dim = k.shape
    lengths, tiles = key_counts(kv_lengths, k), triton.cdiv(tokens, tile)
    if mean is None:
        mean = channel_statistics(k, lengths, padded_dim)[0]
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

"""The product of the softmax's weights and V in int8. Some of this also serves Hopper's, which is in fp8.

A row's weights are rounded against their largest in the *tile*, since against the row's largest a long flat tail would
round to nothing. So each tile has its own integer product, which is scaled as it is added to a float32 sum.

Triton has no unsigned product, so weights from 0 to `PEAK` are stored less 128. The product starts from the tile's
*offsets*, which put back 128 times V's column sums. They also hold `BIAS_BITS`: the product's bits then read as the
float32 `BIAS + product`, which saves converting it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

BIAS = tl.constexpr(1.5 * 2**23)  # from 2^23 to 2^24, the float32 values are the whole numbers
BIAS_BITS = tl.constexpr(0x4B400000)

# A weight over 255 would wrap around. Rounding can make one too large by an amount that grows with the factor from
# products to scores, so within a tile that factor is capped, and the peak leaves room. Where the cap binds, the
# products' own rounding is the larger error.
PEAK, FP8_PEAK = tl.constexpr(248.0), tl.constexpr(448.0)
LARGEST_FACTOR = tl.constexpr(1 / 16)


class Tables(NamedTuple):
    """Pointers to what turns one head's integer products back into numbers."""

    k_scales: tl.tensor  # float32 [tiles]
    v_scales: tl.tensor  # the same, divided by the largest weight
    offsets: tl.tensor  # int32 [tiles, 2 * dim]: each pair of channels stands twice, for the two rows in a thread
    k_mean: tl.tensor  # float32 [dim], as are the next two
    v_mean: tl.tensor
    v_spread: tl.tensor


@triton.jit
def tables_of(arrays: tl.tuple, batch_head: tl.tensor, tiles: tl.tensor, DIM: tl.constexpr) -> Tables:
    tile, channel = batch_head.to(tl.int64) * tiles, batch_head.to(tl.int64) * DIM
    k_scales, v_scales, offsets, k_mean, v_mean, v_spread = arrays
    return Tables(
        k_scales + tile,
        v_scales + tile,
        offsets + tile * 2 * DIM,
        k_mean + channel,
        v_mean + channel,
        v_spread + channel,
    )


@triton.jit
def steps_of(tables: Tables, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scales of a tile of K and of V. The column of -1 that a row without keys has gives ones."""
    exists = column >= 0
    return tl.load(tables.k_scales + column, exists, 1.0), tl.load(tables.v_scales + column, exists, 1.0)


@triton.jit
def tile_weights(qk: tl.tensor, factor: tl.tensor, BIASED: tl.constexpr = False) -> tuple[tl.tensor, tl.tensor]:
    """The weights `exp2(qk * factor)` divided by each row's largest, and the base-2 logarithm of that largest.

    `qk` holds whole numbers, or `-inf` where a key is masked. With `BIASED` they are those of `BIAS + qk`.
    """
    top = tl.max(qk, 1)
    if BIASED:
        qk, top = qk.to(tl.float32, bitcast=True), top.to(tl.float32, bitcast=True)
    else:
        qk, top = qk.to(tl.float32), top.to(tl.float32)
    capped = tl.minimum(factor, LARGEST_FACTOR)
    shift = tl.maximum(top, -BIAS) * capped
    return tl.exp2(qk * capped[:, None] - shift[:, None]), (top - BIAS if BIASED else top) * factor


@triton.jit
def operand_key(place: tl.tensor) -> tl.tensor:
    """The key at each place of a tile of V. In this order, a thread's scores are the weights that it must supply."""
    return (place & ~14) | ((place & 2) << 2) | ((place >> 1) & 6)


@triton.jit
def in_operand_order(p: tl.tensor) -> tl.tensor:
    """A tile's weights in the order of `operand_key`."""
    return p.reshape(p.shape[0], p.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(p.shape)


@triton.jit
def offset_place(channel: tl.tensor) -> tl.tensor:
    """The first of a channel's two places among a tile's offsets."""
    return 2 * channel - (channel & 1)


@triton.jit
def round_weights(p: tl.tensor) -> tl.tensor:
    """Weights from 0 to 1 as the product's int8 operand."""
    return in_operand_order((p * PEAK + (BIAS - 128.0)).to(tl.int32, bitcast=True).to(tl.int8))


@triton.jit
def restore_values(acc: tl.tensor, row_sum: tl.tensor, channel: tl.tensor, tables: Tables) -> tl.tensor:
    """Undo the standardising of V on a weighted sum of it. `row_sum` is a column, and `channel` a row."""
    return acc * tl.load(tables.v_spread + channel) + row_sum * tl.load(tables.v_mean + channel)

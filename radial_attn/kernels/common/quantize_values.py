"""V as int8 or fp8, for the second product in 8 bits (see `int8_products.py`).

Each channel is first standardised, which the attention kernels undo on their output. Then each tile has one scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.int8_products import BIAS_BITS, FP8_PEAK, PEAK, offset_place, operand_key
from radial_attn.kernels.common.launch import key_counts
from radial_attn.kernels.common.quantize import int8_step, load_own_tokens, magnitude, quantize_keys, to_int8
from radial_attn.kernels.common.statistics import channel_statistics


@triton.jit(do_not_specialize=["heads", "tiles"])
def _quantize_values(
    v: tl.tensor,
    strides: tl.tuple,
    kv_lengths: tl.tensor,
    statistics: tl.tuple,
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    heads: tl.tensor,
    tiles: tl.tensor,
    dim: tl.tensor,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    place, channel = tl.arange(0, KEYS)[:, None], tl.arange(0, DIM)[None, :]
    x, batch_head, tile = load_own_tokens(
        v, strides, kv_lengths, statistics[0], heads, tiles, dim, operand_key(place), channel
    )
    x *= 1.0 / tl.load(statistics[1] + batch_head * DIM + channel)
    step = int8_step(tl.max(magnitude(x)))
    if values.dtype.element_ty == tl.int8:
        rounded = to_int8(x * (1.0 / step))
        tl.store(scales + tile, step * (1.0 / PEAK))
        offset = BIAS_BITS + 128 * tl.sum(rounded.to(tl.int32), 0, keep_dims=True)
        tl.store(offsets + tile * 2 * DIM + offset_place(channel) + 2 * tl.arange(0, 2)[:, None], offset)
    else:
        step *= 127.0 / FP8_PEAK
        rounded = (x * (1.0 / step)).to(tl.float8e4nv)
        tl.store(scales + tile, step * (1.0 / FP8_PEAK))
    tl.store(values + tile * (KEYS * DIM) + channel * KEYS + place, rounded)


def quantize_keys_and_values(
    k: Tensor, v: Tensor, kv_lengths: Tensor | None, tile: int, padded_dim: int, dtype: torch.dtype = torch.int8
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """The keys of `Int8Keys`, the values, and the arrays of `Tables` for all batch items and heads.

    The values are `[batch, tiles * padded_dim, heads, tile]`: each tile is transposed, with its keys in the order of
    `operand_key`. Like the keys' last tile, theirs ends at the last valid key. Only int8 values have offsets.
    """
    batch, tokens, heads, dim = v.shape
    lengths, tiles = key_counts(kv_lengths, v), triton.cdiv(tokens, tile)
    keys, k_scales, k_mean = quantize_keys(k, lengths, tile, padded_dim)
    statistics = channel_statistics(v, lengths, padded_dim)
    values = v.new_empty((batch, heads, tiles * padded_dim, tile), dtype=dtype)
    scales = torch.empty_like(k_scales)
    offsets = v.new_empty((*k_scales.shape, 2 * padded_dim), dtype=torch.int32) if dtype == torch.int8 else scales
    _quantize_values[(batch * heads * tiles,)](
        v,
        v.stride(),
        lengths,
        statistics,
        values,
        scales,
        offsets,
        heads,
        tiles,
        dim,
        tile,
        padded_dim,
        num_warps=8,
        enable_fp_fusion=True,
    )
    return keys, values.transpose(1, 2), (k_scales, scales, offsets, k_mean, *statistics)

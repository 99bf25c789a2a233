"""The mean and the spread of each channel of K or V, from a sample of the tokens.

The int8 kernels undo any shift or scale of the channels exactly, so a sample serves and saves a pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SAMPLES, _AT_ONCE = tl.constexpr(512), tl.constexpr(128)
_LEAST_SPREAD = tl.constexpr(1e-36)  # its inverse is finite


@triton.jit
def _sampled_mean(
    x: tl.tensor, stride: tl.tensor, length: tl.tensor, is_channel: tl.tensor, centre: "tl.tensor | None"
) -> tl.tensor:
    """Each channel's mean over evenly spread valid tokens, or its mean distance from `centre`. NaN counts as 0."""
    total = tl.zeros([_AT_ONCE, x.shape[1]], tl.float32)
    for first in range(0, _SAMPLES, _AT_ONCE):
        token = (first + tl.arange(0, _AT_ONCE)[:, None]).to(tl.int64) * length // _SAMPLES
        sample = tl.load(x + token * stride, mask=(token < length) & is_channel, other=0.0).to(tl.float32)
        if centre is not None:
            sample = tl.abs(sample - centre[None, :])
        total += tl.where(tl.abs(sample) < float("inf"), sample * (1.0 / _SAMPLES), 0.0)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["heads"])
def _measure(
    x: tl.tensor,
    strides: tl.tuple,
    kv_lengths: tl.tensor,
    means: tl.tensor,
    spreads: tl.tensor,
    heads: tl.tensor,
    dim: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    program, channel = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    head, batch = program % heads, program // heads
    x += batch * strides[0] + head * strides[2] + channel[None, :].to(tl.int64) * strides[3]
    length, is_channel = tl.load(kv_lengths + batch), channel[None, :] < dim
    mean = _sampled_mean(x, strides[1], length, is_channel, None)
    spread = _sampled_mean(x, strides[1], length, is_channel, mean)
    usual = tl.sum(spread * (1.0 / DIM))  # stands in for a channel that the sample shows as constant
    spread = tl.where(spread > _LEAST_SPREAD, spread, tl.where(usual > _LEAST_SPREAD, usual, 1.0))
    tl.store(means + program * DIM + channel, mean)
    tl.store(spreads + program * DIM + channel, spread)


def channel_statistics(x: Tensor, lengths: Tensor, padded_dim: int) -> tuple[Tensor, Tensor]:
    """The means, and the mean distances from them, as float32 `[batch, heads, padded_dim]`. No spread is 0."""
    batch, _, heads, dim = x.shape
    means, spreads = x.new_empty((2, batch, heads, padded_dim), dtype=torch.float32)
    _measure[(batch * heads,)](
        x, x.stride(), lengths, means, spreads, heads, dim, padded_dim, num_warps=8, enable_fp_fusion=True
    )
    return means, spreads

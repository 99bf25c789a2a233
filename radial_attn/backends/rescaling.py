"""Rescale Q, K and V into the range that SageAttention's float16 arithmetic covers, without a host sync.

SageAttention and SpargeAttn cast V to float16, and some of their kernels sum 64 weighted values in it, so they overflow
from about 1,000 on. They take the mean out of K in its own dtype, and they mask a key with a finite score, which a tiny
softmax scale brings back to nearly zero. Attention is linear in V, and only the product of Q, K and the scale counts,
so moving factors among them avoids all of that.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_KEY_LIMIT = 8.0  # queries that give ordinary scores are then far from both ends of float16's range
_VALUE_LIMIT = 256.0
_TINY = 2.0**-100  # stands in for a largest magnitude of zero


def attend_in_range(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    value_dtype: torch.dtype,
    out: Tensor,
) -> None:
    """Fill `out` through `attend`, which must use a softmax scale of 1.

    `q`, `k`, `v` and `out` are `[batch, tokens, heads, dim]`. `attend` gets contiguous copies that it may overwrite.
    Those and its result are `[batch, heads, tokens, dim]`.
    """
    q, k, v, out = (tensor.transpose(1, 2) for tensor in (q, k, v, out))
    group = q.shape[1] // k.shape[1]
    largest_values = _largest(v)
    key_unit, value_unit = _unit(_largest(k).amax(3, keepdim=True), _KEY_LIMIT), _unit(largest_values, _VALUE_LIMIT)
    result = attend(
        _product(q, key_unit.repeat_interleave(group, 1) * scale, q.dtype),
        _product(k, 1 / key_unit, k.dtype),
        _product(v, 1 / value_unit, value_dtype),
    )
    # A weighted mean lies within its values. Rounded weights can take it a little further, and so out of the dtype.
    bound = (largest_values / value_unit).to(result.dtype).repeat_interleave(group, 1)
    torch.mul(result.clamp_(-bound, bound), value_unit.repeat_interleave(group, 1), out=out)


def _largest(x: Tensor) -> Tensor:
    """The largest magnitude in each channel of each head, as float32."""
    return torch.linalg.vector_norm(x, torch.inf, dim=2, keepdim=True).float()


def _unit(largest: Tensor, limit: float) -> Tensor:
    """The power of two that divides `largest` to between half of `limit` and `limit`. Such a division is exact."""
    largest = largest.clamp(min=_TINY)
    return largest / (torch.frexp(largest).mantissa * limit)


def _product(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous `x * factor`, computed in float32 and stored as `dtype` in one pass."""
    return torch.mul(x, factor, out=x.new_empty(x.shape, dtype=dtype))

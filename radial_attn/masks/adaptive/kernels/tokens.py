"""Helpers with which these kernels gather and sample tokens."""

import triton
import triton.language as tl

from radial_attn.masks.adaptive.kernels import method

BLOCK, RUN, PART = tl.constexpr(method.BLOCK), tl.constexpr(method.RUN), tl.constexpr(method.PART)
RUNS_IN_BLOCK = tl.constexpr(method.BLOCK // method.RUN)
PROBES, PROBE_TILE = tl.constexpr(method.PROBES), tl.constexpr(method.PROBE_TILE)
GAINS = tl.constexpr(len(method.LOG_GAINS))
SKETCH, LEVELS = tl.constexpr(method.SKETCH), tl.constexpr(method.LEVELS)


@triton.jit
def load_tokens(
    x: tl.tensor,
    strides: tl.tuple,
    head: tl.tensor,
    token: tl.tensor,
    valid: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    """The rows `token` of one head of a `[tokens, heads, DIM]` tensor, with zeros where they are not `valid`."""
    channel = tl.arange(0, PADDED_DIM)[None, :]
    x += head.to(tl.int64) * strides[1] + token[:, None].to(tl.int64) * strides[0] + channel.to(tl.int64) * strides[2]
    return tl.load(x, mask=valid[:, None] & (channel < DIM), other=0.0)


@triton.jit
def spread(part: tl.tensor, COUNT: tl.constexpr, among: tl.tensor) -> tl.tensor:
    """Split `range(among)` into `COUNT` equal parts, and sample an index from `part`, as `ops/sampling.py` does."""
    return ((part * 1597 + part * 987 % 1597).to(tl.int64) * among // (COUNT * 1597)).to(tl.int32)


@triton.jit
def finite_or_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)

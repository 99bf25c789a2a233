"""How the portable kernels load and store tiles: by TMA where they can, otherwise through pointers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from radial_attn.kernels.common.launch import suits_tma, tma_geometry
from radial_attn.kernels.configs import portable_config

_LARGEST_SIDE = 256  # of any tile, in tokens or channels


def can_use_tma(arch: int, *tensors: Tensor) -> bool:
    return portable_config(arch).tma and all(map(suits_tma, tensors))


def warps_for(arch: int, height: int) -> int:
    """As few as hold a tile of `height` rows without spilling."""
    return 4 if height < 128 else portable_config(arch).warps


def source(tensor: Tensor, tokens: int, padded_dim: int, use_tma: bool) -> Any:
    """The kernel argument from which `load_tile` reads tiles of `tokens` x `padded_dim`."""
    if use_tma:
        return TensorDescriptor(tensor, *tma_geometry(tensor), [1, 1, tokens, padded_dim])
    return strided(tensor)


def strided(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """A source that is read through pointers. Offsets within a tile are 32-bit, which saves registers."""
    if _LARGEST_SIDE * (tensor.stride(1) + tensor.stride(3)) >= 2**31:
        tensor = tensor.contiguous()
    return tensor, tensor.stride()


class HeadSlice(NamedTuple):
    """One head of one batch item of Q, K or V."""

    source: Any  # a TMA descriptor, or a pointer and its four strides
    batch: tl.tensor
    head: tl.tensor


@triton.jit
def load_tile(
    batch_head: HeadSlice,
    at: tl.tensor,
    tokens: "tl.tensor | None",
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """The tile that starts at token `at`, with zeros outside the tensor. `tokens` is None if it lies inside."""
    if TMA:
        return batch_head.source.load([batch_head.batch, batch_head.head, at, 0]).reshape(TOKENS, PADDED_DIM)
    else:
        base, strides = batch_head.source
        base += batch_head.batch.to(tl.int64) * strides[0] + batch_head.head.to(tl.int64) * strides[2]
        token, channel = tl.arange(0, TOKENS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
        within = token * strides[1] + channel * strides[3]
        inside = channel < DIM
        if tokens is not None:
            inside = inside & (at + token >= 0) & (at + token < tokens)
        return tl.load(base + at.to(tl.int64) * strides[1] + within, mask=inside, other=0)


@triton.jit
def reordered_rows(
    reordering: tl.tuple,
    head: tl.tensor,
    at: tl.tensor,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    OF_OUTPUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the tile of Q or of the output at permuted position `at`, and the mask of the valid ones."""
    AT: tl.constexpr = 5 if OF_OUTPUT else 2
    head, channel = head.to(tl.int64), tl.arange(0, PADDED_DIM)[None, :]
    token = tl.load(reordering[0] + head * reordering[1] + at + tl.arange(0, TOKENS))[:, None]
    x = reordering[AT] + head * reordering[AT + 2] + token.to(tl.int64) * reordering[AT + 1] + channel
    return x, (token < tokens) & (channel < DIM)


@triton.jit
def store_tile(
    target: tl.tensor,
    tile: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Write the rows `token` of one head of a contiguous `[batch, tokens, heads, DIM]` tensor."""
    channel = tl.arange(0, tile.shape[1])[None, :]
    target += ((batch.to(tl.int64) * tokens + token[:, None]) * heads + head) * DIM + channel
    tl.store(target, tile, mask=(token[:, None] < tokens) & (channel < DIM))

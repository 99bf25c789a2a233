"""How the Hopper kernels lay out their tiles, in registers and in memory."""

from functools import cache

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radial_attn.kernels.common.launch import Tiles, suits_tma, tma_geometry

_GLUON_DTYPES = {
    torch.bfloat16: gl.bfloat16,
    torch.float16: gl.float16,
    torch.int8: gl.int8,
    torch.float8_e4m3fn: gl.float8e4nv,
}


@gluon.constexpr_function
def product_layout(columns: int, operand_bits: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operand_bits])


def pad_dim(dim: int) -> int:
    """The width of a tile for this head size. TMA fills the difference with zeros."""
    return 64 if dim <= 64 else 128


def launch_options(tiles: Tiles) -> dict[str, int]:
    groups = tiles.height // 64
    # Registers move from the producer to the consumers after launch. With one warpgroup, two programs fit an SM.
    return {"GROUPS": groups, "num_warps": 4, "maxnreg": 168 if groups == 2 else 128, "enable_fp_fusion": True}


def aligned_like(tensor: Tensor) -> Tensor:
    """An empty tensor of the same shape that is aligned for TMA."""
    dim = tensor.shape[3]
    buffer = tensor.new_empty((*tensor.shape[:3], dim + -dim % 8))
    return buffer[..., :dim] if dim % 8 else buffer


def descriptor(tensor: Tensor, tokens: int, dim: int) -> TensorDescriptor:
    if not suits_tma(tensor):
        tensor = aligned_like(tensor).copy_(tensor)
    return TensorDescriptor(tensor, *tma_geometry(tensor), [1, 1, tokens, dim], _layout(tokens, dim, tensor.dtype))


@cache
def _layout(tokens: int, dim: int, dtype: torch.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for([1, 1, tokens, dim], _GLUON_DTYPES[dtype])

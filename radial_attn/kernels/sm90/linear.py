"""An int8 linear layer's product for Hopper (sm90), with a scale for each token and each output.

With such scales, comfy-kitchen and `torch._int_mm` use Ampere's instructions, which gain little on 16 bits here. Each
SM runs one program, which takes tile after tile of the result. One warp loads the operands by TMA, and each of two
warpgroups multiplies half of the tile's tokens.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radial_attn.kernels.common.gluon import Shared, sync_threads
from radial_attn.kernels.sm90.pipeline import Descriptor, new_barriers, tma_load, tma_store, warp_specialize
from radial_attn.kernels.sm90.tiles import product_layout

_TOKENS, _OUTPUTS, _INPUTS = gl.constexpr(128), gl.constexpr(256), gl.constexpr(128)  # of a tile
_STAGES = gl.constexpr(4)
_BAND = gl.constexpr(16)  # tiles are taken down bands of this many rows, whose tokens then stay in the L2 cache


class _Operands(NamedTuple):
    """A ring buffer of pairs of tiles, with the barriers that say when a stage is full and when it is empty."""

    tokens: Shared
    weight: Shared
    full: Shared
    empty: Shared


class _Sizes(NamedTuple):
    tokens: gl.tensor
    outputs: gl.tensor
    inputs: gl.tensor
    tiles: gl.tensor


@gluon.jit
def _corner(tile: gl.tensor, sizes: _Sizes) -> tuple[gl.tensor, gl.tensor]:
    """A tile's first token and first output."""
    band = _BAND * gl.cdiv(sizes.outputs, _OUTPUTS)
    first = tile // band * _BAND
    height = gl.minimum(gl.cdiv(sizes.tokens, _TOKENS) - first, _BAND)
    return (first + tile % band % height) * _TOKENS, tile % band // height * _OUTPUTS


@gluon.jit
def _producer(tokens: Descriptor, weight: Descriptor, operands: _Operands, sizes: _Sizes) -> None:
    step = 0
    for tile in range(gl.program_id(0), sizes.tiles, gl.num_programs(0)):
        token, output = _corner(tile, sizes)
        for column in range(0, sizes.inputs, _INPUTS):
            stage = step % _STAGES
            mbarrier.wait(operands.empty.index(stage), (step // _STAGES & 1) ^ 1)
            mbarrier.expect(operands.full.index(stage), (_TOKENS + _OUTPUTS) * _INPUTS)
            tma_load(tokens, [token, column], operands.full.index(stage), operands.tokens.index(stage))
            tma_load(weight, [output, column], operands.full.index(stage), operands.weight.index(stage))
            step += 1


@gluon.jit
def _consumer(
    out: Descriptor, staging: Shared, vectors: gl.tuple, operands: _Operands, sizes: _Sizes, GROUP: gl.constexpr
) -> None:
    step = 0
    for tile in range(gl.program_id(0), sizes.tiles, gl.num_programs(0)):
        token, output = _corner(tile, sizes)
        acc = gl.zeros([64, _OUTPUTS], gl.int32, product_layout(128, 8))  # Triton has no int8 instruction 256 wide
        for column in range(0, sizes.inputs, _INPUTS):
            stage = step % _STAGES
            mbarrier.wait(operands.full.index(stage), step // _STAGES & 1)
            own, weight = operands.tokens.index(stage).slice(64 * GROUP, 64), operands.weight.index(stage)
            pending = warpgroup_mma(own, weight.permute((1, 0)), acc, is_async=True)
            acc = warpgroup_mma_wait(1, deps=[pending])  # the product before this one is done, and frees its stage
            mbarrier.arrive(operands.empty.index((step + _STAGES - 1) % _STAGES), pred=column > 0)
            step += 1
        acc = warpgroup_mma_wait(0, deps=[acc])
        mbarrier.arrive(operands.empty.index((step + _STAGES - 1) % _STAGES))
        halves = gl.split(acc.reshape(64, 2, 128).permute(0, 2, 1))  # shared memory has no room for the whole
        for half in gl.static_range(2):
            _store(halves[half], out, staging.index(GROUP), vectors, token + 64 * GROUP, output + 128 * half, sizes)
    tma.store_wait(0)


@gluon.jit
def _store(
    sums: gl.tensor,
    out: Descriptor,
    staging: Shared,
    vectors: gl.tuple,
    token: gl.tensor,
    output: gl.tensor,
    sizes: _Sizes,
) -> None:
    rows = token + gl.arange(0, 64, gl.SliceLayout(1, sums.type.layout))
    columns = output + gl.arange(0, 128, gl.SliceLayout(0, sums.type.layout))
    token_scale = gl.load(vectors[0] + rows, rows < sizes.tokens)[:, None]
    weight_scale = gl.load(vectors[1] + columns, columns < sizes.outputs)[None, :]
    bias = gl.load(vectors[2] + columns, columns < sizes.outputs)[None, :]
    result = sums.to(gl.float32) * token_scale * weight_scale + bias
    tma.store_wait(0)  # the last copy must have left `staging`
    sync_threads()
    staging.store(result.to(out.dtype))
    fence_async_shared()
    sync_threads()
    tma_store(out, [token, output], staging)


@gluon.jit(do_not_specialize=["count"])
def _int8_product(
    tokens: Descriptor,
    weight: Descriptor,
    out: Descriptor,
    token_scales: gl.tensor,
    weight_scales: gl.tensor,
    bias: gl.tensor,
    count: gl.tensor,
    outputs: gl.tensor,
    inputs: gl.tensor,
) -> None:
    sizes = _Sizes(count, outputs, inputs, gl.cdiv(count, _TOKENS) * gl.cdiv(outputs, _OUTPUTS))
    token_tiles = gl.allocate_shared_memory(gl.int8, [_STAGES, _TOKENS, _INPUTS], tokens.layout)
    weight_tiles = gl.allocate_shared_memory(gl.int8, [_STAGES, _OUTPUTS, _INPUTS], weight.layout)
    staging = gl.allocate_shared_memory(out.dtype, [2, 64, 128], out.layout)
    operands = _Operands(token_tiles, weight_tiles, new_barriers(_STAGES, 1), new_barriers(_STAGES, 2))
    consumed = out, staging, (token_scales, weight_scales, bias), operands, sizes
    warp_specialize(_consumer, consumed, _producer, (tokens, weight, operands, sizes), 2)


def int8_product(
    tokens: Tensor, token_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor, *, programs: int
) -> Tensor:
    """`tokens @ weight.T`, scaled, plus `bias`, in the 16-bit dtype of that. `programs` is the GPU's number of SMs.

    Each tensor is contiguous and on a 16-byte boundary, and both sides of the weight are multiples of 16.
    """
    out = bias.new_empty(len(tokens), len(weight))
    _int8_product[(programs,)](
        _descriptor(tokens, _TOKENS.value),
        _descriptor(weight, _OUTPUTS.value),
        _descriptor(out, 64),
        token_scales,
        weight_scales,
        bias,
        len(tokens),
        *weight.shape,
        num_warps=4,
        enable_fp_fusion=True,
    )
    return out


def _descriptor(matrix: Tensor, rows: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [rows, 128], gl.NVMMASharedLayout(128, 8 * matrix.element_size(), 2))

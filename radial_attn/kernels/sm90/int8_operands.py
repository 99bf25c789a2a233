"""What the Hopper forward kernel prepares for its inner loop in 8 bits: its rounded queries, and a few small tables."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from radial_attn.kernels.common.gluon import Shared
from radial_attn.kernels.common.int8_products import Tables, in_operand_order
from radial_attn.kernels.common.quantize import int8_step
from radial_attn.kernels.sm90.pipeline import Descriptor, Pipeline, consumer_release, consumer_wait, new_pipeline
from radial_attn.kernels.sm90.tiles import product_layout


class Int8Operands(NamedTuple):
    """In 16 bits, the kernel is compiled with an empty tuple in its place."""

    tables: Tables
    wide: Pipeline  # tiles in 16 bits: first those of the queries' rotation, and then the summaries' values
    ones: Shared  # in fp8
    v_mean: Shared  # read from global memory, these two would take a register for each address
    v_spread: Shared


@gluon.jit
def new_operands(tables: Tables, rotation: Descriptor, GROUPS: gl.constexpr) -> Int8Operands:
    KEYS: gl.constexpr = rotation.block_shape[2]
    DIM: gl.constexpr = rotation.block_shape[3]
    # Triton 3.6 miscompiles a constant in fp8, so the bits of the ones are written out.
    places = gl.zeros([8, KEYS], gl.int32, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
    ones = gl.inline_asm_elementwise("mov.b32 $0, 0x38383838;", "=r,r,r,r,r", [places], gl.int8, True, 4)
    return Int8Operands(
        tables,
        new_pipeline(rotation, 2, GROUPS),
        gl.allocate_shared_memory(
            gl.float8e4nv, [8, KEYS], gl.NVMMASharedLayout(KEYS, 8), ones.to(gl.float8e4nv, bitcast=True)
        ),
        _in_shared_memory(tables.v_mean, DIM),
        _in_shared_memory(tables.v_spread, DIM),
    )


@gluon.jit
def _in_shared_memory(vector: gl.tensor, DIM: gl.constexpr) -> Shared:
    values = gl.load(vector + gl.arange(0, DIM, gl.BlockedLayout([1], [32], [4], [0])))
    return gl.allocate_shared_memory(gl.float32, [DIM], gl.SwizzledSharedLayout(1, 1, 1, [0]), values)


@gluon.constexpr_function
def rotation_steps(keys: int, dim: int) -> int:
    """The number of tiles that the rotation's matrix takes."""
    return max(1, dim // keys)


@gluon.jit
def round_queries(tile: Shared, wide: Pipeline) -> tuple[gl.tensor, gl.tensor]:
    """The rotated queries as an int8 operand, and each one's scale.

    The matrix units rotate them. Code that runs only once waits for its instructions, so it must be short.
    """
    DIM: gl.constexpr = tile.shape[1]
    STEPS: gl.constexpr = rotation_steps(wide.tiles.shape[3], DIM)
    ROWS: gl.constexpr = DIM // STEPS
    rotated = gl.zeros([64, DIM], gl.float32, product_layout(DIM))
    for i in gl.static_range(STEPS):
        rotated = warpgroup_mma(tile.slice(i * ROWS, ROWS, 1), consumer_wait(wide, i).slice(0, ROWS), rotated)
        consumer_release(wide, i)
    step = int8_step(gl.max(gl.abs(rotated), 1))  # a NaN has spread over its whole row, so the maximum keeps it
    return as_operand(rotated * (1.0 / step)[:, None], "s8"), step * DIM**-0.5


@gluon.jit
def mean_products(tile: Shared, k_mean: gl.tensor) -> gl.tensor:
    """Each query's dot product with the mean that was subtracted from K."""
    DIM: gl.constexpr = tile.shape[1]
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, product_layout(DIM), 2)
    mean = gl.load(k_mean + gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT)))
    return gl.sum(tile.load(LAYOUT).to(gl.float32) * mean[None, :], 1)


@gluon.jit
def as_operand(x: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    """A product, rounded and clamped to bytes of the kind "s8" or "u8", with its columns as `operand_key` has them."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, product_layout(8, 8), 4)
    x = gl.convert_layout(in_operand_order(x), LAYOUT, assert_trivial=True)
    return gl.inline_asm_elementwise(_rounding_four(KIND), "=r,f,f,f,f", [x], gl.int8, True, 4)


@gluon.constexpr_function
def _rounding_four(kind: str) -> str:
    """ptxas makes two instructions of this."""
    return f"""{{
        .reg .b32 a, b, c, d, upper;
        cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
        cvt.pack.sat.{kind}.s32.b32 upper, d, c, 0;
        cvt.pack.sat.{kind}.s32.b32 $0, b, a, upper;
    }}"""

"""Rounding the inputs of a linear layer to 8 bits, in one pass. A program holds whole rows, to find their scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.quantize import int8_step, magnitude, to_int8

_RUNS = tl.constexpr(64)  # of 256 values, in a program that rounds to int8. It takes as many whole rows as fit.


@triton.jit
def _activate(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    if GELU:  # the tanh approximation, written with one exponential
        wide = x.to(tl.float32)
        x = (wide / (1.0 + tl.exp2(wide * (-2.3022082 - 0.10294324 * wide * wide)))).to(x.dtype)
    return x


@triton.jit
def _rotation(GROUP: tl.constexpr) -> tl.tensor:
    """ConvRot's signs for 64 columns. Its matrix is a Kronecker power of a 4 x 4 one with -1 on the antidiagonal."""
    differing = tl.arange(0, 64)[:, None] ^ tl.arange(0, 64)[None, :]
    opposite = differing & (differing >> 1)  # the even bits say which digits in base 4 add up to 3
    sign = tl.where(((opposite ^ (opposite >> 2) ^ (opposite >> 4)) & 1) == 0, 1.0, -1.0)
    return tl.where(differing < GROUP, sign, 0.0)


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.abs(x), tl.abs(y), tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["rows"])
def _round_to_int8(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROW_RUNS: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    """Each run of 256 values is read as four quarters. The matrix units rotate each, and additions then mix them."""
    first, run = tl.program_id(0) * (_RUNS // ROW_RUNS), tl.arange(0, _RUNS)[:, None]
    count = tl.minimum(rows - first, _RUNS // ROW_RUNS)
    row, column = run // ROW_RUNS, run % ROW_RUNS * 256 + tl.arange(0, 64)[None, :]
    start, at, end = first.to(tl.int64) * width, row * width + column, tl.where(row < count, width, 0)
    a = tl.load(inputs + start + at, column < end, 0.0)  # all four are asked for before any is awaited
    b = tl.load(inputs + start + at + 64, column + 64 < end, 0.0)
    c = tl.load(inputs + start + at + 128, column + 128 < end, 0.0)
    d = tl.load(inputs + start + at + 192, column + 192 < end, 0.0)
    rotation = _rotation(GROUP).to(a.dtype)
    a, b = tl.dot(_activate(a, GELU), rotation), tl.dot(_activate(b, GELU), rotation)
    c, d = tl.dot(_activate(c, GELU), rotation), tl.dot(_activate(d, GELU), rotation)
    if GROUP == 256:
        total = a + b + c + d
        a, b, c, d = total - 2.0 * d, total - 2.0 * c, total - 2.0 * b, total - 2.0 * a
    largest = tl.max(magnitude(_larger(_larger(a, b), _larger(c, d))), 1)[:, None]
    own = tl.arange(0, PADDED_ROWS)
    step = int8_step(tl.max(tl.where(row == own[None, :], largest, 0.0), 0))
    tl.store(scales + first + own, step * GROUP**-0.5, own < count)
    factor = tl.max(tl.where(row == own[None, :], 1.0 / step[None, :], 0.0), 1)[:, None]
    tl.store(values + start + at, to_int8(a * factor), column < end)
    tl.store(values + start + at + 64, to_int8(b * factor), column + 64 < end)
    tl.store(values + start + at + 128, to_int8(c * factor), column + 128 < end)
    tl.store(values + start + at + 192, to_int8(d * factor), column + 192 < end)


@triton.jit
def _round_to_fp8(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    largest: tl.tensor | None,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    MOST: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    x = _activate(tl.load(inputs + row * width + column, column < width, 0.0), GELU).to(tl.float32)
    top = tl.max(tl.abs(x)) if largest is None else tl.load(largest).to(tl.float32)
    exponent = tl.div_rn(448.0, top).to(tl.int32, bitcast=True) & 0x7F800000
    factor = tl.minimum(exponent.to(tl.float32, bitcast=True), MOST)
    tl.store(scales + row, tl.div_rn(1.0, factor))
    tl.store(values + row * width + column, (x * factor).to(tl.float8e4nv), column < width)


def round_to_int8(inputs: Tensor, group: int, gelu: bool) -> tuple[Tensor, Tensor]:
    """A contiguous 16-bit matrix as int8, rotated as ConvRot does, and each row's scale. `gelu` is applied first.

    A row may have up to 16,384 values.
    """
    rows, width = inputs.shape
    values, scales = inputs.new_empty(rows, width, dtype=torch.int8), inputs.new_empty(rows, 1, dtype=torch.float32)
    runs = triton.cdiv(width, 256)
    together = _RUNS.value // runs
    padded = triton.next_power_of_2(together)
    _round_to_int8[(triton.cdiv(rows, together),)](
        inputs, values, scales, rows, width, runs, padded, group or 1, gelu, num_warps=4, enable_fp_fusion=True
    )
    return values, scales


def round_to_fp8(inputs: Tensor, gelu: bool, largest: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A contiguous matrix in E4M3, and a power of two as each row's scale. With `largest`, all rows have its scale."""
    rows, width = inputs.shape
    values = inputs.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    scales, padded = inputs.new_empty(rows, 1, dtype=torch.float32), triton.next_power_of_2(width)
    most = 2.0 ** (15 if inputs.dtype == torch.float16 else 60)
    _round_to_fp8[(rows,)](
        inputs, values, scales, largest, width, padded, most, gelu, num_warps=8, enable_fp_fusion=True
    )
    return values, scales

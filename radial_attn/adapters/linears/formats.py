"""`Packed`: a weight in one of ComfyUI's quantised formats."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from radial_attn.backends.machine import why_no_import, working_on
from radial_attn.errors import InputError

VALUE_TYPES = {
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "fp8 E5M2": torch.float8_e5m2,
    "MXFP8": torch.float8_e4m3fn,
    "NVFP4": torch.uint8,  # two values in each byte
}
BLOCK_SIZES = {"MXFP8": 32, "NVFP4": 16}  # how many values of a row share a scale; both axes are padded to that
KITCHEN_FORMATS = ("int8", *BLOCK_SIZES)
SCALE_TILE = 128, 4  # cuBLAS wants block scales "swizzled": in tiles of this many rows and columns
_GROUPS = 256, 64, 16  # a larger group spreads an outlier further, and comfy-kitchen fuses the rotation of 256 alone
_VALUES_AT_ONCE = 2**24  # unpacking a text encoder's whole vocabulary at once would take gigabytes more


@dataclass(frozen=True)
class Packed:
    """A quantised weight, with a row for each output.

    Attributes:
        format: A key of `VALUE_TYPES`, or `"scaled"` for values of 16 bits and more that have a scale.
        values: They may be viewed as any type of their size.
        scale: A factor in float32: one number, or one for each row.
        block_scales: The bytes of a block format's scales, swizzled.
        column_scale: A factor in float32 for each input, as AWQ's smoothing leaves.
        group: ConvRot has rotated each run of this many columns by a Hadamard matrix. It is 0 without a rotation.
    """

    format: str
    values: Tensor
    scale: Tensor
    block_scales: Tensor | None = None
    column_scale: Tensor | None = None
    group: int = 0

    @classmethod
    def of(cls, weight: Tensor, format: str) -> "Packed":
        """Quantise a weight to `"fp8"` or to rotated `"int8"`, with a scale for each row."""
        if format == "fp8":
            return cls(format, *to_fp8(weight, by_row=True))
        from comfy_kitchen import use_backend
        from comfy_kitchen.tensor import TensorWiseINT8Layout

        group = next(size for size in _GROUPS if weight.shape[1] % size == 0)
        with working_on(weight.device), use_backend("eager"):  # rotating in 16 bits would round the weight twice
            values, found = TensorWiseINT8Layout.quantize(
                weight.float(), per_channel=True, convrot=True, convrot_groupsize=group
            )
        return cls(format, values, found.scale, group=group)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the unpacked weight, with any padding."""
        return _unpacked_shape(self.format, self.values)

    def take(self, rows: Tensor) -> "Packed":
        scale, blocks = take_rows(self.scale, rows) if self.scale.dim() else self.scale, self.block_scales
        if blocks is not None:
            from comfy_kitchen import from_blocked, to_blocked

            blocks = to_blocked(take_rows(from_blocked(blocks, *blocks.shape), rows), flatten=False)
        return replace(self, values=take_rows(self.values, rows), scale=scale, block_scales=blocks)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return _unpack(self.format, self.values, self.scale, self.block_scales, self.column_scale, self.group, dtype)


def why_no_library(format: str) -> str | None:
    fault = format in KITCHEN_FORMATS and why_no_import("comfy_kitchen", "pip install comfy-kitchen")
    return f"{format} weights need comfy-kitchen: {fault}" if fault else None


def to_fp8(matrix: Tensor, by_row: bool) -> tuple[Tensor, Tensor]:
    """The values in E4M3, and their scale in float32.

    The scale is a power of two. Applying it is then exact in 16 bits, which saves a pass in float32.
    """
    top = torch.linalg.vector_norm(matrix, math.inf, dim=1 if by_row else None, keepdim=by_row).float()
    most = 15 if matrix.dtype == torch.float16 else 60  # the factor for a row of zeros must be finite
    factor = (torch.finfo(torch.float8_e4m3fn).max / top).log2().floor().clamp(max=most).exp2()
    return (matrix * factor.to(matrix.dtype)).to(torch.float8_e4m3fn), 1 / factor


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, as a view if the rows are consecutive."""
    if (rows.diff() == 1).all():
        return tensor[int(rows[0]) : int(rows[-1]) + 1]
    return tensor.index_select(0, rows)


def row_slices(shape: tuple[int, ...]) -> list[slice]:
    """Pieces in which to unpack a weight. Each starts on a tile of swizzled scales."""
    step = SCALE_TILE[0] * max(1, _VALUES_AT_ONCE // (SCALE_TILE[0] * math.prod(shape[1:])))
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def _unpacked_shape(format: str, values: Tensor) -> tuple[int, ...]:
    return (len(values), 2 * values.shape[1]) if format == "NVFP4" else tuple(values.shape)


# As an operator it is hidden from torch.compile, whose kernels could not read fp8 before sm89.
@torch.library.custom_op("radial_attn::unpack_weight", mutates_args=())
def _unpack(
    format: str,
    values: Tensor,
    scale: Tensor,
    block_scales: Tensor | None,
    column_scale: Tensor | None,
    group: int,
    dtype: torch.dtype,
) -> Tensor:
    if fault := why_no_library(format):
        raise InputError(fault)
    weight = values.new_empty(_unpacked_shape(format, values), dtype=dtype)
    values = values.view(VALUE_TYPES.get(format, values.dtype))
    with working_on(values.device):
        for rows in row_slices(weight.shape):
            blocks = None if block_scales is None else block_scales[rows]
            piece = _in_float32(format, values[rows], scale[rows] if scale.dim() else scale, blocks, group)
            weight[rows] = piece if column_scale is None else piece * column_scale
    return weight


@_unpack.register_fake
def _(format: str, values: Tensor, *others: Any) -> Tensor:
    return values.new_empty(_unpacked_shape(format, values), dtype=others[-1])


def _in_float32(format: str, values: Tensor, scale: Tensor, blocks: Tensor | None, group: int) -> Tensor:
    if blocks is None and not group:
        return values.float() * scale
    import comfy_kitchen

    with comfy_kitchen.use_backend("eager"):  # the one back end that runs on every card and every CUDA
        if blocks is None:
            return torch.ops.comfy_kitchen.dequantize_int8_convrot_weight(values, scale, group)
        if format == "MXFP8":
            return comfy_kitchen.dequantize_mxfp8(values, blocks.view(torch.float8_e8m0fnu), torch.float32)
        return comfy_kitchen.dequantize_nvfp4(values, scale, blocks.view(torch.float8_e4m3fn), torch.float32)

"""`Weight`: one tensor of a file, in the form in which it is stored."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from radial_attn.adapters.linears.formats import BLOCK_SIZES, Packed, row_slices, take_rows
from radial_attn.errors import InputError


class FileFault(Exception):
    """Why a file cannot be used, and the fix. `naming_file` adds the file's name."""


@contextmanager
def naming_file(prefix: str) -> Iterator[None]:
    """Turn a `FileFault` into an `InputError` whose message starts with `prefix`."""
    try:
        yield
    except FileFault as fault:
        raise InputError(f"{prefix}: {fault}") from fault


@dataclass(frozen=True)
class Weight:
    """The data stays memory-mapped until it is unpacked, so checking a large file is quick.

    Attributes:
        stored: The values, or GGUF's blocks as bytes, with one row of bytes for each row of values.
        packed: The values with their scales, if they are in one of ComfyUI's formats.
        gguf_type: The `GGMLQuantizationType` of the blocks.
        rows: The rows of `stored` that make up this weight, in order. None stands for all of them.
        columns: How many columns are not padding. None stands for all of them.
        has_scale: Whether `packed` holds more than a cast of `stored` gives.
        is_full_precision: Whether the file wants it unpacked before it is multiplied.
    """

    stored: Tensor
    packed: Packed | None = None
    gguf_type: Any = None
    rows: Tensor | None = None
    columns: int | None = None
    has_scale: bool = False
    is_full_precision: bool = False

    @property
    def packing(self) -> str | None:
        """`"GGUF"`, a format of `Packed` such as `"fp8"`, or None for 16 bits and more."""
        if self.gguf_type is not None:
            return "GGUF"
        return self.packed.format if self.packed and self.packed.format != "scaled" else None

    @property
    def is_plain(self) -> bool:
        """Whether it needs no dequantisation, only a cast."""
        return not self.has_scale and self.gguf_type is None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.packed.shape if self.packed else tuple(self.stored.shape)
        if self.gguf_type is not None:
            import gguf

            shape = gguf.quant_shape_from_byte_shape(shape, self.gguf_type)
        shape = shape if self.columns is None else (shape[0], self.columns)
        return shape if self.rows is None else (len(self.rows), *shape[1:])

    def take(self, rows: Tensor) -> "Weight":
        """Select rows lazily, without reading any data."""
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def without_padding(self, shape: tuple[int, ...]) -> "Weight":
        """The weight cut to `shape`, if its block format has padded that shape to its own."""
        size = BLOCK_SIZES.get(self.packing or "")
        if not size or self.shape == shape or self.shape != tuple(-(-length // size) * size for length in shape):
            return self
        return replace(self.take(torch.arange(shape[0])), columns=shape[1])

    def gathered(self) -> "Weight":
        """Apply the row selection to the values and their scales, without dequantising."""
        if self.rows is None:
            return self
        packed = self.packed and self.packed.take(self.rows)
        stored = packed.values if packed else take_rows(self.stored, self.rows)
        return replace(self, stored=stored, packed=packed, rows=None)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        whole = self.gathered()
        if whole.is_plain:
            return whole.stored.to(dtype)
        if whole.packed:
            return whole.packed.unpacked(dtype)[..., : self.columns].contiguous()
        from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

        values = torch.empty(whole.shape, dtype=dtype)
        for rows in row_slices(whole.shape) if values.dim() > 1 else [slice(None)]:
            values[rows] = dequantize_gguf_tensor(GGUFParameter(whole.stored[rows], quant_type=self.gguf_type))
        return values

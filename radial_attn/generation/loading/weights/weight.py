"""`Weight`: one tensor of a file, in the form in which it is stored."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from radial_attn.errors import InputError

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_VALUES_AT_ONCE = 2**24  # unpacking a text encoder's whole vocabulary at once would take gigabytes more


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
        scale: A factor for each row of `stored`.
        gguf_type: The `GGMLQuantizationType` of the blocks.
        rows: The rows of `stored` that make up this weight, in order. None stands for all of them.
    """

    stored: Tensor
    scale: Tensor | None = None
    gguf_type: Any = None
    rows: Tensor | None = None

    @property
    def packing(self) -> str | None:
        """`"fp8"`, `"GGUF"`, or None for 16 bits and more."""
        if self.gguf_type is not None:
            return "GGUF"
        return "fp8" if self.stored.dtype in FP8_TYPES else None

    @property
    def is_plain(self) -> bool:
        """Whether it needs no dequantisation, only a cast."""
        return self.scale is None and self.gguf_type is None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.stored.shape)
        if self.gguf_type is not None:
            import gguf

            shape = gguf.quant_shape_from_byte_shape(shape, self.gguf_type)
        return shape if self.rows is None else (len(self.rows), *shape[1:])

    def take(self, rows: Tensor) -> "Weight":
        """Select rows lazily, without reading any data."""
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def gathered(self) -> "Weight":
        """Apply the row selection to `stored` and `scale`, without dequantising."""
        if self.rows is None:
            return self
        scale = None if self.scale is None else take_rows(self.scale, self.rows)
        return Weight(take_rows(self.stored, self.rows), scale, self.gguf_type)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        whole = self.gathered()
        if whole.is_plain:
            return whole.stored.to(dtype)
        values = torch.empty(whole.shape, dtype=dtype)
        step = len(values) if values.dim() == 1 else max(1, _VALUES_AT_ONCE // math.prod(whole.shape[1:]))
        for start in range(0, len(values), step):
            values[start : start + step] = whole._values(slice(start, start + step))
        return values

    def _values(self, rows: slice) -> Tensor:
        if self.scale is not None:
            return self.stored[rows].float() * self.scale[rows]
        from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

        blocks = self.stored if self.stored.dim() == 1 else self.stored[rows]
        return dequantize_gguf_tensor(GGUFParameter(blocks, quant_type=self.gguf_type))


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, as a view if the rows are consecutive."""
    if (rows.diff() == 1).all():
        return tensor[int(rows[0]) : int(rows[-1]) + 1]
    return tensor.index_select(0, rows)

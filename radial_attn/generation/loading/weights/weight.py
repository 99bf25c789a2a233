"""`Weight`: one tensor of a file, in the form in which it is stored."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_VALUES_AT_ONCE = 2**24  # unpacking a text encoder's whole vocabulary at once would take gigabytes more


class FileFault(Exception):
    """Why a file cannot be used, and the fix. Whoever catches it adds the name of the file."""


@dataclass(frozen=True)
class Weight:
    """Its data stays mapped from the file until it is unpacked, so a file can be checked in a moment.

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
        """Whether a cast is all that its values need."""
        return self.scale is None and self.gguf_type is None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.stored.shape)
        if self.gguf_type is not None:
            import gguf

            shape = gguf.quant_shape_from_byte_shape(shape, self.gguf_type)
        return shape if self.rows is None else (len(self.rows), *shape[1:])

    def take(self, rows: Tensor) -> "Weight":
        """These rows of it. Nothing is read yet."""
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def gathered(self) -> "Weight":
        """The same weight with its own rows alone in `stored` and `scale`, still packed."""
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
    """`tensor[rows]`, as a view where the rows follow one another."""
    if (rows.diff() == 1).all():
        return tensor[int(rows[0]) : int(rows[-1]) + 1]
    return tensor.index_select(0, rows)

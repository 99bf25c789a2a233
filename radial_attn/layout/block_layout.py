"""`BlockLayout`: which blocks of the attention matrix are computed."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from radial_attn.errors import InputError, whole_number
from radial_attn.grid import ceil_div

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

MAX_TOKENS = 8_000_000
MAX_KEPT_BLOCKS = 2**28  # 1 GiB of int32 indices
MAX_DENSE_ENTRIES = 2**32

BlockSize = int | tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False, init=False)
class BlockLayout:
    """The kept blocks of a `q_tokens` x `kv_tokens` attention matrix, in compressed sparse rows.

    Block row `r` keeps the block columns `indices[indptr[r]:indptr[r + 1]]`, in rising order. The last row and column
    may be short. With `heads`, the heads' rows follow one another; without, all heads share the rows.

    Both tensors are int32 and stay on the CPU: backends keep their own copy on each device. Do not write to them.

    Raises:
        InputError: The arrays are malformed, or the layout is too large to hold.

    Example:
        >>> layout = BlockLayout.from_dense(torch.ones(4, 4, dtype=torch.bool).tril(), tokens=500)
        >>> layout.density
        0.625
    """

    indptr: Tensor
    indices: Tensor
    q_tokens: int
    kv_tokens: int
    q_block: int
    kv_block: int
    heads: int | None

    def __init__(
        self,
        indptr: Tensor,
        indices: Tensor,
        tokens: int,
        block_size: BlockSize = 128,
        *,
        kv_tokens: int | None = None,
        heads: int | None = None,
    ) -> None:
        q_block, kv_block = block_shape(block_size)
        vars(self).update(
            q_tokens=check_tokens(tokens),
            kv_tokens=check_tokens(tokens if kv_tokens is None else kv_tokens),
            q_block=q_block,
            kv_block=kv_block,
            heads=None if heads is None else whole_number("heads", heads),
        )
        _check_csr(indptr, indices, (self.heads or 1) * self.rows, self.columns)
        with torch.inference_mode(False):  # a layout made while generating must still serve for training
            vars(self).update(
                indptr=indptr.to("cpu", torch.int32, copy=True), indices=indices.to("cpu", torch.int32, copy=True)
            )

    @classmethod
    def from_dense(
        cls, mask: Any, tokens: int | None = None, block_size: BlockSize = 128, *, kv_tokens: int | None = None
    ) -> BlockLayout:
        """Build a layout from a boolean block mask, `[rows, columns]` or `[heads, rows, columns]`.

        `tokens` is the true sequence length, by default whole blocks. Give `kv_tokens` if the keys' length differs.
        """
        mask = torch.as_tensor(mask, device="cpu")
        if mask.dtype != torch.bool or mask.dim() not in (2, 3) or mask.numel() == 0:
            raise InputError(
                "a block mask must be boolean, [rows, columns] or [heads, rows, columns], and not empty; "
                f"got {mask.dtype} {list(mask.shape)}"
            )
        q_block, kv_block = block_shape(block_size)
        rows, columns = mask.shape[-2:]
        if kv_tokens is None:
            kv_tokens = columns * kv_block if tokens is None else tokens
        if tokens is None:
            tokens = rows * q_block
        needed = ceil_div(check_tokens(tokens), q_block), ceil_div(check_tokens(kv_tokens), kv_block)
        if needed != (rows, columns):
            raise InputError(
                f"{tokens} x {kv_tokens} tokens in blocks of {q_block} x {kv_block} need a {needed[0]} x {needed[1]} "
                f"block mask, not {rows} x {columns}; correct the mask, tokens or block_size"
            )
        check_kept_blocks(int(mask.count_nonzero()))
        row, column = mask.reshape(-1, columns).nonzero(as_tuple=True)
        heads = mask.shape[0] if mask.dim() == 3 else None
        indptr = offsets(torch.bincount(row, minlength=(heads or 1) * rows))
        return cls(indptr, column, tokens, block_size, kv_tokens=kv_tokens, heads=heads)

    @classmethod
    def full(cls, tokens: int, block_size: BlockSize = 128, *, kv_tokens: int | None = None) -> BlockLayout:
        """The layout that keeps every block: dense attention."""
        counts = tokens, tokens if kv_tokens is None else kv_tokens
        rows, columns = map(ceil_div, map(check_tokens, counts), block_shape(block_size))
        check_kept_blocks(rows * columns)
        indices = torch.arange(columns, dtype=torch.int32, device="cpu").repeat(rows)
        return cls(torch.arange(rows + 1, device="cpu") * columns, indices, tokens, block_size, kv_tokens=kv_tokens)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> BlockLayout:
        """Read a file that `save` wrote."""
        from radial_attn.layout.file import read_layout

        return read_layout(path, BlockLayout)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the layout as a versioned safetensors file."""
        from radial_attn.layout.file import write_layout

        write_layout(path, self.indptr, self.indices, self._geometry())

    @property
    def tokens(self) -> int:
        """The number of queries, which for self-attention is the sequence length."""
        return self.q_tokens

    @property
    def block_size(self) -> BlockSize:
        """One number for square blocks, otherwise (queries, keys)."""
        return self.q_block if self.q_block == self.kv_block else (self.q_block, self.kv_block)

    @property
    def rows(self) -> int:
        return ceil_div(self.q_tokens, self.q_block)

    @property
    def columns(self) -> int:
        return ceil_div(self.kv_tokens, self.kv_block)

    @property
    def density(self) -> float:
        """The share of blocks that are kept."""
        return self.indices.numel() / ((self.heads or 1) * self.rows * self.columns)

    def to_dense(self) -> Tensor:
        """The boolean block mask: `[rows, columns]`, or `[heads, rows, columns]`."""
        all_rows = (self.heads or 1) * self.rows
        _check_dense(all_rows * self.columns)
        mask = torch.zeros(all_rows, self.columns, dtype=torch.bool, device="cpu")
        step = max(1, 2**22 // self.columns)  # indexing takes 16 bytes an entry, so a few rows go at a time
        for start in range(0, all_rows, step):
            ends = self.indptr[start : start + step + 1]
            mask[start + torch.repeat_interleave(ends.diff()), self.indices[ends[0] : ends[-1]]] = True
        return mask if self.heads is None else mask.unflatten(0, (self.heads, self.rows))

    def to_token_mask(self) -> Tensor:
        """The boolean mask over tokens, for `scaled_dot_product_attention`. Its size is quadratic."""
        _check_dense((self.heads or 1) * self.q_tokens * self.kv_tokens)
        row = torch.arange(self.q_tokens, device="cpu") // self.q_block
        column = torch.arange(self.kv_tokens, device="cpu") // self.kv_block
        return self.to_dense()[..., column][..., row, :]

    def to_bsr(self, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        """Copies of `(indptr, indices)` on `device`: the int32 arrays of the block-sparse-row format."""
        return self.indptr.to(device, copy=True), self.indices.to(device, copy=True)

    def to_block_mask(self, device: torch.device | str = "cpu") -> BlockMask:
        """The same mask for `torch.nn.attention.flex_attention`, compiled or not."""
        from radial_attn.layout.flex import block_mask

        arrays = self.to_dense().to(device), self.to_bsr(device), self.transpose().to_bsr(device)
        return block_mask(*arrays, (self.q_tokens, self.kv_tokens), (self.q_block, self.kv_block))

    def transpose(self) -> BlockLayout:
        """The layout with queries and keys swapped: for each key block, the query blocks that see it."""
        row = self._row_of_entries()
        new_row = row // self.rows * self.columns + self.indices
        return BlockLayout(
            offsets(torch.bincount(new_row, minlength=(self.heads or 1) * self.columns)),
            (row % self.rows)[new_row.argsort(stable=True)],
            self.kv_tokens,
            (self.kv_block, self.q_block),
            kv_tokens=self.q_tokens,
            heads=self.heads,
        )

    def reblock(self, block_size: BlockSize) -> BlockLayout:
        """The layout on another grid, keeping each new block that overlaps a kept one.

        No kept pair of tokens is ever dropped, and none is added when the new sizes divide the old.
        """
        q_block, kv_block = block_shape(block_size)
        layout = self if kv_block == self.kv_block else self._with_kv_block(kv_block)
        return layout if q_block == self.q_block else layout.transpose()._with_kv_block(q_block).transpose()

    def for_arch(self, arch: str) -> BlockLayout:
        """The layout on the tiles that SpargeAttn uses on a GPU architecture such as `"sm89"`."""
        return self.reblock(arch_tile(arch))

    def _with_kv_block(self, block: int) -> BlockLayout:
        columns = ceil_div(self.kv_tokens, block)
        start = self.indices.long() * self.kv_block
        first, last = start // block, ((start + self.kv_block).clamp(max=self.kv_tokens) - 1) // block
        counts = last - first + 1
        check_kept_blocks(int(counts.sum()))
        kept = expand_runs(self._row_of_entries() * columns + first, counts).unique_consecutive()
        indptr = offsets(torch.bincount(kept // columns, minlength=len(self.indptr) - 1))
        return BlockLayout(
            indptr, kept % columns, self.q_tokens, (self.q_block, block), kv_tokens=self.kv_tokens, heads=self.heads
        )

    def _row_of_entries(self) -> Tensor:
        return torch.repeat_interleave(self.indptr.diff().long())

    def _geometry(self) -> dict[str, int | None]:
        return {name: getattr(self, name) for name in ("q_tokens", "kv_tokens", "q_block", "kv_block", "heads")}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, BlockLayout)
            and self._geometry() == other._geometry()
            and torch.equal(self.indptr, other.indptr)
            and torch.equal(self.indices, other.indices)
        )

    def __hash__(self) -> int:
        return hash((*self._geometry().values(), self.indices.numel()))

    def __repr__(self) -> str:
        return (
            f"BlockLayout({self.q_tokens} x {self.kv_tokens} tokens, block_size={self.block_size}, "
            f"heads={self.heads}, density={self.density:.3f})"
        )


def arch_tile(arch: str) -> tuple[int, int]:
    """The (queries, keys) tile of SpargeAttn's mask on an architecture."""
    known = ("sm80", "sm86", "sm87", "sm89", "sm90", "sm100", "sm120", "sm121")
    if arch not in known:
        raise InputError(f"unknown GPU architecture {arch!r}; choose from {', '.join(known)}")
    return (64, 128) if arch == "sm90" else (128, 64)


def offsets(counts: Tensor) -> Tensor:
    """Where each of a series of runs starts, and where the last one ends."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def expand_runs(starts: Tensor, counts: Tensor) -> Tensor:
    """`arange(start, start + count)` for each pair, joined."""
    shift = torch.repeat_interleave(starts - offsets(counts)[:-1], counts)
    return shift + torch.arange(len(shift), device=shift.device)


def check_tokens(tokens: int) -> int:
    tokens = whole_number("tokens", tokens)
    if tokens > MAX_TOKENS:
        raise InputError(f"{tokens:,} tokens is over the limit of {MAX_TOKENS:,}; use fewer or smaller frames")
    return tokens


def check_kept_blocks(blocks: int) -> None:
    if blocks > MAX_KEPT_BLOCKS:
        raise InputError(
            f"the layout is too large to hold: about {blocks:,} kept blocks, over the limit of {MAX_KEPT_BLOCKS:,}; "
            "use fewer or smaller frames, larger blocks or a smaller decay factor"
        )


def _check_dense(entries: int) -> None:
    if entries > MAX_DENSE_ENTRIES:
        raise InputError(f"a dense mask of {entries:,} entries is too large to hold; read indptr and indices instead")


def block_shape(block_size: BlockSize) -> tuple[int, int]:
    if isinstance(block_size, (tuple, list)) and len(block_size) == 2:  # torch 2.8 cannot compile `tuple | list`
        return whole_number("block_size", block_size[0]), whole_number("block_size", block_size[1])
    return (whole_number("block_size", block_size),) * 2


def _check_csr(indptr: Tensor, indices: Tensor, rows: int, columns: int) -> None:
    """Kernels trust these arrays as addresses, so nothing malformed may become a layout."""
    for name, array in (("indptr", indptr), ("indices", indices)):
        if not isinstance(array, Tensor) or array.dim() != 1 or array.dtype not in (torch.int32, torch.int64):
            raise InputError(f"{name} must be a one-dimensional int32 or int64 tensor")
    check_kept_blocks(len(indices))
    indptr, indices = indptr.cpu(), indices.cpu()
    if len(indptr) != rows + 1 or indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
        raise InputError(f"indptr must hold {rows + 1} offsets that rise from 0 to len(indices) = {len(indices)}")
    if len(indices) and (indices.min() < 0 or indices.max() >= columns):
        raise InputError(f"indices must be block columns from 0 to {columns - 1}")
    out_of_order = indices[1:] <= indices[:-1]
    out_of_order[indptr[(indptr > 0) & (indptr < len(indices))] - 1] = False  # indices may drop where a new row starts
    if out_of_order.any():
        raise InputError("indices must rise within each row, with no repeats")

"""`VarlenLayout`: sequences of any lengths, end to end, each with its own blocks and all with one causal rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from radial_attn.layout.block_layout import BlockLayout, check_kept_blocks, expand_runs, offsets

Count = TypeVar("Count", int, Tensor)


class TileRows(NamedTuple):
    """Square tiles aligned to each sequence's start, in compressed sparse rows. Per-head rows are concatenated.

    Attributes:
        row_bounds: The first token of each row of tiles, and then the end of the last.
        column_bounds: The same for the columns.
    """

    indptr: Tensor
    indices: Tensor
    row_bounds: Tensor
    column_bounds: Tensor


@dataclass(frozen=True, eq=False)
class VarlenLayout:
    """Sequence `i` has the queries from `q_offsets[i]` up to the next offset, and likewise the keys.

    The offsets cover all tokens. A sequence's layout is None if it is dense, and `causal` is as in `sparse_attention`.
    """

    q_offsets: Tensor
    kv_offsets: Tensor
    layouts: tuple[BlockLayout | None, ...]
    causal: int | None

    @classmethod
    def of_one(cls, layout: BlockLayout, causal: int) -> "VarlenLayout":
        q_offsets, kv_offsets = torch.tensor([[0, layout.q_tokens], [0, layout.kv_tokens]], device="cpu")
        return cls(q_offsets, kv_offsets, (layout,), causal)

    def sequences(self) -> Iterator[tuple[int, slice, slice]]:
        """The number, the queries and the keys of each sequence that has both."""
        bounds = zip(pairwise(self.q_offsets.tolist()), pairwise(self.kv_offsets.tolist()), strict=True)
        for number, (queries, keys) in enumerate(bounds):
            if queries[0] < queries[1] and keys[0] < keys[1]:
                yield number, slice(*queries), slice(*keys)

    def layout_of(self, number: int) -> BlockLayout:
        """A sequence's layout, which is a full one if it is dense."""
        tokens, kv_tokens = (int(ends[number + 1] - ends[number]) for ends in (self.q_offsets, self.kv_offsets))
        return self.layouts[number] or BlockLayout.full(tokens, kv_tokens=kv_tokens)

    def key_ends(self) -> Tensor:
        """For each query, the token at which the keys that it may see end."""
        sequence = torch.repeat_interleave(self.q_offsets.diff())
        first, end = self.kv_offsets[sequence], self.kv_offsets[sequence + 1]
        if self.causal is None:
            return end
        place = torch.arange(len(sequence), device="cpu") - self.q_offsets[sequence + 1] + end - first
        return (first + chunk_end(place, self.causal)).clamp(first, end)

    def tiles(self, side: int) -> tuple[TileRows, TileRows]:
        """The kept tiles that a query may see, by rows of queries and by rows of keys. `side` divides the blocks."""
        (q_bounds, first_row), (kv_bounds, first_column) = _cut(self.q_offsets, side), _cut(self.kv_offsets, side)
        rows, columns = len(q_bounds) - 1, len(kv_bounds) - 1
        heads = max((layout.heads or 1 for layout in self.layouts if layout), default=1)
        sequence = torch.repeat_interleave(first_row.diff())
        column_end = torch.searchsorted(kv_bounds, self.key_ends()[q_bounds[1:] - 1])

        is_dense = torch.tensor([layout is None for layout in self.layouts], device="cpu")[sequence]
        counts = (column_end - first_column[sequence]) * is_dense
        check_kept_blocks(heads * int(counts.sum()))
        every_head = torch.arange(heads, device="cpu")[:, None]
        parts = [(every_head, torch.repeat_interleave(counts), expand_runs(first_column[sequence], counts))]
        for number, layout in enumerate(self.layouts):
            if layout is not None:
                own_head, row, column = _entries(layout.reblock(side))
                row, column = row + first_row[number], column + first_column[number]
                seen = column < column_end[row]
                parts.append((own_head[seen] if layout.heads == heads else every_head, row[seen], column[seen]))
        head, row, column = torch.cat([torch.stack(torch.broadcast_tensors(*part)).flatten(1) for part in parts], 1)
        return (
            TileRows(*_compressed(head * rows + row, column, heads * rows), q_bounds, kv_bounds),
            TileRows(*_compressed(head * columns + column, row, heads * columns), kv_bounds, q_bounds),
        )


def chunk_end(place: Count, causal: int) -> Count:
    """The end of the causal chunk that contains the key position `place`."""
    return (place // causal + 1) * causal


def split_at_chunks(layout: BlockLayout, causal: int | None) -> tuple[BlockLayout, BlockLayout]:
    """Split a layout into the blocks that causality leaves fully visible, and the rest."""
    head, row, column = _entries(layout)
    is_whole = torch.ones_like(row, dtype=torch.bool)
    if causal is not None:
        seen = chunk_end(row * layout.q_block + layout.kv_tokens - layout.q_tokens, causal)
        is_whole = ((column + 1) * layout.kv_block).clamp(max=layout.kv_tokens) <= seen

    def with_blocks(kept: Tensor) -> BlockLayout:
        indptr = offsets(torch.bincount((head * layout.rows + row)[kept], minlength=len(layout.indptr) - 1))
        sizes = layout.q_tokens, layout.block_size
        return BlockLayout(indptr, column[kept], *sizes, kv_tokens=layout.kv_tokens, heads=layout.heads)

    return with_blocks(is_whole), with_blocks(~is_whole)


def _entries(layout: BlockLayout) -> tuple[Tensor, Tensor, Tensor]:
    """The head, the row and the column of each kept block."""
    row = torch.repeat_interleave(layout.indptr.diff().long())
    return row // layout.rows, row % layout.rows, layout.indices.long()


def _cut(ends: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """The bounds of the sequences' tiles, and the number of each sequence's first tile."""
    counts = (ends.diff() + side - 1) // side
    starts = ends[:-1].repeat_interleave(counts) + side * expand_runs(torch.zeros_like(counts), counts)
    return torch.cat([starts, ends[-1:]]), offsets(counts)


def _compressed(row: Tensor, column: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    return offsets(torch.bincount(row, minlength=rows)), column[row.argsort(stable=True)]

"""Conversion of a block mask to FlexAttention's `BlockMask`."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from radial_attn.grid import ceil_div

_Csr = tuple[Tensor, Tensor]  # `indptr` and `indices`
_Sizes = tuple[int, int]  # along the rows and along the columns


def block_mask(kept: Tensor, by_query: _Csr, by_key: _Csr, tokens: _Sizes, block: _Sizes) -> BlockMask:
    """`kept` is the boolean block mask, `by_query` the same in compressed sparse rows, and `by_key` its transpose."""
    (q_block, kv_block), per_head = block, kept.dim() == 3

    # Uncompiled FlexAttention ignores the block lists and reads only this function.
    def is_kept(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        row, column = query // q_block, key // kv_block
        return kept[head, row, column] if per_head else kept[row, column]

    partial_kv, full_kv = _block_lists(*by_query, tokens, block)
    partial_q, full_q = _block_lists(*by_key, tokens[::-1], block[::-1])
    return BlockMask(tokens, *partial_kv, *full_kv, *partial_q, *full_q, BLOCK_SIZE=block, mask_mod=is_kept)


def _block_lists(indptr: Tensor, indices: Tensor, tokens: _Sizes, block: _Sizes) -> list[tuple[Tensor, Tensor]]:
    """Each row's number of kept columns and those columns, first for the partial blocks and then for the full ones.

    FlexAttention skips `mask_mod` in a full block, so a block that overhangs the end of the sequence is partial.
    """
    rows, columns = map(ceil_div, tokens, block)
    row_of_entry = torch.repeat_interleave(indptr.diff())
    is_full = (row_of_entry % rows < tokens[0] // block[0]) & (indices < tokens[1] // block[1])
    lists = []
    for listed in (~is_full, is_full):
        row = row_of_entry[listed]
        counts = torch.bincount(row, minlength=len(indptr) - 1)
        table, starts = indices.new_zeros(len(counts), columns), counts.cumsum(0) - counts
        table[row, torch.arange(len(row), device=row.device) - starts[row]] = indices[listed]
        lists.append((counts.int().view(1, -1, rows), table.view(1, -1, rows, columns)))
    return lists

"""A `BlockLayout` as FlexAttention's `BlockMask`."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from radial_attn.layout.block_layout import BlockLayout, offsets


def block_mask(layout: BlockLayout, device: torch.device) -> BlockMask:
    kept = layout.to_dense().to(device)
    q_block, kv_block, per_head = layout.q_block, layout.kv_block, layout.heads is not None

    # Uncompiled FlexAttention ignores the block lists and reads only this function.
    def is_kept(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        row, column = query // q_block, key // kv_block
        return kept[head, row, column] if per_head else kept[row, column]

    partial_kv, full_kv = _block_lists(layout, device)
    partial_q, full_q = _block_lists(layout.transpose(), device)
    lengths, size = (layout.q_tokens, layout.kv_tokens), (q_block, kv_block)
    return BlockMask(lengths, *partial_kv, *full_kv, *partial_q, *full_q, BLOCK_SIZE=size, mask_mod=is_kept)


def _block_lists(layout: BlockLayout, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Each row's count of kept columns and those columns, for the partial blocks and for the full ones.

    Full blocks skip the mask's function. Those that hang over the end of the sequence are not full.
    """
    rows, columns = torch.repeat_interleave(layout.indptr.diff().to(device)), layout.indices.to(device)
    is_full = rows % layout.rows < layout.q_tokens // layout.q_block
    is_full &= columns < layout.kv_tokens // layout.kv_block
    lists = []
    for listed in (~is_full, is_full):
        row = rows[listed]
        counts = torch.bincount(row, minlength=len(layout.indptr) - 1)
        table = columns.new_zeros(len(counts), layout.columns)
        table[row, torch.arange(len(row), device=device) - offsets(counts)[row]] = columns[listed]
        lists.append((counts.int().view(1, -1, layout.rows), table.view(1, -1, layout.rows, layout.columns)))
    return lists

"""A `BlockLayout` as FlexAttention's `BlockMask`."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from radial_attn.layout import BlockLayout


def block_mask(layout: BlockLayout, device: torch.device) -> BlockMask:
    kept = layout.to_dense().reshape(-1, layout.rows, layout.columns).to(device)
    q_block, kv_block, per_head = layout.q_block, layout.kv_block, layout.heads is not None

    # Uncompiled FlexAttention ignores the block lists and reads only this function.
    def is_kept(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return kept[head if per_head else 0, query // q_block, key // kv_block]

    # Blocks listed as full skip that function. Those that hang over the end of the sequence are not full.
    whole = torch.zeros_like(kept)
    whole[:, : layout.q_tokens // q_block, : layout.kv_tokens // kv_block] = True
    return BlockMask.from_kv_blocks(
        *_block_lists(kept & ~whole),
        *_block_lists(kept & whole),
        BLOCK_SIZE=(q_block, kv_block),
        mask_mod=is_kept,
        seq_lengths=(layout.q_tokens, layout.kv_tokens),
    )


def _block_lists(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count of set columns, and its columns with the set ones first."""
    columns = mask.to(torch.int8).argsort(dim=-1, descending=True, stable=True)
    return mask.sum(-1, dtype=torch.int32)[None], columns.int()[None]

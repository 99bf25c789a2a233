"""`AdaptiveRule`: how much adaptive attention keeps, and the counts of blocks that follow from that."""

from dataclasses import dataclass

import torch
from torch import Tensor

from radial_attn.grid import ceil_div
from radial_attn.kernels.adaptive.method import BLOCK, POOL_TILE, RUN
from radial_attn.kernels.common.launch import key_counts

DEFAULT_DENSITY = 0.15


@dataclass(frozen=True)
class AdaptiveRule:
    """The arguments of `adaptive_attention` of the same names."""

    density: float
    leading: int = 0
    trailing: int = 0

    def blocks(self, tokens: int) -> int:
        """The blocks that are put in order, in a sequence with no padding."""
        return max(tokens - self.leading - self.trailing, 0) // BLOCK

    def kept(self, blocks: int) -> int:
        return min(max(1, round(self.density * blocks)), blocks)

    def pools(self, kv_tokens: int) -> int:
        """The room for summaries, in whole tiles."""
        return ceil_div(self.blocks(kv_tokens) * BLOCK // RUN, POOL_TILE) * POOL_TILE

    def share_kept(self, q_tokens: int, kv_tokens: int) -> float:
        """The share of all blocks that is exact, those of the leading and trailing tokens included."""
        skipped = self.blocks(q_tokens) * (self.blocks(kv_tokens) - self.kept(self.blocks(kv_tokens)))
        return 1 - skipped / (ceil_div(q_tokens, BLOCK) * ceil_div(kv_tokens, BLOCK))

    def counts(self, q: Tensor, k: Tensor, kv_lengths: Tensor | None) -> Tensor:
        """Each item's `Counts`, on the device. Where Q is as long as K, the queries past a length are padding too."""
        lengths = key_counts(kv_lengths, k)
        k_blocks = ((lengths - self.leading) // BLOCK).clamp_(0, self.blocks(k.shape[1]))
        q_blocks = k_blocks if q.shape[1] == k.shape[1] else torch.full_like(lengths, self.blocks(q.shape[1]))
        kept = (k_blocks.double() * self.density).round_().int().clamp_(min=1).minimum(k_blocks)
        return torch.stack([q_blocks, k_blocks, kept, lengths], dim=1)

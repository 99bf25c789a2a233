"""A mask that hides padding in the text, turned into the lengths that the kernels take."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from radial_attn.grid import TokenGrid

_HIDDEN = -1e4  # an additive mask at or below this leaves a key no weight


@dataclass(frozen=True)
class Padding:
    """An order of the tokens that puts the hidden ones last.

    Attributes:
        grid: The sequence in that order.
        valid: The number of tokens before the hidden ones.
    """

    grid: TokenGrid
    order: Tensor
    valid: int

    @classmethod
    def of(cls, mask: Tensor, grid: TokenGrid) -> "Padding | None":
        """None unless the mask only hides keys, the same for every query and none of the video's."""
        if mask.numel() != grid.tokens or mask.shape[-1] != grid.tokens:
            return None
        row = mask.flatten().cpu()
        seen, hidden = (row, ~row) if row.dtype == torch.bool else (row == 0, row <= _HIDDEN)
        if not (seen | hidden).all() or hidden[grid.video_start : grid.video_end].any():
            return None
        leading = int(seen[: grid.video_start].sum())
        others = grid.tokens - grid.video_tokens - leading
        moved = replace(grid, leading_tokens=leading, text_tokens=others, text_first=False)
        return cls(moved, hidden.int().argsort(stable=True).to(mask.device), int(seen.sum()))

    def lengths(self, q: Tensor) -> Tensor:
        return torch.full(q.shape[:1], self.valid, dtype=torch.int32, device=q.device)

    def restore(self, out: Tensor) -> Tensor:
        return torch.empty_like(out).index_copy_(1, self.order, out)

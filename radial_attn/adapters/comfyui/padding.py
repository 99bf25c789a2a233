"""Converting an attention mask for padded text into the key lengths that the kernels take."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from radial_attn.grid import TokenGrid

_HIDDEN = -1e4  # an additive mask at or below this leaves a key no weight


@dataclass(frozen=True)
class Padding:
    """A permutation of the tokens, `order`, that moves the masked ones to the end.

    Attributes:
        grid: The grid of the permuted sequence.
        valid: The number of unmasked tokens.
    """

    grid: TokenGrid
    order: Tensor
    valid: int

    @classmethod
    def of(cls, mask: Tensor, grid: TokenGrid) -> "Padding | None":
        """The permutation for a key-padding mask. None if the mask varies by query, adds a bias or hides video."""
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

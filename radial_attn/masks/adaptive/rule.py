"""`AdaptiveRule`: how much adaptive attention keeps, and the counts of blocks that follow from that."""

from dataclasses import dataclass

import torch

from radial_attn.grid import TokenGrid, ceil_div
from radial_attn.kernels.common.launch import SUMMARY_TILE
from radial_attn.masks.adaptive.kernels.method import BLOCK, DENSITY_BITS, RUN, Counts, Sizes

DEFAULT_DENSITY = 0.15
# With fewer pairs of a query and a key, a GPU takes about as long to find and check the blocks as to attend densely.
_FEWEST_PAIRS = 14_000**2


@dataclass(frozen=True)
class AdaptiveRule:
    """The arguments of `adaptive_attention` of the same names.

    With a `tolerance`, `density` is the ceiling. `frames` and `tokens_per_frame` are the grid's, or 0 without one.
    """

    density: float
    leading: int = 0
    trailing: int = 0
    tolerance: float | None = None
    frames: int = 0
    tokens_per_frame: int = 0

    @classmethod
    def of(cls, density: float | None, tolerance: float | None, leading: int = 0, trailing: int = 0) -> "AdaptiveRule":
        """With the default for a density that is not given."""
        return cls(density or (DEFAULT_DENSITY if tolerance is None else 1.0), leading, trailing, tolerance)

    def on_grid(self, grid: TokenGrid) -> "AdaptiveRule":
        ends = grid.video_start, grid.tokens - grid.video_end
        sides = (grid.frames, grid.tokens_per_frame) if grid.frames > 1 else (0, 0)  # a radial mask keeps a whole frame
        return AdaptiveRule(self.density, *ends, self.tolerance, *sides)

    def is_dense(self, q_tokens: int, kv_tokens: int) -> bool:
        """Whether every block is kept, whatever the inputs hold."""
        if self.tolerance is None or (self.tolerance == 0 and self.density == 1):
            return self.share_kept(q_tokens, kv_tokens) == 1
        return self.blocks(q_tokens) == 0 or self.blocks(kv_tokens) < 2

    def why_no_gain(self, q_tokens: int, kv_tokens: int, device: torch.device) -> str | None:
        """The reason that a call under a tolerance is too short to beat dense attention, or None."""
        if self.tolerance is None or device.type != "cuda" or q_tokens * kv_tokens >= _FEWEST_PAIRS:
            return None
        return (
            f"the clip is too small to gain: {q_tokens:,} queries on {kv_tokens:,} keys, and a tolerance pays from "
            f"about {round(_FEWEST_PAIRS**0.5):,} of each"
        )

    def blocks(self, tokens: int) -> int:
        """The number of blocks that are sorted by similarity, in a sequence with no padding."""
        return max(tokens - self.leading - self.trailing, 0) // BLOCK

    def kept(self, blocks: int) -> int:
        return min(max(1, ((2 * blocks * self.fixed_density >> DENSITY_BITS) + 1) // 2), blocks)

    def summary_slots(self, kv_tokens: int) -> int:
        """The number of summaries, rounded up to whole tiles."""
        return ceil_div(self.blocks(kv_tokens) * BLOCK // RUN, SUMMARY_TILE) * SUMMARY_TILE

    def share_kept(self, q_tokens: int, kv_tokens: int) -> float:
        """The share of all blocks that is exact, those of the leading and trailing tokens included."""
        skipped = self.blocks(q_tokens) * (self.blocks(kv_tokens) - self.kept(self.blocks(kv_tokens)))
        return 1 - skipped / (ceil_div(q_tokens, BLOCK) * ceil_div(kv_tokens, BLOCK))

    def counts(self, q_tokens: int, kv_tokens: int, length: int) -> Counts:
        """Where Q is as long as K, the queries past the length are padding too."""
        k_blocks = min(max(length - self.leading, 0) // BLOCK, self.blocks(kv_tokens))
        return Counts(
            k_blocks if q_tokens == kv_tokens else self.blocks(q_tokens), k_blocks, self.kept(k_blocks), length
        )

    def sizes(self, q_tokens: int, kv_tokens: int) -> Sizes:
        return Sizes(self.leading, self.blocks(q_tokens), self.blocks(kv_tokens), self.fixed_density)

    @property
    def fixed_density(self) -> int:
        return round(self.density * 2**DENSITY_BITS)

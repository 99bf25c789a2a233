"""`AdaptiveRule`: how much adaptive attention keeps, and the counts of blocks that follow from that."""

from dataclasses import dataclass

from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import SUMMARY_TILE
from radial_attn.masks.adaptive.kernels.method import BLOCK, DENSITY_BITS, RUN, Counts, Sizes

DEFAULT_DENSITY = 0.15


@dataclass(frozen=True)
class AdaptiveRule:
    """The arguments of `adaptive_attention` of the same names."""

    density: float
    leading: int = 0
    trailing: int = 0

    def blocks(self, tokens: int) -> int:
        """The number of blocks that are sorted by similarity, in a sequence with no padding."""
        return max(tokens - self.leading - self.trailing, 0) // BLOCK

    def kept(self, blocks: int) -> int:
        return min(max(1, ((2 * blocks * self._fixed_density >> DENSITY_BITS) + 1) // 2), blocks)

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
        return Sizes(self.leading, self.blocks(q_tokens), self.blocks(kv_tokens), self._fixed_density)

    @property
    def _fixed_density(self) -> int:
        return round(self.density * 2**DENSITY_BITS)

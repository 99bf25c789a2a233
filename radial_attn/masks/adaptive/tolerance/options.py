"""What a head can run under a tolerance: one of `LEVELS` levels, in one of two orders of its tokens.

Sorted by similarity, a level keeps a share of each row's most important blocks. In the video's own order, a level is a
radial mask. Each level contains those below it. An *option* numbers both: the sorted levels, then the radial ones.
"""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from radial_attn.masks.adaptive.kernels.method import BLOCK, LEVELS
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.radial.rule import PATTERNS, BlockGrid, RadialPattern, build_layout

DENSITIES = (0.012, 0.02, 0.03, 0.045, 0.06, 0.08, 0.105, 0.135, 0.17, 0.22, 0.28, 0.36, 0.46, 0.6, 0.78, 1.0)
DENSE = LEVELS - 1

_PUBLISHED = PATTERNS["wan"]
_NARROW = RadialPattern(sink=False, neighbour_window=1e-3, decay_factor=1e-3)
_NARROWER = replace(_NARROW, thinning_width=2**30), _NARROW  # a token's own frame; then its place in other frames too
_WIDER = replace(_PUBLISHED, thinning_width=1), PATTERNS["hunyuan"], RadialPattern(True, 1.0, 2.0, 1)


@functools.lru_cache(maxsize=64)
def sorted_levels(rule: AdaptiveRule) -> tuple[tuple[AdaptiveRule, ...], int]:
    """The rule of each sorted level, and the level of the ceiling, which takes the place of the nearest one."""
    nearest = min(range(DENSE), key=lambda level: abs(math.log(DENSITIES[level] / rule.density)))
    ceiling = DENSE if rule.density == 1 else nearest
    densities = (rule.density if level == ceiling else density for level, density in enumerate(DENSITIES))
    return tuple(replace(rule, density=density) for density in densities), ceiling


def radial_levels(rule: AdaptiveRule, q_tokens: int, kv_tokens: int) -> Tensor | None:
    """For each pair of whole video blocks, the first radial level that keeps it, as int8 on the CPU."""
    if not rule.frames:
        return None
    grid = BlockGrid(rule.frames, rule.tokens_per_frame, 0, BLOCK, False, first_query=kv_tokens - q_tokens)
    return _radial_levels(grid, rule.blocks(q_tokens), rule.blocks(kv_tokens))


@functools.lru_cache(maxsize=16)
def _radial_levels(grid: BlockGrid, rows: int, columns: int) -> Tensor:
    def kept(pattern: RadialPattern) -> Tensor:
        return build_layout(grid, pattern).to_dense()[:rows, :columns]

    published = kept(_PUBLISHED)
    masks = [*(kept(pattern) & published for pattern in _NARROWER), published, *map(kept, _WIDER)]
    levels = torch.full((rows, columns), len(masks), dtype=torch.int8, device="cpu")
    for level in reversed(range(len(masks))):
        levels.masked_fill_(masks[level], level)
    for level in range(len(_NARROWER) + 1, len(masks)):
        if (levels <= level).float().mean() > DENSITIES[-2]:  # it would save too little to be worth any error
            return levels.clamp_(max=level)
    return levels

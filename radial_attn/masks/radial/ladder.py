"""`Ladder`: the radial masks, from the sparsest to dense attention, among which `min_recall` chooses.

Each of those masks is called a rung.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from radial_attn.layout import BlockLayout
from radial_attn.layout.block_layout import check_kept_blocks, check_tokens, offsets
from radial_attn.masks.radial.rule import BlockGrid, RadialPattern, build_layout, estimated_density, ever_sparser

_GROWTH = 1.08  # the least ratio between the densities of two rungs
# Long videos get fewer rungs, so that the sparse ones together store at most this many blocks, or the dense one's.
_BLOCKS = 2**25


@dataclass(frozen=True, eq=False)
class Ladder:
    """`layout` has a head for each of `patterns`, and a last one that keeps every block."""

    patterns: tuple[RadialPattern, ...]
    layout: BlockLayout
    densities: tuple[float, ...]


@functools.lru_cache(maxsize=2)
def radial_ladder(
    frames: int,
    tokens_per_frame: int,
    text_tokens: int,
    patterns: RadialPattern | tuple[RadialPattern, ...],
    block_size: int,
    text_first: bool = False,
    leading_tokens: int = 0,
) -> Ladder:
    """A ladder of sparser and denser variants of one pattern, or, given a tuple, of exactly those patterns."""
    grid = BlockGrid(frames, tokens_per_frame, text_tokens, block_size, text_first, leading_tokens)
    check_tokens(grid.tokens)
    rungs = {p: estimated_density(grid, p) for p in patterns} if isinstance(patterns, tuple) else _rungs(grid, patterns)
    check_kept_blocks(round((1 + sum(rungs.values())) * grid.side**2))
    patterns = patterns if isinstance(patterns, tuple) else tuple(rungs)
    layouts = [*(build_layout(grid, pattern) for pattern in patterns), BlockLayout.full(grid.tokens, block_size)]
    return Ladder(patterns, _stack(layouts), tuple(layout.density for layout in layouts))


def _rungs(grid: BlockGrid, start: RadialPattern) -> dict[RadialPattern, float]:
    """The patterns of a ladder with their densities, which add up to less than `1 / (growth - 1)`."""
    growth = min(max(_GROWTH, 1 + grid.side**2 / _BLOCKS), 2)
    rungs: dict[RadialPattern, float] = {}
    least = 0.0
    for pattern in _ever_denser(grid.frames, grid.frame, grid.block, start):
        density = estimated_density(grid, pattern)
        if density * growth > 1:
            break
        if density >= least:
            rungs[pattern], least = density, density * growth
    return rungs


def _ever_denser(frames: int, frame: int, block: int, pattern: RadialPattern) -> Iterator[RadialPattern]:
    """The pattern's variants, sparsest first: those that `density` tries, then ones that skip fewer frames."""
    for rung in reversed(ever_sparser(frames, frame, block, pattern)):
        next_band = 2 ** frame.bit_length() / 4 * rung.decay_factor / frame  # adjacent frames get no less than this
        widest = replace(rung, neighbour_window=min(1.0, max(rung.neighbour_window, next_band)))
        yield widest
    while widest.thinning_width > 1:
        widest = replace(widest, thinning_width=widest.thinning_width // 2)
        yield widest


def _stack(layouts: list[BlockLayout]) -> BlockLayout:
    check_kept_blocks(sum(len(layout.indices) for layout in layouts))
    indptr = offsets(torch.cat([layout.indptr.diff() for layout in layouts]))
    indices = torch.cat([layout.indices for layout in layouts])
    return BlockLayout(indptr, indices, layouts[0].tokens, layouts[0].block_size, heads=len(layouts))

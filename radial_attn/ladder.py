"""`Ladder`: the radial masks, from the sparsest to dense attention, among which a recall budget chooses."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from radial_attn.layout import BlockLayout, check_kept_blocks, offsets
from radial_attn.mask import RadialPattern, ever_sparser, radial_layout

_GROWTH = 1.08  # the least ratio between the densities of two rungs


@dataclass(frozen=True, eq=False)
class Ladder:
    """`layout` has a head for each of `patterns`, and a last one that keeps every block."""

    patterns: tuple[RadialPattern, ...]
    layout: BlockLayout
    densities: tuple[float, ...]
    sparsest: BlockLayout


@functools.lru_cache(maxsize=2)
def radial_ladder(
    frames: int,
    tokens_per_frame: int,
    text_tokens: int,
    patterns: RadialPattern | tuple[RadialPattern, ...],
    block_size: int,
    text_first: bool = False,
) -> Ladder:
    """The ladder that grows from one pattern, or the one with exactly these patterns."""

    def build(pattern: RadialPattern) -> BlockLayout:
        return radial_layout(frames, tokens_per_frame, text_tokens, pattern, None, block_size, text_first=text_first)

    full = BlockLayout.full(frames * tokens_per_frame + text_tokens, block_size)
    if isinstance(patterns, tuple):
        layouts = [build(pattern) for pattern in patterns]
    else:
        candidates, patterns, layouts = _ever_denser(frames, tokens_per_frame, block_size, patterns), (), []
        for pattern in candidates:
            layout = build(pattern)
            if layout.density * _GROWTH > 1:
                break
            if not layouts or layout.density >= layouts[-1].density * _GROWTH:
                patterns, layouts = (*patterns, pattern), [*layouts, layout]
    layouts.append(full)
    return Ladder(patterns, _stack(layouts), tuple(layout.density for layout in layouts), layouts[0])


def _ever_denser(frames: int, frame: int, block: int, pattern: RadialPattern) -> Iterator[RadialPattern]:
    """The patterns that a density target tries, in reverse, and then ever less thinning."""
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

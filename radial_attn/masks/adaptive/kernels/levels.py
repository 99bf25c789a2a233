"""Pick each head's probes, and find the level at which each key block becomes exact for them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.choice import coarse, row_launch
from radial_attn.masks.adaptive.kernels.method import Ordering
from radial_attn.masks.adaptive.kernels.tokens import BLOCK, LEVELS, PROBE_TILE, PROBES, spread

_DENSITY_BITS, _BY_MISFIT = tl.constexpr(method.DENSITY_BITS), tl.constexpr(method.BY_MISFIT)
_POINTS = tl.constexpr(1 << 24)


class Probes(NamedTuple):
    queries: Tensor  # [heads, probes, padded dim]
    tokens: Tensor  # int64 [heads, probes]
    weights: Tensor  # float32 [heads, probes]: the share of all queries that each stands for
    levels: Tensor  # int8 [heads, probes, columns], in the sorted order
    costs: Tensor  # int32 [options]


@triton.jit
def _find(chances: tl.tensor, count: tl.tensor, point: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """With the first `count` chances laid end to end: the one that `point` falls in, how far into it, and its size."""
    index = tl.arange(0, chances.shape[0])
    found = tl.maximum(tl.minimum(tl.sum((tl.cumsum(chances, 0) <= point).to(tl.int32)), count - 1), 0)
    return found, point - tl.sum(tl.where(index < found, chances, 0.0)), tl.sum(tl.where(index == found, chances, 0.0))


@triton.jit
def _draw(
    misfits: tl.tensor, block_misfits: tl.tensor, q_blocks: tl.tensor, probe: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A probe's position in the sorted order and its weight, as `draw_probes` in `tolerance/plain.py` gives them."""
    part = probe % PROBE_TILE * (PROBES // PROBE_TILE) + probe // PROBE_TILE
    point, row = spread(part, PROBES, _POINTS).to(tl.float32) * (1.0 / _POINTS), tl.arange(0, ROWS)
    sums, even = tl.load(block_misfits + row, mask=row < q_blocks, other=0.0), 1.0 / (tl.maximum(q_blocks, 1) * BLOCK)
    unit = (1.0 / tl.maximum(tl.sum(sums), 1e-30)) * _BY_MISFIT
    block, point, _size = _find(sums * unit + even * ((1 - _BY_MISFIT) * BLOCK), q_blocks, point)
    own = tl.load(misfits + block * BLOCK + tl.arange(0, BLOCK), mask=q_blocks > 0, other=0.0)
    place, point, chance = _find(own * unit + even * (1 - _BY_MISFIT), BLOCK, point)
    return block * BLOCK + place, even / (chance * PROBES)


@triton.jit(do_not_specialize=["rows"])
def _levels(
    q: tl.tensor,
    q_strides: tl.tuple,
    order: tl.tensor,
    misfits: tl.tensor,
    block_misfits: tl.tensor,
    importance: tl.tensor,
    counts: tl.tensor,
    densities: tl.tensor,
    radial_costs: tl.tensor,
    queries: tl.tensor,
    tokens: tl.tensor,
    weights: tl.tensor,
    levels: tl.tensor,
    costs: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head, q_blocks, k_blocks = tl.program_id(1).to(tl.int64), tl.load(counts), tl.load(counts + 1)
    probe, first = head * PROBES + tl.program_id(0), head * places
    place, weight = _draw(misfits + first, block_misfits + first // BLOCK, q_blocks, tl.program_id(0), ROWS)
    token, channel = tl.load(order + first + place).to(tl.int64), tl.arange(0, PADDED_DIM)
    q += head * q_strides[1] + token * q_strides[0] + channel.to(tl.int64) * q_strides[2]
    tl.store(queries + probe * PADDED_DIM + channel, tl.load(q, mask=channel < DIM, other=0.0))
    tl.store(tokens + probe, token)
    tl.store(weights + probe, tl.where(q_blocks > 0, weight, 0.0))

    level = tl.arange(0, LEVELS)
    kept = (((2 * k_blocks.to(tl.int64) * tl.load(densities + level) >> _DENSITY_BITS) + 1) // 2).to(tl.int32)
    kept = tl.minimum(tl.maximum(kept, 1), k_blocks)
    if probe == 0:
        tl.store(costs + level, kept * q_blocks)
        tl.store(costs + LEVELS + level, tl.load(radial_costs + level))

    # The column in the low bits breaks ties as the choice of blocks does.
    column = tl.arange(0, COLUMNS)
    own = tl.load(importance + (head * rows + place // BLOCK) * columns + column, mask=column < k_blocks, other=0.0)
    key = tl.where(column < k_blocks, coarse(own), -(1 << 17)).to(tl.int32 if COLUMNS <= 1 << 14 else tl.int64)
    key = key * COLUMNS + (COLUMNS - 1 - column)
    ranked, first_level = tl.sort(key, descending=True), tl.zeros([COLUMNS], tl.int32)
    for turn in range(LEVELS - 1):
        last = tl.sum(tl.where(level == turn, kept, 0)) - 1
        first_level += (key < tl.sum(tl.where(column == last, ranked, 0))).to(tl.int32)
    tl.store(levels + probe * columns + column, first_level.to(tl.int8), mask=column < columns)


def pick_probes(q: Tensor, ordering: Ordering, importance: Tensor, densities: Tensor, radial_costs: Tensor) -> Probes:
    """`q` is `[tokens, heads, dim]`. `densities` has each sorted level's, in fixed point."""
    (heads, rows, columns), padded_dim = importance.shape, ordering.q_means.shape[2]
    probes = Probes(
        q.new_empty((heads, method.PROBES, padded_dim)),
        q.new_empty((heads, method.PROBES), dtype=torch.int64),
        importance.new_empty((heads, method.PROBES)),
        q.new_empty((heads, method.PROBES, columns), dtype=torch.int8),
        q.new_empty(2 * method.LEVELS, dtype=torch.int32),
    )
    inputs = q, q.stride(), ordering.queries, ordering.misfits, ordering.block_misfits, importance, ordering.counts
    sizes = ordering.queries.stride(0), rows, columns, q.shape[2], padded_dim, max(64, triton.next_power_of_2(rows))
    _levels[method.PROBES, heads](
        *inputs, densities, radial_costs, *probes, *sizes, **row_launch(importance), enable_fp_fusion=True
    )
    return probes

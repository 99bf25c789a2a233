"""Find the heads for which the radial masks are worth probing, since that takes another pass over K and V.

A head passes if some radial level leaves out clearly less of its attention's weight than a sorted level that costs no
more. The radial level's share is estimated from one tile of probes and a sample of the key blocks.
"""

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.rows import LOG2_E
from radial_attn.masks.adaptive.kernels.errors import Findings
from radial_attn.masks.adaptive.kernels.levels import Probes
from radial_attn.masks.adaptive.kernels.probes import load_rows
from radial_attn.masks.adaptive.kernels.tokens import (
    BLOCK,
    LEVELS,
    PROBE_TILE,
    PROBES,
    finite_or_zero,
    load_tokens,
    spread,
)

_SAMPLES = tl.constexpr(24)
_LEAD, _NEGLIGIBLE = tl.constexpr(0.75), tl.constexpr(1e-4)


@triton.jit(do_not_specialize=["leading", "q_blocks", "k_blocks", "group"])
def _screen(
    queries: tl.tensor,
    tokens: tl.tensor,
    weights: tl.tensor,
    costs: tl.tensor,
    log_totals: tl.tensor,
    missed: tl.tensor,
    k: tl.tensor,
    k_strides: tl.tuple,
    radial_levels: tl.tensor,
    counts: tl.tensor,
    wanted: tl.tensor,
    scale: tl.tensor,
    leading: tl.tensor,
    q_blocks: tl.tensor,
    k_blocks: tl.tensor,
    group: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    head, level = tl.program_id(0), tl.arange(0, LEVELS)
    if (tl.load(counts) != q_blocks) | (tl.load(counts + 1) != k_blocks):  # padding within the video leaves no grid
        tl.store(wanted + head, 0)
        return
    probe, factor = head * PROBES + tl.arange(0, PROBE_TILE), tl.full([], scale, tl.float32) * LOG2_E
    q, log_total = load_rows(queries, head * PROBES, PROBE_TILE, PADDED_DIM), tl.load(log_totals + probe)
    radial_levels += (tl.load(tokens + probe) - leading) // BLOCK * k_blocks
    samples, outside = tl.minimum(k_blocks, _SAMPLES), tl.zeros([PROBE_TILE, LEVELS], tl.float32)
    for sample in range(samples):
        column = tl.where(k_blocks > _SAMPLES, spread(tl.cast(sample, tl.int32), _SAMPLES, k_blocks), sample)
        token = leading + column * BLOCK + tl.arange(0, BLOCK)
        keys = load_tokens(k, k_strides, head // group, token, token >= 0, DIM, PADDED_DIM)
        share = finite_or_zero(tl.sum(tl.exp2(tl.dot(q, keys.T) * factor - log_total[:, None]), 1))
        outside += tl.where(tl.load(radial_levels + column)[:, None] > level[None, :], share[:, None], 0.0)

    weight = tl.load(weights + probe)[:, None]
    weight /= tl.sum(weight)
    radial_missed, radial_costs = tl.sum(outside * weight, 0) * k_blocks / samples, tl.load(costs + LEVELS + level)
    sorted_missed = tl.sum(finite_or_zero(load_rows(missed, head * PROBES, PROBE_TILE, LEVELS)) * weight, 0)
    is_rival = tl.load(costs + level)[None, :] <= radial_costs[:, None]
    rival_missed = tl.min(tl.where(is_rival, sorted_missed[None, :], 1.0), 1)
    tl.store(wanted + head, tl.max((radial_missed + _NEGLIGIBLE < rival_missed * _LEAD).to(tl.int32)))


def screen(
    probes: Probes, found: Findings, k: Tensor, radial_levels: Tensor, leading: int, counts: Tensor, scale: float
) -> Tensor:
    """Int32 `[heads]`, 1 for a head that passes. `found` is of the sorted order."""
    (heads, _, padded_dim), wanted = probes.queries.shape, counts.new_empty(len(probes.tokens))
    inputs = (
        probes.queries,
        probes.tokens,
        probes.weights,
        probes.costs,
        found.log_totals,
        found.missed,
        k,
        k.stride(),
        radial_levels,
    )
    sizes = leading, *radial_levels.shape, heads // k.shape[1], k.shape[2], padded_dim
    _screen[(heads,)](*inputs, counts, wanted, scale, *sizes, num_stages=2, enable_fp_fusion=True)
    return wanted

"""Sum each probe's pieces into its output at every level, and measure how far each lies from the dense one."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.levels import Probes
from radial_attn.masks.adaptive.kernels.probes import Pieces
from radial_attn.masks.adaptive.kernels.tokens import BLOCK, GAINS, LEVELS, PROBE_TILE, PROBES, RUNS_IN_BLOCK, SKETCH

_TILE = 32  # blocks


class Findings(NamedTuple):
    """Float32, for one order."""

    norms: Tensor  # [heads, probes]: the dense output's squared norm times the probe's weight, or 0 if it is not finite
    dense: Tensor  # [heads, probes, sketch]
    log_totals: Tensor  # [heads, probes]: the log-sum-exp of all scores, in base 2
    missed: Tensor  # [heads, probes, levels]: the share of the weight that lies outside the exact blocks


@triton.jit(do_not_specialize=["is_radial", "leading"])
def _errors(
    block_logs: tl.tensor,
    block_outputs: tl.tensor,
    run_logs: tl.tensor,
    run_values: tl.tensor,
    moves: tl.tensor,
    tokens: tl.tensor,
    probe_weights: tl.tensor,
    levels: tl.tensor,
    counts: tl.tensor,
    log_gains: tl.tensor,
    wanted: tl.tensor,
    is_radial: tl.tensor,
    leading: tl.tensor,
    errors: tl.tensor,
    norms: tl.tensor,
    dense_outputs: tl.tensor,
    log_totals: tl.tensor,
    missed: tl.tensor,
    columns: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    head, level, direction = tl.program_id(1).to(tl.int64), tl.arange(0, LEVELS), tl.arange(0, SKETCH)
    probe, k_blocks, valid = head * PROBES + tl.program_id(0), tl.load(counts + 1), tl.cdiv(tl.load(counts + 3), BLOCK)
    errors += (probe * LEVELS + level[:, None]) * GAINS + tl.arange(0, GAINS)[None, :]
    if tl.load(wanted + head) == 0:
        return
    block_logs, block_outputs = block_logs + probe * columns, block_outputs + probe * columns * SKETCH
    run_logs += probe * columns * RUNS_IN_BLOCK
    run_values += probe // PROBE_TILE * columns * RUNS_IN_BLOCK * SKETCH
    levels += tl.where(is_radial != 0, (tl.load(tokens + probe) - leading) // BLOCK * k_blocks, probe * columns)

    largest = tl.full([], -1e38, tl.float32)
    for tile in range(tl.cdiv(valid, 16 * TILE)):
        wide = tile * 16 * TILE + tl.arange(0, 16 * TILE)
        largest = tl.maximum(largest, tl.max(tl.load(block_logs + wide, mask=wide < valid, other=-1e38)))

    # A product with the levels' masks sums the exact blocks of every level at once, and likewise the summaries.
    kept_sum, far_sum = tl.zeros([LEVELS, SKETCH], tl.float32), tl.zeros([LEVELS, SKETCH], tl.float32)
    kept_weight, far_weight = tl.zeros([LEVELS, SKETCH], tl.float32), tl.zeros([LEVELS, SKETCH], tl.float32)
    for tile in range(tl.cdiv(valid, TILE)):
        column = tile * TILE + tl.arange(0, TILE)
        is_valid, is_video = column[:, None] < valid, column[:, None] < k_blocks
        is_kept = tl.load(levels + column, mask=column < k_blocks, other=0)[None, :] <= level[:, None]
        is_kept, is_far = tl.where(is_kept, 1.0, 0.0), tl.where(is_kept, 0.0, 1.0)
        weights = tl.exp2(tl.load(block_logs + column[:, None], mask=is_valid, other=float("-inf")) - largest)
        outputs = tl.load(block_outputs + column[:, None] * SKETCH + direction[None, :], mask=is_valid, other=0.0)
        kept_sum = tl.dot(is_kept, weights * outputs.to(tl.float32), kept_sum)
        kept_weight = tl.dot(is_kept, weights.broadcast_to(TILE, SKETCH), kept_weight)
        sums, weights = tl.zeros([TILE, SKETCH], tl.float32), tl.zeros([TILE, 1], tl.float32)
        for part in tl.static_range(RUNS_IN_BLOCK):
            run = column[:, None] * RUNS_IN_BLOCK + part
            own = tl.exp2(tl.load(run_logs + run, mask=is_video, other=float("-inf")) - largest)
            sums += own * tl.load(run_values + run * SKETCH + direction[None, :], mask=is_video, other=0.0).to(
                tl.float32
            )
            weights += own
        far_sum = tl.dot(is_far, sums, far_sum)
        far_weight = tl.dot(is_far, weights.broadcast_to(TILE, SKETCH), far_weight)

    is_dense = level[:, None] == LEVELS - 1
    total = tl.max(kept_weight)
    dense = tl.sum(tl.where(is_dense, kept_sum, 0.0), 0) / total
    norm = tl.sum(dense * dense)
    weight = tl.load(probe_weights + probe)
    is_finite = tl.sum((tl.abs(dense) < float("inf")).to(tl.int32)) == SKETCH
    # With a gain g, the output misses by (near + g * beyond) / (kept_share + g * far_share).
    unit = 1.0 / (kept_weight + far_weight)
    near = (kept_sum - dense[None, :] * kept_weight) * unit
    beyond = (far_sum + (tl.load(moves + probe * SKETCH + direction) - dense)[None, :] * far_weight) * unit
    gain = tl.exp2(tl.load(log_gains + tl.arange(0, GAINS)))[None, :]
    error = tl.sum(near * near, 1)[:, None] + gain * (2 * tl.sum(near * beyond, 1)[:, None])
    error += gain * gain * tl.sum(beyond * beyond, 1)[:, None]
    shares = tl.max(kept_weight * unit, 1)[:, None] + gain * tl.max(far_weight * unit, 1)[:, None]
    error = tl.abs(error) / (shares * shares)
    # Where both weights underflow, the level has missed all that this query attends to.
    error = tl.where(error < float("inf"), error, 4 * norm)
    error = tl.where(is_finite, error * weight, float("inf"))
    tl.store(errors, tl.where(is_dense, 0.0, tl.where(weight > 0, error, 0.0)))
    tl.store(norms + probe, tl.where(is_finite, norm * weight, 0.0))
    tl.store(dense_outputs + probe * SKETCH + direction, dense)
    tl.store(log_totals + probe, largest + tl.log2(total))
    tl.store(missed + probe * LEVELS + level, 1.0 - tl.max(kept_weight, 1) / total)


def measure(
    pieces: Pieces,
    probes: Probes,
    counts: Tensor,
    log_gains: Tensor,
    wanted: Tensor,
    errors: Tensor,
    radial_levels: Tensor | None = None,
    leading: int = 0,
) -> Findings:
    """For the sorted order, or with `radial_levels` for the video's own. It passes over heads that are not `wanted`.

    `errors`, which is `[heads, probes, levels, gains]`, gets each squared error times the probe's weight. If the dense
    output is not finite, that is infinity at every level but the dense one.
    """
    heads, count, columns = probes.levels.shape
    found = Findings(
        *(errors.new_empty((heads, count, *more)) for more in ((), (method.SKETCH,), (), (method.LEVELS,)))
    )
    levels, is_radial = (probes.levels, 0) if radial_levels is None else (radial_levels, 1)
    inputs = *pieces, probes.tokens, probes.weights, levels, counts, log_gains, wanted, is_radial, leading
    _errors[count, heads](*inputs, errors, *found, columns, _TILE, num_warps=1, num_stages=3, enable_fp_fusion=True)
    return found

"""Fit the summaries' `Slope`: the mean covariance of keys and values within a run.

A summary is exact for the mean query. Any other query weights the run's keys differently, and to first order the
weighted mean of the values changes by this matrix times the difference between the two queries.
"""

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.launch import Slope
from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.summaries import Runs
from radial_attn.masks.adaptive.kernels.tokens import BLOCK, RUN, finite_or_zero, spread

_SAMPLES = tl.constexpr(method.SLOPE_RUNS)
_PIECES = tl.constexpr(method.SLOPE_PIECES)
_LOG_NO_SPREAD = tl.constexpr(method.LOG_NO_SPREAD)


@triton.jit(do_not_specialize=["heads"])
def _covariances(
    kv: tl.tensor,
    vectors: tl.tensor,
    numbers: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    sums: tl.tensor,
    heads: tl.tensor,
    keys: tl.tensor,
    runs: tl.tensor,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Each run's values are divided by their standard deviation, so that no outlier dominates the slope."""
    head, piece, channel = (
        (tl.program_id(0) // _PIECES).to(tl.int64),
        tl.program_id(0) % _PIECES,
        tl.arange(0, PADDED_DIM),
    )
    valid_runs, member = tl.load(counts + 1) * (BLOCK // RUN), tl.arange(0, RUN)
    within = member[:, None] * PADDED_DIM + channel[None, :]
    total = tl.zeros([PADDED_DIM, PADDED_DIM], tl.float32)
    for turn in tl.range(tl.cdiv(tl.minimum(valid_runs, _SAMPLES) - piece, _PIECES), num_stages=3):
        sample = piece + turn * _PIECES
        run = tl.where(valid_runs > _SAMPLES, spread(sample, _SAMPLES, valid_runs), sample)
        k = tl.load(kv + (head * keys + run * RUN) * PADDED_DIM + within)
        v = tl.load(kv + ((heads + head) * keys + run * RUN) * PADDED_DIM + within)
        key = tl.load(vectors + (head * runs + run) * PADDED_DIM + channel)
        value = tl.load(vectors + ((heads + head) * runs + run) * PADDED_DIM + channel)
        weights = tl.load(shares + (head * runs + run) * RUN + member).to(tl.float32)
        unit = tl.exp2(-tl.load(numbers + (head * 3 + 2) * runs + run))
        weighted = ((k.to(tl.float32) - key.to(tl.float32)[None, :]) * weights[:, None]).to(k.dtype)
        total = tl.dot(weighted.T, ((v.to(tl.float32) - value.to(tl.float32)[None, :]) * unit).to(k.dtype), total)
    tl.store(sums + ((head * _PIECES + piece) * PADDED_DIM + channel[:, None]) * PADDED_DIM + channel[None, :], total)


@triton.jit
def _finish(
    sums: tl.tensor,
    numbers: tl.tensor,
    moments: tl.tensor,
    counts: tl.tensor,
    matrix: tl.tensor,
    offset: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    runs: tl.tensor,
    PADDED_DIM: tl.constexpr,
) -> None:
    """A program finishes 16 columns of one head's matrix."""
    head, valid_runs = tl.program_id(0), tl.load(counts + 1) * (BLOCK // RUN)
    row, column = tl.arange(0, PADDED_DIM), tl.program_id(1) * 16 + tl.arange(0, 16)
    within = row[:, None] * PADDED_DIM + column[None, :]
    total = tl.zeros([PADDED_DIM, 16], tl.float32)
    for piece in tl.static_range(_PIECES):
        total += tl.load(sums + (head * _PIECES + piece) * PADDED_DIM * PADDED_DIM + within)
    samples = tl.minimum(tl.maximum(valid_runs, 1), _SAMPLES)
    rounded = finite_or_zero((total * scale / samples).to(matrix.dtype.element_ty).to(tl.float32))
    tl.store(matrix + head * PADDED_DIM * PADDED_DIM + within, rounded)
    q_mean = tl.load(moments + head * 3 * PADDED_DIM + row)
    tl.store(offset + head * PADDED_DIM + column, tl.sum(q_mean[:, None] * rounded, 0))

    run = spread(tl.arange(0, _SAMPLES), _SAMPLES, valid_runs)
    log_spreads = tl.load(numbers + (head * 3 + 2) * runs + run)
    varies = (log_spreads > _LOG_NO_SPREAD) & (log_spreads < float("inf"))
    count = tl.sum(varies.to(tl.float32))
    usual = tl.exp2(tl.sum(tl.where(varies, log_spreads, 0.0)) / tl.maximum(count, 1.0))
    tl.store(size + head, tl.where(count > 0, usual, 0.0), mask=tl.program_id(1) == 0)


def fit_slope(runs: Runs, moments: Tensor, counts: Tensor, scale: float) -> Slope:
    _, heads, keys, padded_dim = runs.kv.shape
    run_count, sums = runs.numbers.shape[2], moments.new_empty((heads, _PIECES.value, padded_dim, padded_dim))
    _covariances[(heads * _PIECES.value,)](
        *runs, counts, sums, heads, keys, run_count, padded_dim, num_warps=8, enable_fp_fusion=True
    )
    slope = Slope(
        runs.kv.new_empty((heads, padded_dim, padded_dim)), sums.new_empty((heads, padded_dim)), sums.new_empty(heads)
    )
    _finish[heads, padded_dim // 16](
        sums, runs.numbers, moments, counts, *slope, scale, run_count, padded_dim, enable_fp_fusion=True
    )
    return slope

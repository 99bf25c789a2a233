"""Gather K and V into their sorted order, and compute each run's summary and statistics in the same pass."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import pad_head_dim
from radial_attn.kernels.common.rows import LOG2_E
from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.method import Ordering
from radial_attn.masks.adaptive.kernels.tokens import BLOCK, RUN, load_tokens

_REACH, _LIFT, _LIFT_LIMIT = tl.constexpr(method.REACH), tl.constexpr(method.LIFT), tl.constexpr(method.LIFT_LIMIT)
_SLOPE_VARIANCE = tl.constexpr(method.SLOPE_VARIANCE)


class Runs(NamedTuple):
    """The sorted keys and values, and each run's statistics: zeros outside the sorted blocks, with logs in base 2."""

    kv: Tensor  # [2, heads, whole blocks of keys, padded dim]
    vectors: Tensor  # [3, heads, runs, padded dim]: the summary's key and value, and the plain mean of the keys
    numbers: Tensor  # float32 [heads, 3, runs]: the log-weight, REACH standard deviations of the scores, log std of V
    shares: Tensor  # float16 [heads, runs, RUN]: each key's weight in the fit of the slope

    def of_heads(self, heads: slice) -> "Runs":
        return Runs(self.kv[:, heads], self.vectors[:, heads], self.numbers[heads], self.shares[heads])


@triton.jit
def _mean_and_variance(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    mean = tl.sum(x, 0) * (1.0 / RUN)
    x -= mean[None, :]
    return mean, tl.sum(x * x, 0) * (1.0 / RUN)


@triton.jit(do_not_specialize=["has_wanted", "first_head", "heads", "group", "key_runs"])
def _summarise(
    k: tl.tensor,
    k_strides: tl.tuple,
    v: tl.tensor,
    v_strides: tl.tuple,
    order: tl.tensor,
    moments: tl.tensor,
    counts: tl.tensor,
    wanted: tl.tensor,
    has_wanted: tl.tensor,
    kv: tl.tensor,
    vectors: tl.tensor,
    numbers: tl.tensor,
    shares: tl.tensor,
    scale: tl.tensor,
    places: tl.tensor,
    first_head: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    key_runs: tl.tensor,
    runs: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    head, run = (tl.program_id(0) % heads).to(tl.int64), tl.program_id(0) // heads
    if tl.load(wanted + head, mask=has_wanted != 0, other=1) == 0:
        return
    place, channel = run * RUN + tl.arange(0, RUN), tl.arange(0, PADDED_DIM)
    vectors += (head * runs + run) * PADDED_DIM + channel
    plane = heads.to(tl.int64) * runs * PADDED_DIM
    if run >= key_runs:  # this run only pads the summaries to a whole tile
        for index in tl.static_range(3):
            tl.store(vectors + index * plane, 0.0)
        return
    valid, is_ordered = place < tl.load(counts + 3), run * RUN < tl.load(counts + 1) * BLOCK
    token = tl.load(order + head * places + place, mask=valid, other=0)
    keys = load_tokens(k, k_strides, (first_head + head) // group, token, valid, DIM, PADDED_DIM)
    values = load_tokens(v, v_strides, (first_head + head) // group, token, valid, DIM, PADDED_DIM)
    within = place[:, None].to(tl.int64) * PADDED_DIM + channel[None, :]
    tl.store(kv + head * key_runs * RUN * PADDED_DIM + within, keys)
    tl.store(kv + (heads + head) * key_runs * RUN * PADDED_DIM + within, values)

    # Average the keys and values with the mean query's softmax weights, so that the summary is exact for that query.
    q_mean = tl.load(moments + head * 3 * PADDED_DIM + channel)
    q_variance = tl.load(moments + (head * 3 + 1) * PADDED_DIM + channel)
    factor = tl.full([], scale, tl.float32) * LOG2_E
    keys = keys.to(tl.float32)
    scores = tl.sum(keys * (q_mean * factor)[None, :], 1)
    scores -= tl.max(scores)
    weights = tl.exp2(scores)
    total = tl.sum(weights)
    weights /= total
    entropy = tl.log2(total) - tl.sum(weights * scores)
    tl.store(vectors, tl.where(is_ordered, tl.sum(keys * weights[:, None], 0), 0.0))
    k_mean, k_variance = _mean_and_variance(keys)
    tl.store(vectors + 2 * plane, tl.where(is_ordered, k_mean, 0.0))
    values = values.to(tl.float32)
    tl.store(vectors + plane, tl.where(is_ordered, tl.sum(values * weights[:, None], 0), 0.0))
    _, v_variance = _mean_and_variance(values)

    deviation = tl.sqrt(tl.sum(k_variance * q_variance)) * scale  # of the scores, about those at the mean query
    tl.store(shares + head * runs * RUN + place, weights / (deviation * deviation / _SLOPE_VARIANCE + 1.0))
    lift = deviation * (_LIFT * LOG2_E)
    numbers += head * 3 * runs + run
    tl.store(numbers, entropy + tl.where(lift < _LIFT_LIMIT * LOG2_E, lift, _LIFT_LIMIT * LOG2_E))
    tl.store(numbers + runs, factor * _REACH * tl.sqrt(tl.sum(k_variance * (q_variance + q_mean * q_mean))))
    tl.store(numbers + 2 * runs, 0.5 * tl.log2(tl.sum(v_variance) + 1e-30))


def summarise(
    k: Tensor,
    v: Tensor,
    ordering: Ordering,
    first_head: int,
    group: int,
    scale: float,
    again: tuple[Runs, Tensor] | None = None,
) -> Runs:
    """For `ordering`'s query heads, which start at `first_head`. `k` and `v` are `[tokens, all kv heads, dim]`.

    `again` is an earlier result to write over, and int32 `[heads]` with a 0 for each head that is to stay as it is.
    """
    heads, dim, runs = len(ordering.keys), k.shape[2], method.run_slots(len(k))
    padded_dim, key_runs = pad_head_dim(dim), ceil_div(len(k), method.BLOCK) * (method.BLOCK // method.RUN)
    result, wanted = again or (None, ordering.counts)  # the counts are a pointer that is never read
    result = result or Runs(
        k.new_empty((2, heads, key_runs * method.RUN, padded_dim)),
        k.new_empty((3, heads, runs, padded_dim)),
        k.new_empty((heads, 3, runs), dtype=torch.float32),
        k.new_empty((heads, runs, method.RUN), dtype=torch.float16),
    )
    _summarise[(heads * runs,)](
        k,
        k.stride(),
        v,
        v.stride(),
        ordering.keys,
        ordering.moments,
        ordering.counts,
        wanted,
        int(again is not None),
        *result,
        scale,
        ordering.keys.stride(0),
        first_head,
        heads,
        group,
        key_runs,
        runs,
        dim,
        padded_dim,
        num_warps=2,  # more would spend their time on sums across warps
        enable_fp_fusion=True,
    )
    return result

"""From the gradients of the summaries and their slope, those of the keys, values and queries that they were made of.

`add_run_gradients` differentiates `plain.order_head`. `finish_by_kernel` does the same for the kernels `_summarise`,
`_covariances` and `_moments`, which compute the same things from smaller samples. It is written out by hand because
autograd does not run inside an operator, and would keep several float32 copies of K and V. Nothing here waits for the
device, and no index repeats in a sum, so the results repeat bit for bit.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from radial_attn.backends.base import SummaryGradients
from radial_attn.kernels.common.launch import Slope
from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.method import BLOCK, RUN
from radial_attn.ops.sampling import spread

_LIMIT_SAMPLES = 128  # the queries from which the kernel `_moments` tells what an outlier is
_TINY = 1e-30


class QuerySample(NamedTuple):
    """The queries from which each head's mean and variance are estimated."""

    tokens: Tensor  # [samples], all different
    weights: Tensor  # [heads, samples, 1]: each one's share of the mean, which is 0 for an outlier
    centred: Tensor  # [heads, samples, dim]
    mean: Tensor  # [heads, dim]
    variance: Tensor

    @classmethod
    def of(cls, q: Tensor, counts: Tensor, leading: int, by_kernels: bool) -> "QuerySample":
        """`q` is `[tokens, heads, dim]`, and `counts` holds the item's `Counts`."""
        among, wide = counts[0].long() * BLOCK, torch.promote_types(q.dtype, torch.float32)
        first = spread(_LIMIT_SAMPLES if by_kernels else method.MOMENT_SAMPLES, among, q.device)
        sizes = q[first + leading].abs().amax(2).to(wide)
        usual = sizes.log().nan_to_num(torch.nan, torch.nan, torch.nan).nanmean(0).nan_to_num().exp()

        draws = _draws(method.MOMENT_SAMPLES, among, len(q) - leading)
        tokens = draws.argsort(descending=True, stable=True)[: method.MOMENT_SAMPLES]
        x = q[tokens + leading].transpose(0, 1).to(wide)
        weights = draws[tokens, None] * (x.abs().amax(2, keepdim=True) <= method.OUTLIER_RATIO * usual[:, None, None])
        x, weights = x.masked_fill(weights == 0, 0), weights.to(wide) / weights.sum(1, keepdim=True).clamp(min=1)
        mean = (x * weights).sum(1)
        centred = x - mean[:, None]
        return cls(tokens + leading, weights, centred, mean, (centred.square() * weights).sum(1))

    def add_gradients(self, q_grad: Tensor, mean_grad: Tensor, variance_grad: Tensor) -> None:
        """`q_grad` is `[tokens, heads, dim]`."""
        grads = self.weights * (mean_grad[:, None] + 2 * self.centred * variance_grad[:, None])
        q_grad[self.tokens] = (q_grad[self.tokens] + grads.transpose(0, 1)).to(q_grad.dtype)


class _RunGradients(NamedTuple):
    """The slope's part of the gradients. Each starts with `[heads, runs]`."""

    k: Tensor
    v: Tensor
    weights: Tensor  # of each key's weight in its summary
    variance: Tensor  # of the variance of the run's scores


def add_run_gradients(
    k: Tensor,
    v: Tensor,
    k_grad: Tensor,
    v_grad: Tensor,
    slope: Slope,
    grads: SummaryGradients,
    sample: QuerySample,
    counts: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Add to `k_grad` and `v_grad`, and return the gradients of the queries' mean and variance.

    The first four are `[heads, runs, RUN, dim]`. Runs past the sorted blocks must be finite, and get nothing.
    """
    runs, wide = k.shape[1], sample.mean.dtype
    key_grad, value_grad, log_weight_grad = (x[:, :runs] for x in grads[:3])
    k, v = (x.to(wide, memory_format=torch.contiguous_format, copy=True) for x in (k, v))
    k -= k.mean(2, keepdim=True)  # no gradient below changes if all of a run's keys move alike
    k_variance, q_mean = k.var(2, correction=0), sample.mean[:, None].expand_as(key_grad) * scale
    scores, weights_grad = (k @ torch.stack([q_mean, key_grad], 3)).unbind(3)
    log_weights = scores.log_softmax(2)
    weights, variance = log_weights.exp(), (k_variance * sample.variance[:, None]).sum(2) * scale**2

    # A summary is the weighted mean of its run. Its log-weight is the entropy of the weights, plus the lift.
    weights_grad = weights_grad + (v @ value_grad[..., None])[..., 0] - log_weight_grad[..., None] * log_weights
    is_lifted = (variance > 0) & (method.LIFT * variance.sqrt() < method.LIFT_LIMIT)
    variance_grad = (log_weight_grad * method.LIFT / 2 * variance.rsqrt()).where(is_lifted, 0)

    is_sorted = torch.arange(runs, device=k.device) < counts[1] * (BLOCK // RUN)
    covariance_grad, mean_grad = _through_offset(slope, grads.slope, sample, scale)
    of_slope = _slope_backward(k, v, weights, variance, is_sorted, covariance_grad, grads.slope.size * slope.size)
    weights_grad += of_slope.weights
    variance_grad += of_slope.variance

    scores_grad = weights * (weights_grad - (weights * weights_grad).sum(2, keepdim=True))
    mean_grad += (scores_grad[:, :, None] @ k).sum((1, 2)) * scale
    variance_grad = variance_grad[..., None] * scale**2

    k_grad += k * (variance_grad * sample.variance[:, None] * (2 / RUN))[:, :, None] + of_slope.k
    k_grad += torch.stack([weights, scores_grad], 3) @ torch.stack([key_grad, q_mean], 2)
    v_grad += weights[..., None] * value_grad[:, :, None] + of_slope.v
    return mean_grad, (variance_grad * k_variance).sum(1)


def finish_by_kernel(
    inputs: tuple[Tensor, Tensor],
    exact_grads: tuple[Tensor, Tensor],
    targets: tuple[Tensor, Tensor],
    order: Tensor,
    slope: Slope,
    grads: SummaryGradients,
    sample: QuerySample,
    counts: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """`add_run_gradients` as one kernel, which also unsorts the sums. `finish_runs` describes the first four."""
    from radial_attn.masks.adaptive.kernels.gradients import finish_runs

    v, runs, valid = inputs[1], grads.k.shape[1], counts[1].long() * (BLOCK // RUN)
    drawn = spread(method.SLOPE_RUNS, valid, v.device)
    drawn_values = v[: len(v) // RUN * RUN].unflatten(0, (-1, RUN))[drawn]
    varies = _has_spread(drawn_values.float().var(1, correction=0).sum(2).T) * (valid > 0).float()
    log_size_grad = grads.slope.size * slope.size / varies.sum(1).clamp(min=1)
    # These sums are of whole numbers, so their order does not matter.
    for_size = varies.new_zeros(len(varies), runs).index_add_(1, drawn, varies) * log_size_grad[:, None]
    draws = varies.new_zeros(runs).index_add_(0, drawn, varies.new_ones(len(drawn)))
    for_matrix = draws.where(valid > method.SLOPE_RUNS, 1) / valid.clamp(1, method.SLOPE_RUNS)

    covariance_grad, mean_grad = _through_offset(slope, grads.slope, sample, scale)
    largest = covariance_grad.abs().amax((1, 2)) + _TINY  # the kernel multiplies in K's dtype, which may be float16
    numbers = torch.stack([grads.log_weights, for_matrix * largest[:, None], for_size], 2)
    of_runs = torch.stack([grads.k, grads.v], 2), numbers, (covariance_grad / largest[:, None, None]).to(v.dtype)
    moments = torch.stack([sample.mean, sample.variance], 1)
    moment_grads = finish_runs(inputs, exact_grads, targets, order, counts, *of_runs, moments, scale)
    return moment_grads[:, 0] + mean_grad, moment_grads[:, 1]


def _through_offset(slope: Slope, grads: Slope, sample: QuerySample, scale: float) -> tuple[Tensor, Tensor]:
    """The gradients of the runs' mean covariance and of the mean query, given that `offset = mean @ matrix`."""
    offset_grad = grads.offset[:, None]
    return (grads.matrix + sample.mean[:, :, None] * offset_grad) * scale, (slope.matrix * offset_grad).sum(2)


def _has_spread(squared_spread: Tensor) -> Tensor:
    return (squared_spread > 4**method.LOG_NO_SPREAD) & (squared_spread < math.inf)


def _slope_backward(
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    variance: Tensor,
    is_sorted: Tensor,
    covariance_grad: Tensor,
    log_size_grad: Tensor,
) -> _RunGradients:
    """The matrix is the scale times a mean of the runs' covariances, each damped and divided by its values' spread.

    The size is the geometric mean of those spreads. A run of constant values has no spread to differentiate, and gets
    nothing.
    """
    squared_spread = v.var(2, correction=0).sum(2) + _TINY
    varies, damping = _has_spread(squared_spread) & is_sorted, 1 / (1 + variance / method.SLOPE_VARIANCE)
    factor = (damping * squared_spread.rsqrt() / is_sorted.sum().clamp(min=1)).where(varies, 0)

    # A weighted covariance does not change, to first order, with the weighted means that it is centred on.
    keys, values = (x - weights[:, :, None] @ x for x in (k, v))
    v_grad = (keys.flatten(1, 2) @ covariance_grad).view(k.shape) * factor[..., None, None]
    k_grad = (values.flatten(1, 2) @ covariance_grad.mT).view(k.shape) * (factor[..., None] * weights)[..., None]
    weights_grad = (v_grad * values).sum(3)
    log_factor_grad = (weights_grad * weights).sum(2)
    log_spread_grad = log_size_grad[:, None] * varies / varies.sum(1, keepdim=True).clamp(min=1) - log_factor_grad
    v_grad.mul_(weights[..., None])
    v_grad.addcmul_(v - v.mean(2, keepdim=True), (log_spread_grad / (RUN * squared_spread))[..., None, None])
    return _RunGradients(k_grad, v_grad, weights_grad, -log_factor_grad * damping / method.SLOPE_VARIANCE)


def _draws(count: int, among: Tensor, size: int) -> Tensor:
    """How often `spread` draws each index of `range(size)`."""
    return among.new_zeros(size).index_add_(0, spread(count, among, among.device), (among > 0).long().expand(count))

"""From the gradients of the summaries and their slope, those of the keys, values and queries that they were made of.

This differentiates `plain.order_head`, and the kernels `_summarise`, `_covariances` and `_moments`. Those compute the
same things, but the kernels take smaller samples, and `by_kernels` says which of the two ran. It is written out by hand
because autograd does not run inside an operator, and would keep several float32 copies of K and V. Nothing here waits
for the device, and no index repeats in a sum, so the results repeat bit for bit.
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
        tokens = _most_drawn(draws, method.MOMENT_SAMPLES)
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
    """The slope's part of the gradients, for the runs that it was fitted on. Each starts with `[heads, runs]`."""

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
    by_kernels: bool,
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

    fitted, for_matrix, for_size = _slope_sample(counts[1].long() * (BLOCK // RUN), runs, by_kernels)
    matrix_grad = grads.slope.matrix + sample.mean[:, :, None] * grads.slope.offset[:, None]  # offset = mean @ matrix
    inputs = k[:, fitted], v[:, fitted], weights[:, fitted], variance[:, fitted]
    of_slope = _slope_backward(*inputs, for_matrix, for_size, matrix_grad * scale, grads.slope.size * slope.size)
    weights_grad.index_add_(1, fitted, of_slope.weights)
    variance_grad.index_add_(1, fitted, of_slope.variance)

    scores_grad = weights * (weights_grad - (weights * weights_grad).sum(2, keepdim=True))
    mean_grad = (scores_grad[:, :, None] @ k).sum((1, 2)) * scale + (slope.matrix * grads.slope.offset[:, None]).sum(2)
    variance_grad = variance_grad[..., None] * scale**2

    # The copies of K and V become their gradients.
    k *= (variance_grad * sample.variance[:, None] * (2 / RUN))[:, :, None]
    factors, directions = torch.stack([weights, scores_grad], 3), torch.stack([key_grad, q_mean], 2)
    k.flatten(0, 1).baddbmm_(factors.flatten(0, 1), directions.flatten(0, 1))
    torch.mul(weights[..., None], value_grad[:, :, None], out=v)
    k_grad += k.index_add_(1, fitted, of_slope.k)
    v_grad += v.index_add_(1, fitted, of_slope.v)
    return mean_grad, (variance_grad * k_variance).sum(1)


def _slope_backward(
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    variance: Tensor,
    for_matrix: Tensor,
    for_size: Tensor,
    covariance_grad: Tensor,
    log_size_grad: Tensor,
) -> _RunGradients:
    """The matrix is the scale times a mean of the runs' covariances, each damped and divided by its values' spread.

    The size is the geometric mean of those spreads. `for_matrix` and `for_size` count each run's draws for the two
    means. A run of constant values has no spread to differentiate, and gets nothing.
    """
    squared_spread = v.var(2, correction=0).sum(2) + _TINY
    varies = (squared_spread.log() / 2 > method.LOG_NO_SPREAD * math.log(2)) & squared_spread.isfinite()
    damping, for_size = 1 / (1 + variance / method.SLOPE_VARIANCE), (for_size * varies).to(k.dtype)
    factor = (for_matrix * damping * squared_spread.rsqrt() / for_matrix.sum().clamp(min=1)).where(varies, 0)

    # A weighted covariance does not change, to first order, with the weighted means that it is centred on.
    keys, values = (x - weights[:, :, None] @ x for x in (k, v))
    v_grad = (keys.flatten(1, 2) @ covariance_grad).view(k.shape) * factor[..., None, None]
    k_grad = (values.flatten(1, 2) @ covariance_grad.mT).view(k.shape) * (factor[..., None] * weights)[..., None]
    weights_grad = (v_grad * values).sum(3)
    log_factor_grad = (weights_grad * weights).sum(2)
    log_spread_grad = log_size_grad[:, None] * for_size / for_size.sum(1, keepdim=True).clamp(min=1) - log_factor_grad
    v_grad.mul_(weights[..., None])
    v_grad.addcmul_(v - v.mean(2, keepdim=True), (log_spread_grad / (RUN * squared_spread))[..., None, None])
    return _RunGradients(k_grad, v_grad, weights_grad, -log_factor_grad * damping / method.SLOPE_VARIANCE)


def _slope_sample(valid: Tensor, runs: int, by_kernels: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Runs that include all those of the fit, and how often each was drawn for the matrix and for the size."""
    run = torch.arange(runs, device=valid.device)
    once = (run < valid).long()
    if not by_kernels:
        return run, once, once
    for_size = _draws(method.SLOPE_RUNS, valid, runs)
    for_matrix = for_size.where(valid > method.SLOPE_RUNS, once)
    fitted = _most_drawn(for_matrix, method.SLOPE_RUNS)
    return fitted, for_matrix[fitted], for_size[fitted]


def _draws(count: int, among: Tensor, size: int) -> Tensor:
    """How often `spread` draws each index of `range(size)`."""
    return among.new_zeros(size).index_add_(0, spread(count, among, among.device), (among > 0).long().expand(count))


def _most_drawn(draws: Tensor, count: int) -> Tensor:
    return draws.argsort(descending=True, stable=True)[:count]

"""The two ends of the backward pass: sorting its inputs, and putting its gradients back in the tokens' own order.

On their way back, the gradients of K and V take up those of the summaries. `summary_gradients.py` derives that part.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.launch import pad_head_dim
from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.tokens import RUN, RUNS_IN_BLOCK, load_tokens

_LIFT, _LIFT_LIMIT = tl.constexpr(method.LIFT), tl.constexpr(method.LIFT_LIMIT)
_SLOPE_VARIANCE = tl.constexpr(method.SLOPE_VARIANCE)
_LEAST_SQUARED_SPREAD = tl.constexpr(4**method.LOG_NO_SPREAD)


@triton.jit
def _store_tokens(
    x: tl.tensor,
    strides: tl.tuple,
    head: tl.tensor,
    token: tl.tensor,
    valid: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    channel = tl.arange(0, tile.shape[1])[None, :]
    x += head.to(tl.int64) * strides[1] + token[:, None].to(tl.int64) * strides[0] + channel
    tl.store(x, tile, mask=valid[:, None] & (channel < DIM))


@triton.jit(do_not_specialize=["is_sorting", "first_head", "heads", "group", "tokens"])
def _move(
    source: tl.tensor,
    source_strides: tl.tuple,
    target: tl.tensor,
    target_strides: tl.tuple,
    order: tl.tensor,
    is_sorting: tl.tensor,
    first_head: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    tokens: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    head, place = tl.program_id(0) % heads, tl.program_id(0) // heads * RUN + tl.arange(0, RUN)
    valid = place < tokens
    token = tl.load(order + head.to(tl.int64) * tokens + place, mask=valid, other=0)
    read, written = tl.where(is_sorting != 0, token, place), tl.where(is_sorting != 0, place, token)
    tile = load_tokens(source, source_strides, (first_head + head) // group, read, valid, DIM, PADDED_DIM)
    _store_tokens(target, target_strides, head, written, valid, tile, DIM)


def move_tokens(source: Tensor, target: Tensor, order: Tensor, is_sorting: bool, first_head: int, group: int) -> None:
    """Copy into the sorted `order`, or out of it. Head `i` of `target` reads head `(first_head + i) // group`.

    Both are `[tokens, heads, dim]`, and the target's channels are adjacent.
    """
    tokens, heads, dim = target.shape
    tensors, sizes = (source, source.stride(), target, target.stride(), order), (first_head, heads, group, tokens)
    _move[(heads * triton.cdiv(tokens, method.RUN),)](
        *tensors, int(is_sorting), *sizes, dim, pad_head_dim(dim), enable_fp_fusion=True
    )


@triton.jit
def _slope_backward(
    k: tl.tensor,
    v: tl.tensor,
    weights: tl.tensor,
    variance: tl.tensor,
    covariance_grad: tl.tensor,
    share: tl.tensor,
    size_grad: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The slope's part of the gradients of one run's keys, values and weights, and of its scores' variance."""
    centred = v - tl.sum(v, 0)[None, :] * (1.0 / RUN)
    squared_spread = tl.sum(centred * centred) * (1.0 / RUN) + 1e-30
    varies = (squared_spread > _LEAST_SQUARED_SPREAD) & (squared_spread < float("inf"))
    damping = 1 / (1 + variance / _SLOPE_VARIANCE)
    factor = tl.where(varies, share * damping * tl.rsqrt(squared_spread), 0.0)

    keys, values = k - tl.sum(k * weights[:, None], 0)[None, :], v - tl.sum(v * weights[:, None], 0)[None, :]
    v_grad = tl.dot(keys.to(covariance_grad.dtype), covariance_grad) * factor
    weights_grad = tl.sum(v_grad * values, 1)
    log_factor_grad = tl.sum(weights_grad * weights)
    v_grad = v_grad * weights[:, None] + centred * ((size_grad - log_factor_grad) / (RUN * squared_spread))
    k_grad = tl.dot(values.to(covariance_grad.dtype), covariance_grad.T) * (factor * weights)[:, None]
    return k_grad, v_grad, weights_grad, -log_factor_grad * damping / _SLOPE_VARIANCE


@triton.jit(do_not_specialize=["heads", "tokens", "runs"])
def _finish_runs(
    inputs: tl.tuple,
    input_strides: tl.tuple,
    grads: tl.tuple,
    grad_strides: tl.tuple,
    targets: tl.tuple,
    target_strides: tl.tuple,
    order: tl.tensor,
    counts: tl.tensor,
    summary_grads: tl.tensor,
    numbers: tl.tensor,
    covariance_grads: tl.tensor,
    moments: tl.tensor,
    moment_grads: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    runs: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    head, run = (tl.program_id(0) % heads).to(tl.int64), tl.program_id(0) // heads
    place, channel = run * RUN + tl.arange(0, RUN), tl.arange(0, PADDED_DIM)
    valid = place < tokens
    k_grad, v_grad = tl.zeros([RUN, PADDED_DIM], tl.float32), tl.zeros([RUN, PADDED_DIM], tl.float32)
    if run < tl.load(counts + 1) * RUNS_IN_BLOCK:
        k = load_tokens(inputs[0], input_strides, head, place, valid, DIM, PADDED_DIM).to(tl.float32)
        v = load_tokens(inputs[1], input_strides, head, place, valid, DIM, PADDED_DIM).to(tl.float32)
        entry = head * runs + run
        pair = entry * 2 * PADDED_DIM + channel
        key_grad, value_grad = tl.load(summary_grads + pair), tl.load(summary_grads + pair + PADDED_DIM)
        log_weight_grad, share = tl.load(numbers + entry * 3), tl.load(numbers + entry * 3 + 1)
        q_mean = tl.load(moments + head * 2 * PADDED_DIM + channel) * scale
        q_variance = tl.load(moments + (head * 2 + 1) * PADDED_DIM + channel) * scale * scale

        k -= tl.sum(k, 0)[None, :] * (1.0 / RUN)
        k_variance = tl.sum(k * k, 0) * (1.0 / RUN)
        variance = tl.sum(k_variance * q_variance)
        log_weights = tl.sum(k * q_mean[None, :], 1)
        log_weights -= tl.max(log_weights)
        log_weights -= tl.log(tl.sum(tl.exp(log_weights)))
        weights = tl.exp(log_weights)
        weights_grad = tl.sum(k * key_grad[None, :] + v * value_grad[None, :], 1) - log_weight_grad * log_weights
        is_lifted = (variance > 0) & (_LIFT * tl.sqrt(variance) < _LIFT_LIMIT)
        variance_grad = tl.where(is_lifted, log_weight_grad * (_LIFT / 2) * tl.rsqrt(variance), 0.0)
        if share != 0:
            matrix = tl.load(covariance_grads + (head * PADDED_DIM + channel[:, None]) * PADDED_DIM + channel[None, :])
            size_grad = tl.load(numbers + entry * 3 + 2)
            k_grad, v_grad, for_weights, for_variance = _slope_backward(
                k, v, weights, variance, matrix, share, size_grad
            )
            weights_grad += for_weights
            variance_grad += for_variance

        scores_grad = weights * (weights_grad - tl.sum(weights * weights_grad))
        tl.store(moment_grads + pair, tl.sum(k * scores_grad[:, None], 0) * scale)
        tl.store(moment_grads + pair + PADDED_DIM, k_variance * (variance_grad * scale * scale))
        k_grad += k * (q_variance * variance_grad * (2.0 / RUN))[None, :]
        k_grad += weights[:, None] * key_grad[None, :] + scores_grad[:, None] * q_mean[None, :]
        v_grad += weights[:, None] * value_grad[None, :]
    token = tl.load(order + head * tokens + place, mask=valid, other=0)
    k_grad += load_tokens(grads[0], grad_strides, head, place, valid, DIM, PADDED_DIM)
    _store_tokens(targets[0], target_strides, head, token, valid, k_grad, DIM)
    v_grad += load_tokens(grads[1], grad_strides, head, place, valid, DIM, PADDED_DIM)
    _store_tokens(targets[1], target_strides, head, token, valid, v_grad, DIM)


def finish_runs(
    inputs: tuple[Tensor, Tensor],
    grads: tuple[Tensor, Tensor],
    targets: tuple[Tensor, Tensor],
    order: Tensor,
    counts: Tensor,
    summary_grads: Tensor,
    numbers: Tensor,
    covariance_grad: Tensor,
    moments: Tensor,
    scale: float,
) -> Tensor:
    """Write the whole gradients of K and V to `targets`, and return those of the `moments`.

    Args:
        inputs: The sorted K and V, `[tokens, heads, dim]` with the same strides.
        grads: Likewise their gradients through the kept blocks.
        targets: Likewise, in the tokens' own order.
        order: `[heads, tokens]`.
        counts: The item's `Counts`.
        summary_grads: `[heads, runs, 2, dim]`, the gradients of each summary's key and value.
        numbers: `[heads, runs, 3]`: the gradient of the summary's log-weight, the factor on `covariance_grad` for this
            run, and the gradient of the log of its values' spread through the slope's size.
        covariance_grad: `[heads, dim, dim]`, in the dtype of K.
        moments: `[heads, 2, dim]`, the queries' mean and variance.
        scale: Multiplies the scores.
    """
    (tokens, heads, dim), runs = targets[0].shape, numbers.shape[1]
    padding = 0, pad_head_dim(dim) - dim
    summary_grads, moments = (F.pad(x, padding).contiguous() for x in (summary_grads, moments))
    moment_grads = torch.zeros_like(summary_grads)
    _finish_runs[(heads * triton.cdiv(tokens, method.RUN),)](
        *(argument for pair in (inputs, grads, targets) for argument in (pair, pair[0].stride())),
        order,
        counts,
        summary_grads,
        numbers,
        F.pad(covariance_grad, padding * 2).contiguous(),
        moments,
        moment_grads,
        scale,
        heads,
        tokens,
        runs,
        dim,
        pad_head_dim(dim),
        num_warps=8 if dim > 64 else 4,
        enable_fp_fusion=True,
    )
    return moment_grads.sum(1)[..., :dim]

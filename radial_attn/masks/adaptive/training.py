"""The operators of adaptive attention with gradients. The forward one runs what inference does, and keeps a record."""

from typing import Any

import torch
from torch import Tensor

from radial_attn.backends import choose_backend
from radial_attn.backends.base import Backend, Feature
from radial_attn.backends.machine import working_on
from radial_attn.grid import ceil_div
from radial_attn.layout.device_layout import DeviceLayout
from radial_attn.masks.adaptive.arrangement import arrange, problem_of
from radial_attn.masks.adaptive.compiling import compile_kernels
from radial_attn.masks.adaptive.gradients import Record, gradients
from radial_attn.masks.adaptive.kernels.method import BLOCK
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.ops.attention import sparse_attention
from radial_attn.ops.operators import gradient_shapes
from radial_attn.ops.plan_cache import planning_op


def attend_with_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor | None,
    rule: AdaptiveRule,
    scale: float,
    backend: str,
    measure: bool,
) -> tuple[Tensor, Tensor]:
    """The output and the recall, as `attend_adaptively` returns them, for a rule with no tolerance."""
    if rule.is_dense(q.shape[1], k.shape[1]):
        return _dense(q, k, v, kv_lengths, scale, backend), _full_recall(q, measure)
    numbers = rule.density, rule.leading, rule.trailing
    out, recall, *_ = _forward_op(q, k, v, kv_lengths, *numbers, scale, backend, measure)
    return out, recall


def _dense(q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float, backend: str) -> Tensor:
    full = q.new_ones((1, 1, ceil_div(q.shape[1], BLOCK), ceil_div(k.shape[1], BLOCK)), dtype=torch.bool)
    arguments = k, v, DeviceLayout(full, q.shape[1], BLOCK, k.shape[1]), kv_lengths, scale, backend
    if kv_lengths is None or q.shape[1] != k.shape[1]:
        return sparse_attention(q, *arguments)
    # A NaN in a padding query would reach the gradient of every key.
    padding = torch.arange(q.shape[1], device=q.device) >= kv_lengths[:, None]
    unused = padding[..., None, None] & ~q.isfinite().all(3, keepdim=True)
    return sparse_attention(q.masked_fill(unused, 0), *arguments).masked_fill(unused, torch.nan)


@planning_op("radial_attn::adaptive_attention_forward")
def _forward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor | None,
    density: float,
    leading: int,
    trailing: int,
    scale: float,
    backend: str,
    measure: bool,
) -> list[Tensor]:
    """The output, the recall, and the fields of the `Record`."""
    rule = AdaptiveRule(density, leading, trailing)
    out, recall, record = q.new_empty(q.shape), _full_recall(q, measure), Record.blank(q, k, rule)
    with working_on(q.device):
        chosen = _backend(backend, q)
        compile_kernels(q, k, v, kv_lengths, rule, scale, chosen.name)
        for part in arrange(q, k, v, kv_lengths, rule, scale, chosen):
            lse = part.attend(chosen, scale, out, needs_lse=True)
            assert lse is not None
            record.add(part, lse)
            if measure:
                part.lower_recall(recall, scale, chosen.gpu_kernels)
            del part  # free its memory before the next one is built
    return [out, recall, *record]


@planning_op("radial_attn::adaptive_attention_backward")
def _backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor | None,
    density: float,
    leading: int,
    trailing: int,
    scale: float,
    backend: str,
    out: Tensor,
    out_grad: Tensor,
    record: list[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    rule, is_padded = AdaptiveRule(density, leading, trailing), kv_lengths is not None
    with working_on(q.device):
        return gradients(q, k, v, out, out_grad, Record(*record), is_padded, rule, scale, _backend(backend, q))


def _backend(name: str, q: Tensor) -> Backend[Any]:
    return choose_backend(name, problem_of(q).needing(Feature.GRADIENTS))


def _full_recall(q: Tensor, measure: bool) -> Tensor:
    return q.new_ones((q.shape[2], int(measure)), dtype=torch.float32)


@_forward_op.register_fake
def _shapes(q: Tensor, k: Tensor, *arguments: Any) -> list[Tensor]:
    return [q.new_empty(q.shape), _full_recall(q, arguments[-1]), *Record.blank(q, k, AdaptiveRule(*arguments[2:5]))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    out, recall, *record = output
    ctx.mark_non_differentiable(recall, *record)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], out, *record)
    ctx.settings = inputs[4:9]  # from `density` to `backend`


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    q, k, v, kv_lengths, out, *record = ctx.saved_tensors
    out_grad = torch.zeros_like(out) if grads[0] is None else grads[0]
    return *_backward_op(q, k, v, kv_lengths, *ctx.settings, out, out_grad, record), *[None] * 7


_backward_op.register_fake(gradient_shapes)
_forward_op.register_autograd(_backward, setup_context=_save)

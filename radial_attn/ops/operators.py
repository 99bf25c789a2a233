"""The torch operators behind `sparse_attention`, with their shapes, gradients and FLOP counts.

Everything that depends on the machine (the choice of backend, its plan, kernel builds) happens inside an operator, so
a compiled graph holds one opaque node.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from radial_attn.backends import Problem, choose_backend
from radial_attn.backends.base import Backend, Feature, Outcome, Plan, VarlenPlan
from radial_attn.backends.machine import working_on
from radial_attn.grid import ceil_div
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.layout.varlen import VarlenLayout
from radial_attn.ops.plan_cache import cached_plan, layout_of, planning_op
from radial_attn.ops.summaries import SummaryPlan


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indptr: Tensor,
    indices: Tensor,
    kv_lengths: Tensor | None,
    q_block: int,
    kv_block: int,
    scale: float,
    backend: str,
    causal: int | None,
    return_lse: bool,
    gradients: bool,
    far_field: bool,
    choice: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`sparse_attention` on a `BlockLayout`'s arrays. Without `return_lse`, the log-sum-exp may be NaN.

    An operator cannot see whether its inputs require gradients, so `gradients` says that the backend must have them.
    With `choice`, head `h` runs the layout's head `choice[h]`. The caller must not combine `far_field` or `choice`
    with `causal` or gradients.
    """
    call = _Call(q, k, indptr, indices, q_block, kv_block, scale)
    needs = {
        Feature.CAUSAL: causal is not None,
        Feature.LSE: return_lse and causal is None,  # a causal plan always computes it
        Feature.GRADIENTS: gradients,
        Feature.FAR_FIELD: far_field,
        Feature.HEAD_CHOICE: choice is not None,
    }
    with working_on(q.device):
        chosen = choose_backend(backend, call.problem(needs))
        if causal is not None:
            return call.causal_plan(chosen, causal, gradients=False).forward(q, k, v, kv_lengths, scale)
        plan = call.plan(chosen, "forward", chosen.plan)
        if choice is not None:
            plan = chosen.with_head_choice(plan, choice)
        if far_field and (summary_plan := call.summary_plan()):
            summaries = summary_plan.summarise(k, v, kv_lengths, q.shape[2], choice, chosen.gpu_kernels)
            out, lse = chosen.forward(plan, q, k, v, kv_lengths, scale, summaries)
        else:
            out, lse = chosen.forward(plan, q, k, v, kv_lengths, scale)
    return out, _new_lse(q).fill_(torch.nan) if lse is None else lse


# One function has three names, so that a profile or a checkpointing policy can tell the kinds of call apart.
sparse_attention_op = planning_op("radial_attn::sparse_attention")(_attend)
causal_attention_op = planning_op("radial_attn::causal_attention")(_attend)
refined_attention_op = planning_op("radial_attn::refined_attention")(_attend)


@planning_op("radial_attn::sparse_attention_backward")
def sparse_attention_backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indptr: Tensor,
    indices: Tensor,
    kv_lengths: Tensor | None,
    q_block: int,
    kv_block: int,
    scale: float,
    backend: str,
    causal: int | None,
    out: Tensor,
    lse: Tensor,
    out_grad: Tensor,
    lse_grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    call, outcome = _Call(q, k, indptr, indices, q_block, kv_block, scale), Outcome(out, lse, out_grad, lse_grad)
    with working_on(q.device):
        chosen = choose_backend(backend, call.problem({Feature.GRADIENTS: True, Feature.CAUSAL: causal is not None}))
        if causal is not None:
            return call.causal_plan(chosen, causal, gradients=True).backward(q, k, v, kv_lengths, scale, outcome)
        return chosen.backward(call.plan(chosen, "backward", chosen.plan_backward), q, k, v, kv_lengths, scale, outcome)


@planning_op("radial_attn::device_layout_attention")
def device_layout_attention_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    kv_lengths: Tensor | None,
    q_block: int,
    kv_block: int,
    scale: float,
    backend: str,
    gradients: bool,
) -> tuple[Tensor, Tensor]:
    """`sparse_attention` on a `DeviceLayout`'s mask. `gradients` says that the backend must have them."""
    problem, outs, lses = _problem_on_device(q, q_block, kv_block, gradients), [], []
    with working_on(q.device):
        chosen = choose_backend(backend, problem)
        for own, part, lengths in _launches(mask, kv_lengths):
            plan = chosen.plan_on_device(own, problem, q, k)
            out, lse = chosen.forward(plan, q[part], k[part], v[part], lengths, scale)
            assert lse is not None
            outs.append(out)
            lses.append(lse)
    return _joined(outs), _joined(lses)


@planning_op("radial_attn::device_layout_attention_backward")
def device_layout_attention_backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    kv_lengths: Tensor | None,
    q_block: int,
    kv_block: int,
    scale: float,
    backend: str,
    out: Tensor,
    lse: Tensor,
    out_grad: Tensor,
    lse_grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    problem, grads = _problem_on_device(q, q_block, kv_block, gradients=True), []
    with working_on(q.device):
        chosen = choose_backend(backend, problem)
        for own, part, lengths in _launches(mask, kv_lengths):
            plan = chosen.plan_backward_on_device(own, problem, q, k)
            outcome = Outcome(out[part], lse[part], out_grad[part], lse_grad[part])
            grads.append(chosen.backward(plan, q[part], k[part], v[part], lengths, scale, outcome))
    q_grad, k_grad, v_grad = map(_joined, zip(*grads, strict=True))
    return q_grad, k_grad, v_grad


def _problem_on_device(q: Tensor, q_block: int, kv_block: int, gradients: bool) -> Problem:
    needs = frozenset({Feature.DEVICE_LAYOUT, Feature.PER_HEAD, Feature.LSE})
    return Problem(q.device, q.dtype, q.shape[3], q_block, kv_block, needs).needing(Feature.GRADIENTS, gradients)


def _launches(mask: Tensor, kv_lengths: Tensor | None) -> Iterator[tuple[Tensor, slice, Tensor | None]]:
    """The mask, the batch items and their lengths for each launch. Items with masks of their own get one each."""
    for item, own in enumerate(mask):
        part = slice(None) if len(mask) == 1 else slice(item, item + 1)
        yield own, part, None if kv_lengths is None else kv_lengths[part]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


@dataclass(frozen=True)
class _Call:
    """The arguments of an operator on a `BlockLayout` that decide its backend and its plan."""

    q: Tensor
    k: Tensor
    indptr: Tensor
    indices: Tensor
    q_block: int
    kv_block: int
    scale: float

    def problem(self, needs: dict[Feature, bool]) -> Problem:
        q = self.q
        needs = {**needs, Feature.PER_HEAD: len(self.indptr) - 1 > ceil_div(q.shape[1], self.q_block)}
        features = frozenset(feature for feature, is_needed in needs.items() if is_needed)
        return Problem(q.device, q.dtype, q.shape[3], self.q_block, self.kv_block, features)

    def plan(
        self, backend: Backend[Any], purpose: str, planner: Callable[[BlockLayout, Tensor, Tensor, float], Plan]
    ) -> Plan:
        q, k, scale = self.q, self.k, self.scale
        key = backend.name, purpose, self.problem({}), q.shape[1], k.shape[1], backend.plan_key(q, k, scale)
        return cached_plan(self.indices, key, q.device, lambda: planner(self._layout(), q, k, scale))

    def causal_plan(self, backend: Backend[Any], causal: int, gradients: bool) -> VarlenPlan:
        return self.plan(
            backend,
            f"chunks of {causal}, {'backward' if gradients else 'forward'}",
            lambda layout, q, k, _: backend.plan_varlen(VarlenLayout.of_one(layout, causal), q, k, gradients),
        )

    def summary_plan(self) -> SummaryPlan | None:
        device = self.q.device
        return cached_plan(self.indices, ("summaries", device), device, lambda: SummaryPlan.of(self._layout(), device))

    def _layout(self) -> BlockLayout:
        return layout_of(self.indptr, self.indices, self.q.shape[1], self.k.shape[1], self.q_block, self.kv_block)


def _new_lse(q: Tensor) -> Tensor:
    batch, tokens, heads, _ = q.shape
    return q.new_empty((batch, heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32))


def _shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), _new_lse(q)


def gradient_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


for _operator in sparse_attention_op, causal_attention_op, refined_attention_op, device_layout_attention_op:
    _operator.register_fake(_shapes)
for _operator in sparse_attention_backward_op, device_layout_attention_backward_op:
    _operator.register_fake(gradient_shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.settings = inputs[6:11]  # from `q_block` to `causal`


def _backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, out, lse = ctx.saved_tensors
    return *sparse_attention_backward_op(*inputs, *ctx.settings, out, lse, out_grad, lse_grad), *[None] * 12


sparse_attention_op.register_autograd(_backward, setup_context=_save)
causal_attention_op.register_autograd(_backward, setup_context=_save)


def _save_on_device(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:9]  # from `q_block` to `backend`


def _backward_on_device(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, out, lse = ctx.saved_tensors
    return *device_layout_attention_backward_op(*inputs, *ctx.settings, out, lse, out_grad, lse_grad), *[None] * 7


device_layout_attention_op.register_autograd(_backward_on_device, setup_context=_save_on_device)


def _flops(products: int) -> Callable[..., int]:
    """The FLOPs of this many dense matrix products, times the layout's density. A causal call is not counted."""

    def formula(q: torch.Size, k: torch.Size, *arguments: Any, **_: Any) -> int:
        _v, (offsets,), (kept,), _kv_lengths, _q_block, kv_block, _scale, _backend, causal = arguments[:9]
        return 0 if causal else 2 * products * q.numel() * k[1] * kept // ((offsets - 1) * ceil_div(k[1], kv_block))

    return formula


register_flop_formula([torch.ops.radial_attn.sparse_attention, torch.ops.radial_attn.refined_attention])(_flops(2))
register_flop_formula(torch.ops.radial_attn.sparse_attention_backward)(_flops(5))  # as torch counts dense attention's

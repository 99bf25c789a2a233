"""The `radial_attn::sparse_attention` operator and its kin, through which torch's tools see a call.

Everything that depends on the machine (the choice of backend, its plan, kernel builds) happens inside the operators, so
a compiled graph holds one opaque node.
"""

import functools
from collections.abc import Callable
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
from radial_attn.ops.far_field import FarField
from radial_attn.ops.plan_cache import cached_plan, layout_of, planning_op

# An operator cannot see whether its inputs need gradients, so `sparse_attention` tells it through the backend's name.
AUTO_WITH_GRADIENTS = "auto, with gradients"


@planning_op("radial_attn::sparse_attention")
def sparse_attention_op(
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
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    """`sparse_attention` on a layout's arrays. A backend with no log-sum-exp gives NaN, or refuses `return_lse`."""
    call = _Call(q, k, indptr, indices, q_block, kv_block, scale)
    with working_on(q.device):
        chosen = call.backend(backend, [Feature.LSE] if return_lse else [])
        out, lse = chosen.forward(call.plan(chosen, "forward", chosen.plan), q, k, v, kv_lengths, scale)
    return out, _new_lse(q).fill_(torch.nan) if lse is None else lse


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
    out: Tensor,
    lse: Tensor,
    out_grad: Tensor,
    lse_grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    call = _Call(q, k, indptr, indices, q_block, kv_block, scale)
    with working_on(q.device):
        chosen = call.backend(backend, [Feature.GRADIENTS])
        plan = call.plan(chosen, "backward", chosen.plan_backward)
        return chosen.backward(plan, q, k, v, kv_lengths, scale, Outcome(out, lse, out_grad, lse_grad))


@planning_op("radial_attn::causal_attention")
def causal_attention_op(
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
    causal: int,
) -> tuple[Tensor, Tensor]:
    """`sparse_attention` in causal chunks."""
    call = _Call(q, k, indptr, indices, q_block, kv_block, scale)
    with working_on(q.device):
        return call.causal_plan(backend, causal, gradients=False).forward(q, k, v, kv_lengths, scale)


@planning_op("radial_attn::causal_attention_backward")
def causal_attention_backward_op(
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
    causal: int,
    out: Tensor,
    lse: Tensor,
    out_grad: Tensor,
    lse_grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    call = _Call(q, k, indptr, indices, q_block, kv_block, scale)
    with working_on(q.device):
        plan = call.causal_plan(backend, causal, gradients=True)
        return plan.backward(q, k, v, kv_lengths, scale, Outcome(out, lse, out_grad, lse_grad))


@planning_op("radial_attn::refined_attention")
def refined_attention_op(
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
    far_field: bool,
    choice: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The same with the far field, or with head `h` on the layout's head `choice[h]`, or both. It has no backward."""
    call = _Call(q, k, indptr, indices, q_block, kv_block, scale)
    needs = {Feature.LSE: True, Feature.FAR_FIELD: far_field, Feature.HEAD_CHOICE: choice is not None}
    with working_on(q.device):
        chosen = call.backend(backend, [feature for feature, is_needed in needs.items() if is_needed])
        plan = call.plan(chosen, "forward", chosen.plan)
        if choice is not None:
            plan = chosen.with_head_choice(plan, choice)
        if far_field and (far := call.far_field()):
            pools = far.pools(k, v, kv_lengths, q.shape[2], choice, use_kernels=chosen.gpu_kernels)
            return chosen.forward_with_pools(plan, q, k, v, kv_lengths, scale, pools)
        out, lse = chosen.forward(plan, q, k, v, kv_lengths, scale)
    assert lse is not None
    return out, lse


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
) -> tuple[Tensor, Tensor]:
    """`sparse_attention` on a `DeviceLayout`'s mask. Items with masks of their own get a launch each."""
    needs = frozenset({Feature.DEVICE_LAYOUT, Feature.PER_HEAD, Feature.LSE})
    problem = Problem(q.device, q.dtype, q.shape[3], q_block, kv_block, needs)
    outs, lses = [], []
    with working_on(q.device):
        chosen = choose_backend(backend, problem)
        for item, own in enumerate(mask):
            part = slice(None) if len(mask) == 1 else slice(item, item + 1)
            plan, lengths = chosen.plan_on_device(own, problem, q, k), None if kv_lengths is None else kv_lengths[part]
            out, lse = chosen.forward(plan, q[part], k[part], v[part], lengths, scale)
            assert lse is not None
            outs.append(out)
            lses.append(lse)
    return (outs[0], lses[0]) if len(mask) == 1 else (torch.cat(outs), torch.cat(lses))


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

    @property
    def problem(self) -> Problem:
        q = self.q
        problem = Problem(q.device, q.dtype, q.shape[3], self.q_block, self.kv_block)
        return problem.needing(Feature.PER_HEAD, len(self.indptr) - 1 > ceil_div(q.shape[1], self.q_block))

    def backend(self, name: str, needs: list[Feature]) -> Backend[Any]:
        if name == AUTO_WITH_GRADIENTS:
            name, needs = "auto", [*needs, Feature.GRADIENTS]
        return choose_backend(name, functools.reduce(Problem.needing, needs, self.problem))

    def plan(
        self, backend: Backend[Any], purpose: str, planner: Callable[[BlockLayout, Tensor, Tensor, float], Plan]
    ) -> Plan:
        q, k, scale = self.q, self.k, self.scale
        key = backend.name, purpose, self.problem, q.shape[1], k.shape[1], backend.plan_key(q, k, scale)
        return cached_plan(self.indices, key, q.device, lambda: planner(self._layout(), q, k, scale))

    def causal_plan(self, name: str, causal: int, gradients: bool) -> VarlenPlan:
        chosen = self.backend(name, [Feature.CAUSAL, *[Feature.GRADIENTS] * gradients])
        return self.plan(
            chosen,
            f"chunks of {causal}, {'backward' if gradients else 'forward'}",
            lambda layout, q, k, _: chosen.plan_varlen(VarlenLayout.of_one(layout, causal), q, k, gradients),
        )

    def far_field(self) -> FarField | None:
        device = self.q.device
        return cached_plan(self.indices, ("far field", device), device, lambda: FarField.of(self._layout(), device))

    def _layout(self) -> BlockLayout:
        return layout_of(self.indptr, self.indices, self.q.shape[1], self.k.shape[1], self.q_block, self.kv_block)


def _new_lse(q: Tensor) -> Tensor:
    batch, tokens, heads, _ = q.shape
    return q.new_empty((batch, heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32))


@sparse_attention_op.register_fake
def _shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), _new_lse(q)


@sparse_attention_backward_op.register_fake
def _gradient_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


causal_attention_op.register_fake(_shapes)
causal_attention_backward_op.register_fake(_gradient_shapes)
refined_attention_op.register_fake(_shapes)
device_layout_attention_op.register_fake(_shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.settings = inputs[6:]


def _backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, out, lse = ctx.saved_tensors
    return *sparse_attention_backward_op(*inputs, *ctx.settings[:-1], out, lse, out_grad, lse_grad), *[None] * 8


def _causal_backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, out, lse = ctx.saved_tensors
    return *causal_attention_backward_op(*inputs, *ctx.settings, out, lse, out_grad, lse_grad), *[None] * 8


sparse_attention_op.register_autograd(_backward, setup_context=_save)
causal_attention_op.register_autograd(_causal_backward, setup_context=_save)


def _flops(products: int) -> Callable[..., int]:
    """The count for this many matrix products over the scores, times the layout's density."""

    def formula(q: torch.Size, k: torch.Size, *arguments: Any, **_: Any) -> int:
        _v, (offsets,), (kept,), _kv_lengths, _q_block, kv_block = arguments[:6]
        return 2 * products * q.numel() * k[1] * kept // ((offsets - 1) * ceil_div(k[1], kv_block))

    return formula


register_flop_formula([torch.ops.radial_attn.sparse_attention, torch.ops.radial_attn.refined_attention])(_flops(2))
register_flop_formula(torch.ops.radial_attn.sparse_attention_backward)(_flops(5))  # as torch counts dense attention's

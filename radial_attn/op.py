"""The `radial_attn::sparse_attention` operator, through which torch.compile and torch's other tools see a call.

Everything that depends on the machine (the choice of backend, its plan, kernel builds) happens inside the operator, so
a compiled graph holds one opaque node.
"""

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula
from torch.utils.weak import WeakIdKeyDictionary

from radial_attn.backends import Backend, Problem, choose_backend
from radial_attn.layout import BlockLayout, ceil_div

# A layout's `indices` tensor -> {key: _Planned}. Entries go when the layout does.
_plans = WeakIdKeyDictionary()


@dataclass(frozen=True)
class _Planned:
    plan: Any
    stream: torch.cuda.Stream | None  # where the plan's uploads were queued
    uploaded: torch.cuda.Event | None


@torch.library.custom_op("radial_attn::sparse_attention", mutates_args=())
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
    """`sparse_attention` on a layout's arrays. The log-sum-exp holds values only if `return_lse` is set."""
    layout_heads = (len(indptr) - 1) // ceil_div(q.shape[1], q_block)
    problem = Problem(q.device, q.dtype, q.shape[3], q_block, kv_block, layout_heads > 1, return_lse)
    with ExitStack() as stack:
        if q.is_cuda:
            stack.enter_context(torch.cuda.device(q.device))
        if torch.amp.is_autocast_available(q.device.type):
            stack.enter_context(torch.autocast(q.device.type, enabled=False))
        chosen = choose_backend(backend, problem)
        plan = _plan(chosen, problem, indptr, indices, q, k, scale)
        out, lse = chosen.forward(plan, q, k, v, kv_lengths, scale)
    return out, _new_lse(q).fill_(torch.nan) if lse is None else lse


def _plan(
    backend: Backend, problem: Problem, indptr: Tensor, indices: Tensor, q: Tensor, k: Tensor, scale: float
) -> Any:
    """The backend's plan for this layout, made on first use."""
    plans: dict[Hashable, _Planned] = _plans.setdefault(indices, {})
    key = backend.name, problem, q.shape[1], k.shape[1], backend.plan_key(q, k, scale)
    stream = torch.cuda.current_stream() if q.is_cuda else None
    if key not in plans:
        blocks, heads = (problem.q_block, problem.kv_block), q.shape[2] if problem.per_head else None
        with torch.inference_mode(False):
            # The layout copies its arrays, so the plan does not keep its own cache key alive.
            layout = BlockLayout(indptr, indices, q.shape[1], blocks, kv_tokens=k.shape[1], heads=heads)
            plan = backend.plan(layout, q, k, scale)
        plans[key] = _Planned(plan, stream, None if stream is None else stream.record_event())
    planned = plans[key]
    if stream is not None and planned.uploaded and stream != planned.stream:  # noqa: SIM102
        if not torch.cuda.is_current_stream_capturing():  # a graph capture has already waited for all earlier work
            stream.wait_event(planned.uploaded)
    return planned.plan


def _new_lse(q: Tensor) -> Tensor:
    batch, tokens, heads, _ = q.shape
    return q.new_empty((batch, heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32))


@sparse_attention_op.register_fake
def _shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), _new_lse(q)


@register_flop_formula(torch.ops.radial_attn.sparse_attention)
def _flops(
    q: torch.Size, k: torch.Size, v: torch.Size, indptr: torch.Size, indices: torch.Size, *args: Any, **_: Any
) -> int:
    """Dense attention's count, times the layout's density."""
    _kv_lengths, _q_block, kv_block = args[:3]
    batch, tokens, heads, dim = q
    return 4 * batch * heads * dim * tokens * k[1] * indices[0] // ((indptr[0] - 1) * ceil_div(k[1], kv_block))

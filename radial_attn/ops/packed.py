"""`packed_attention`: sequences of any lengths, end to end in one tensor."""

import functools
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, overload

import torch
from torch import Tensor

from radial_attn.backends import Problem, check_backend, choose_backend
from radial_attn.backends.base import Backend, Feature, Outcome, VarlenPlan
from radial_attn.backends.machine import working_on
from radial_attn.errors import InputError
from radial_attn.layout import BlockLayout
from radial_attn.layout.varlen import VarlenLayout
from radial_attn.ops.attention import check_axes, check_call, check_causal, check_layout
from radial_attn.ops.plan_cache import cached_plan

Offsets = Tensor | Sequence[int]
Layouts = Sequence[BlockLayout | None] | None
_MAX_TOKENS = 2**31 - 256  # the kernels count tokens in int32, to the end of a tile


@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    layouts: Layouts = None,
    *,
    causal: int | None = None,
    scale: float | None = None,
    backend: str = "auto",
    return_lse: Literal[False] = False,
) -> Tensor: ...


@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    layouts: Layouts = None,
    *,
    causal: int | None = None,
    scale: float | None = None,
    backend: str = "auto",
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@torch.compiler.disable
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    layouts: Layouts = None,
    *,
    causal: int | None = None,
    scale: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each of several packed sequences. It is differentiable in `q`, `k` and `v`.

    The host checks the offsets, so torch.compile breaks its graph here, and offsets on a GPU make the host wait.

    Args:
        q: `[all tokens, heads, head_dim]`, with any strides.
        k: `[all kv_tokens, kv_heads, head_dim]`, where `kv_heads` divides `heads`.
        v: `[all kv_tokens, kv_heads, v_head_dim]`.
        cu_seqlens_q: Where each sequence's queries start, from 0, and where the last one's end. A sequence may be
            empty, and tokens past the last offset are padding.
        cu_seqlens_k: The same for the keys and values.
        layouts: For each sequence a `BlockLayout` of its size, or None to leave it dense. By default all are dense.
        causal: The tokens in a causal chunk, as in `sparse_attention`, within each sequence.
        scale: Multiplies the scores; `head_dim ** -0.5` by default.
        backend: `"auto"` takes the fastest exact backend. A named one runs or raises `BackendError`.
        return_lse: Also return the natural log of each softmax denominator, `[heads, all tokens]`.

    Returns:
        A contiguous `[all tokens, heads, v_head_dim]`. Padding, and a query that sees no key, get zeros.

    Raises:
        InputError: The offsets decrease or overrun, or the tensors and layouts do not fit them or each other.
        BackendError: The named backend cannot run this call on this machine.

    Example:
        >>> import radial_attn
        >>> layout = radial_attn.radial_layout(frames=9, tokens_per_frame=256)
        >>> q = k = v = torch.randn(2304 + 50, 2, 64)
        >>> packed_attention(q, k, v, [0, 2304, 2354], [0, 2304, 2354], [layout, None]).shape
        torch.Size([2354, 2, 64])
    """
    check_backend(backend, Feature.PACKED)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor) or tensor.dim() != 3 or not tensor.numel() or len(tensor) > _MAX_TOKENS:
            got = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise InputError(f"{name} must be a [tokens, heads, head_dim] of 1 to {_MAX_TOKENS:,} tokens, not {got}")
    if k.shape[:2] != v.shape[:2]:
        raise InputError(f"k and v must have the same tokens and heads, not shapes {list(k.shape)}, {list(v.shape)}")
    check_axes(q, k)
    q, k, v = q[None], k[None], v[None]
    scale = check_call(q, k, v[..., :1].expand_as(k), None, scale)
    offsets = _checked_offsets("cu_seqlens_q", cu_seqlens_q, q), _checked_offsets("cu_seqlens_k", cu_seqlens_k, k)
    own = _checked_layouts(layouts, *offsets, q.shape[2])
    # The padding becomes two more sequences, one with no keys and one with no queries.
    ends = (*offsets[0], q.shape[1], q.shape[1]), (*offsets[1], offsets[1][-1], k.shape[1])
    layout = _varlen_layout(*ends, (*own, None, None), check_causal(causal))
    block = math.gcd(128, *(size for one in own if one for size in (one.q_block, one.kv_block)))
    problem = Problem(q.device, q.dtype, max(q.shape[3], v.shape[3]), block, block, frozenset({Feature.PACKED}))
    with working_on(q.device):
        out, lse = _PackedAttention.apply(q, k, v, layout, choose_backend(backend, problem), scale)
    return (out[0], lse[0]) if return_lse else out[0]


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: VarlenLayout, backend: Backend[Any], scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = _plan(layout, backend, q, v, gradients=False).forward(q, k, v, None, scale)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.settings = layout, backend, scale
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, lse), (layout, backend, scale) = ctx.saved_tensors, ctx.settings
        with working_on(q.device):
            plan = _plan(layout, backend, q, v, gradients=True)
            return *plan.backward(q, k, v, None, scale, Outcome(out, lse, out_grad, lse_grad)), None, None, None


def _plan(layout: VarlenLayout, backend: Backend[Any], q: Tensor, v: Tensor, gradients: bool) -> VarlenPlan:
    key = backend.name, gradients, q.device, q.shape[3], v.shape[3]
    return cached_plan(layout.q_offsets, key, q.device, lambda: backend.plan_varlen(layout, q, v, gradients))


@functools.lru_cache(maxsize=4)  # all of a model's layers share one plan
def _varlen_layout(
    q_offsets: tuple[int, ...], kv_offsets: tuple[int, ...], layouts: tuple[BlockLayout | None, ...], causal: int | None
) -> VarlenLayout:
    with torch.inference_mode(False):
        q_ends, kv_ends = (torch.tensor(ends, device="cpu") for ends in (q_offsets, kv_offsets))
    return VarlenLayout(q_ends, kv_ends, layouts, causal)


def _checked_offsets(name: str, given: Offsets, tensor: Tensor) -> list[int]:
    offsets = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(offsets, Sequence) or len(offsets) < 2 or any(type(offset) is not int for offset in offsets):
        raise InputError(f"{name} must be a row of integers, with one more of them than there are sequences")
    if offsets[0] != 0:
        raise InputError(f"{name} must start at 0, not {offsets[0]}; give the running sum of the lengths, after a 0")
    for number, (start, end) in enumerate(pairwise(offsets)):
        if end < start:
            raise InputError(f"{name} falls from {start} to {end} at sequence {number}; give the lengths' running sum")
    if offsets[-1] > tensor.shape[1]:
        fix = "correct it"
        if offsets[-1] == tensor.shape[2]:
            fix = "tensors are [tokens, heads, head_dim], so use .transpose(0, 1)"
        raise InputError(f"{name} ends at {offsets[-1]}, past the {tensor.shape[1]} tokens that there are; {fix}")
    return list(offsets)


def _checked_layouts(
    layouts: Layouts, q_offsets: list[int], kv_offsets: list[int], heads: int
) -> Sequence[BlockLayout | None]:
    count = len(q_offsets) - 1
    if len(kv_offsets) - 1 != count:
        raise InputError(f"cu_seqlens_q has {count} sequences and cu_seqlens_k has {len(kv_offsets) - 1}; give as many")
    if layouts is None:
        return [None] * count
    if not isinstance(layouts, Sequence) or len(layouts) != count:
        raise InputError(f"layouts must be a list with a BlockLayout or None for each of the {count} sequences")
    for number, layout in enumerate(layouts):
        if layout is not None:
            tokens, kv_tokens = (ends[number + 1] - ends[number] for ends in (q_offsets, kv_offsets))
            check_layout(layout, tokens, kv_tokens, heads, f"layouts[{number}]")
    return layouts

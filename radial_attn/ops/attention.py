"""`sparse_attention`: check a call, then hand it to the operator."""

from typing import Literal, overload

import torch
from torch import Tensor

from radial_attn.backends import check_backend
from radial_attn.backends.base import Feature
from radial_attn.errors import InputError, positive_number, true_or_false, whole_number
from radial_attn.grid import hides_keys
from radial_attn.layout import BlockLayout
from radial_attn.layout.device_layout import DeviceLayout
from radial_attn.ops.operators import (
    causal_attention_op,
    device_layout_attention_op,
    refined_attention_op,
    sparse_attention_op,
)

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_LENGTH_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MOST_HEADS = 128  # A language model can have this many, even in a call with only a few tokens.
_HEADS_PER_TOKEN = 4


@overload
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout | DeviceLayout,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    backend: str = "auto",
    return_lse: Literal[False] = False,
    *,
    far_field: bool = False,
    causal: int | None = None,
) -> Tensor: ...


@overload
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout | DeviceLayout,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    backend: str = "auto",
    *,
    return_lse: Literal[True],
    far_field: bool = False,
    causal: int | None = None,
) -> tuple[Tensor, Tensor]: ...


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout | DeviceLayout,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    *,
    far_field: bool = False,
    causal: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over the blocks that `layout` keeps. It is differentiable in `q`, `k` and `v`.

    Args:
        q: `[batch, tokens, heads, head_dim]`, with any strides.
        k: `[batch, kv_tokens, kv_heads, head_dim]`, where `kv_heads` divides `heads`.
        v: Shaped like `k`.
        layout: From `radial_layout` or `BlockLayout.from_dense`; or a `DeviceLayout`.
        kv_lengths: Integers `[batch]` on `q`'s device. Keys at or past an item's length get no weight, whatever they
            hold. The values are not read on the host, so they are clamped to the sequence rather than checked.
        scale: Multiplies the scores; `head_dim ** -0.5` by default.
        backend: `"auto"` takes the fastest exact backend. A named one runs or raises `BackendError`.
        return_lse: Also return the natural log of each softmax denominator, `[batch, heads, tokens]`.
        far_field: The skipped blocks also take part, through summaries of similar keys. That is closer to dense
            attention, so it is wrong for a mask that must hide keys. It has no gradients.
        causal: A query sees only its own chunk of this many tokens, and the earlier ones. Chunks count from the first
            key, and the last query stands at the last key, whatever `kv_lengths` is. 1 is ordinary causal attention.

    Returns:
        A contiguous tensor shaped like `q`. A query that sees no key gets zeros, and a log-sum-exp of `-inf`.

    Raises:
        InputError: The tensors do not fit each other or the layout, or have their heads before their tokens.
        BackendError: The named backend cannot run this call on this machine.

    Example:
        >>> import radial_attn
        >>> layout = radial_attn.radial_layout(frames=9, tokens_per_frame=256)
        >>> q = k = v = torch.randn(1, layout.tokens, 2, 64)
        >>> sparse_attention(q, k, v, layout).shape
        torch.Size([1, 2304, 2, 64])
    """
    check_backend(backend)
    scale = check_call(q, k, v, kv_lengths, scale)
    true_or_false("far_field", far_field)
    causal = check_causal(causal)
    is_causal = hides_keys(q.shape[1], k.shape[1], causal)
    if is_causal and far_field:
        raise InputError("far_field would let later chunks reach earlier ones; leave it out of a causal call")
    if isinstance(layout, DeviceLayout):
        if is_causal:
            raise InputError("a DeviceLayout does not take causal; use a BlockLayout, or give each chunk its own call")
        out, lse = _device_layout_attention(q, k, v, layout, kv_lengths, scale, backend, far_field)
        return (out, lse) if return_lse else out
    check_layout(layout, q.shape[1], k.shape[1], q.shape[2])
    if far_field:
        if needs_gradients(q, k, v):
            raise InputError("far_field has no gradients; leave it out, or use torch.no_grad() if you are not training")
        out, lse = refined_attention(q, k, v, layout, kv_lengths, scale, backend, far_field=True)
        return (out, lse) if return_lse else out
    if is_causal:
        check_backend(backend, Feature.CAUSAL)
    if gradients := needs_gradients(q, k, v):
        check_backend(backend, Feature.GRADIENTS)
    arguments = q, k, v, layout.indptr, layout.indices, kv_lengths, layout.q_block, layout.kv_block, scale, backend
    operator, causal = (causal_attention_op, causal) if is_causal else (sparse_attention_op, None)
    out, lse = operator(*arguments, causal, return_lse, gradients, False, None)
    return (out, lse) if return_lse else out


def check_causal(causal: int | None) -> int | None:
    """The length of a chunk. True and False mean what they do to FlashAttention."""
    if causal is None or causal is False:
        return None
    return 1 if causal is True else whole_number("causal", causal)


def check_call(q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float | None) -> float:
    """Check the shapes, dtypes and devices of a call, and return the softmax scale."""
    _check_tensors(q, k, v)
    if kv_lengths is not None:
        _check_lengths(kv_lengths, q)
    return q.shape[3] ** -0.5 if scale is None else positive_number("scale", scale)


def refined_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout,
    kv_lengths: Tensor | None,
    scale: float,
    backend: str,
    far_field: bool,
    choice: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For checked arguments that need no gradients. With `choice`, head `h` runs the layout's head `choice[h]`."""
    check_backend(backend, Feature.FAR_FIELD if far_field else Feature.HEAD_CHOICE)
    arguments = q, k, v, layout.indptr, layout.indices, kv_lengths, layout.q_block, layout.kv_block, scale, backend
    return refined_attention_op(*arguments, None, True, False, far_field, choice)


def _device_layout_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: DeviceLayout,
    kv_lengths: Tensor | None,
    scale: float,
    backend: str,
    far_field: bool,
) -> tuple[Tensor, Tensor]:
    check_backend(backend, Feature.DEVICE_LAYOUT)
    if far_field:
        raise InputError("a DeviceLayout has no far field; leave out far_field, or use a BlockLayout")
    if gradients := needs_gradients(q, k, v):
        check_backend(backend, Feature.GRADIENTS)
    _check_device_layout(layout, q, k)
    if layout.q_order is not None:
        q = q.gather(1, _by_token(layout.q_order, q))
    if layout.kv_order is not None:
        k, v = k.gather(1, _by_token(layout.kv_order, k)), v.gather(1, _by_token(layout.kv_order, v))
    settings = *layout.block_shape, scale, backend, gradients
    out, lse = device_layout_attention_op(q, k, v, layout.mask, kv_lengths, *settings)
    if layout.q_order is not None:  # if the order is no permutation, the queries that it leaves out show as NaN
        out = torch.full_like(out, torch.nan).scatter_(1, _by_token(layout.q_order, out), out)
        lse = torch.full_like(lse, torch.nan).scatter_(2, layout.q_order, lse)
    return out, lse


def _by_token(order: Tensor, like: Tensor) -> Tensor:
    return order.transpose(1, 2)[..., None].expand_as(like)


def _check_device_layout(layout: DeviceLayout, q: Tensor, k: Tensor) -> None:
    (batch, tokens, heads, _), mask = q.shape, layout.mask
    if layout.token_counts != (tokens, k.shape[1]) or len(mask) not in (1, batch) or mask.shape[1] not in (1, heads):
        raise InputError(
            f"a mask of {list(mask.shape)} for {layout.token_counts} tokens does not fit q {list(q.shape)} and k "
            f"{list(k.shape)}, which are [batch, tokens, heads, head_dim]"
        )
    if mask.device != q.device:
        raise InputError(f"the layout is on {mask.device} and q is on {q.device}; make it on q's device")
    for name, order, tensor in (("q_order", layout.q_order, q), ("kv_order", layout.kv_order, k)):
        if order is not None and (order.shape[:2] != (batch, tensor.shape[2]) or order.device != q.device):
            raise InputError(f"{name} must be [{batch}, {tensor.shape[2]}, {tensor.shape[1]}] on {q.device}")


def needs_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor):
            raise InputError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
        if tensor.dim() != 4 or tensor.numel() == 0:
            raise InputError(f"{name} must be a non-empty [batch, tokens, heads, head_dim], not {list(tensor.shape)}")
        if tensor.dtype not in _DTYPES:
            raise InputError(f"{name} has dtype {tensor.dtype}; cast it to bfloat16, float16, float32 or float64")
        if tensor.dtype != q.dtype:
            raise InputError(f"q has dtype {q.dtype} and {name} has {tensor.dtype}; cast them to one dtype")
        if tensor.device != q.device:
            raise InputError(f"q is on {q.device} and {name} is on {tensor.device}; move them to one device")
    if k.shape != v.shape:
        raise InputError(f"k and v must have one shape, not {list(k.shape)} and {list(v.shape)}")
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise InputError(f"q and k must have one batch size and head_dim, not shapes {list(q.shape)}, {list(k.shape)}")
    check_axes(q, k)
    if q.shape[2] % k.shape[2] != 0:
        raise InputError(f"q's {q.shape[2]} heads must be a multiple of k's {k.shape[2]}; heads are the third axis")


def check_axes(q: Tensor, k: Tensor, most_heads: int = _MOST_HEADS) -> None:
    """Refuse tensors whose heads come before their tokens, as in torch's attention. The batch axis is optional.

    The sign of that mistake is more than `most_heads` heads, and several times as many heads as tokens.
    """
    tokens, heads = max(q.shape[-3], k.shape[-3]), max(q.shape[-2], k.shape[-2])
    if heads > most_heads and heads >= _HEADS_PER_TOKEN * tokens:
        batch, swap = ("batch, ", "1, 2") if q.dim() == 4 else ("", "0, 1")
        raise InputError(
            f"q {list(q.shape)} and k {list(k.shape)} would have {heads} heads of only {tokens} tokens. Tensors are "
            f"[{batch}tokens, heads, head_dim], so use .transpose({swap}) on q, k and v, and on the result. If these "
            f"are heads after all, pass at most {most_heads} in one call"
        )


def check_layout(layout: BlockLayout, tokens: int, kv_tokens: int, heads: int, name: str = "the layout") -> None:
    if not isinstance(layout, BlockLayout):
        raise InputError(
            f"{name} must be a BlockLayout, not {type(layout).__name__}; use radial_layout or BlockLayout.from_dense"
        )
    if layout.q_tokens != tokens or layout.kv_tokens != kv_tokens:
        fix = "build a layout for this size, text tokens included"
        if layout.q_tokens == heads:
            fix = "tensors are [batch, tokens, heads, head_dim], so use .transpose(1, 2)"
        raise InputError(
            f"{name} is for {layout.q_tokens} x {layout.kv_tokens} tokens, "
            f"but q has {tokens} and k has {kv_tokens}; {fix}"
        )
    if layout.heads is not None and layout.heads not in (1, heads):
        raise InputError(
            f"{name} has {layout.heads} heads and q has {heads}; give a mask for each query head, or share one"
        )


def _check_lengths(kv_lengths: Tensor, q: Tensor) -> None:
    if not isinstance(kv_lengths, Tensor) or kv_lengths.dtype not in _LENGTH_DTYPES:
        got = kv_lengths.dtype if isinstance(kv_lengths, Tensor) else type(kv_lengths).__name__
        raise InputError(f"kv_lengths must be an integer tensor, not {got}")
    if kv_lengths.shape != q.shape[:1]:
        raise InputError(f"kv_lengths must have shape [{q.shape[0]}], one for each item, not {list(kv_lengths.shape)}")
    if kv_lengths.device != q.device:
        raise InputError(f"kv_lengths is on {kv_lengths.device} and q is on {q.device}; use kv_lengths.to(q.device)")

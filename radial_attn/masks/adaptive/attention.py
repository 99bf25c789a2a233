"""`adaptive_attention`: check a call, then hand it to the operator."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from radial_attn.backends import check_backend, choose_backend
from radial_attn.backends.base import Feature
from radial_attn.backends.machine import working_on
from radial_attn.errors import InputError, share, whole_number
from radial_attn.grid import ceil_div
from radial_attn.masks.adaptive.arrangement import Arrangement, arrange, problem_of
from radial_attn.masks.adaptive.kernels.method import BLOCK
from radial_attn.masks.adaptive.rule import DEFAULT_DENSITY, AdaptiveRule
from radial_attn.ops.attention import check_axes, check_call, needs_gradients
from radial_attn.ops.plan_cache import planning_op
from radial_attn.ops.recall import SAMPLED_QUERIES, block_weights
from radial_attn.ops.sampling import spread

# Fewer than the other operators allow, because here no layout or offsets confirm which axis holds the tokens.
_MOST_HEADS = 64


def adaptive_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    density: float = DEFAULT_DENSITY,
    leading: int = 0,
    trailing: int = 0,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """An approximation of dense attention that finds its own blocks, from the contents of `q`, `k` and `v`.

    Each head regroups its tokens into blocks of 128 similar ones. A block of queries attends exactly to the key blocks
    that matter most to it, and to summaries of all the others. So it hides no key, and cannot stand in for a mask.

    Args:
        q: `[batch, tokens, heads, head_dim]`, with any strides, after any norm and rotary embedding.
        k: `[batch, kv_tokens, kv_heads, head_dim]`, where `kv_heads` divides `heads`.
        v: Shaped like `k`.
        density: The share of the video's key blocks that each block of queries keeps. 1 gives dense attention.
        leading: The number of tokens at the start, such as text, that see and are seen by every token exactly.
        trailing: The same at the end, any padding among them included.
        kv_lengths: Integers `[batch]` on `q`'s device. Tokens at or past an item's length have no effect on the others,
            whatever they hold. Their own rows are computed dense, so much padding costs time.
        scale: Multiplies the scores; `head_dim ** -0.5` by default.
        backend: `"auto"` takes the fastest 16-bit backend. A named one runs or raises `BackendError`.

    Returns:
        A contiguous tensor shaped like `q`. The same inputs give the same bits, alone or in a batch.

    Raises:
        InputError: The tensors do not fit each other or the exact tokens, have their heads before their tokens, or
            need gradients.
        BackendError: The named backend cannot run this call on this machine.

    Example:
        >>> q = k = v = torch.randn(1, 2048 + 77, 2, 64)
        >>> adaptive_attention(q, k, v, density=0.25, trailing=77).shape
        torch.Size([1, 2125, 2, 64])
    """
    scale = check_call(q, k, v, kv_lengths, scale)
    check_axes(q, k, _MOST_HEADS)
    return attend_adaptively(q, k, v, kv_lengths, checked_rule(q, k, density, leading, trailing), scale, backend)[0]


def checked_rule(q: Tensor, k: Tensor, density: float, leading: int, trailing: int) -> AdaptiveRule:
    density = share("density", density, "the share of blocks to keep")
    leading, trailing = whole_number("leading", leading, minimum=0), whole_number("trailing", trailing, minimum=0)
    if leading + trailing > min(q.shape[1], k.shape[1]):
        raise InputError(
            f"leading={leading} and trailing={trailing} are more tokens than q {list(q.shape)} and k {list(k.shape)} "
            "both have; tensors are [batch, tokens, heads, head_dim]"
        )
    return AdaptiveRule(density, leading, trailing)


def attend_adaptively(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor | None,
    rule: AdaptiveRule,
    scale: float,
    backend: str,
    measure: bool = False,
) -> tuple[Tensor, Tensor]:
    """For checked arguments: the output, and with `measure` the recall `[heads, 1]`, as the minimum over the batch."""
    check_backend(backend, Feature.ADAPTIVE)
    if needs_gradients(q, k, v):
        raise InputError(
            "adaptive attention has no gradients; train with a radial pattern, or generate under torch.no_grad()"
        )
    return _adaptive_op(q, k, v, kv_lengths, rule.density, rule.leading, rule.trailing, scale, backend, measure)


# This stays out of CUDA graphs too, because the reference backend synchronises with the device.
@planning_op("radial_attn::adaptive_attention")
def _adaptive_op(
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
) -> tuple[Tensor, Tensor]:
    rule, problem = AdaptiveRule(density, leading, trailing), problem_of(q)
    with working_on(q.device):
        chosen, recall = choose_backend(backend, problem), q.new_ones((q.shape[2], 1), dtype=torch.float32)
        if rule.share_kept(q.shape[1], k.shape[1]) == 1:
            full = q.new_ones((1, ceil_div(q.shape[1], BLOCK), ceil_div(k.shape[1], BLOCK)), dtype=torch.bool)
            return chosen.forward(chosen.plan_on_device(full, problem, q, k), q, k, v, kv_lengths, scale)[0], recall
        out = q.new_empty(q.shape)
        for part in arrange(q, k, v, kv_lengths, rule, scale, chosen):
            part.attend(chosen, scale, out)
            if measure:
                recall[part.heads, 0] = recall[part.heads, 0].minimum(_recall(part, scale, chosen.gpu_kernels))
            del part  # free its memory before the next one is built
    return out, recall


def _recall(part: Arrangement, scale: float, use_kernels: bool) -> Tensor:
    """Each head's recall, measured on queries sampled from all its sorted blocks."""
    heads = torch.arange(part.q.shape[2], device=part.q.device)
    places = spread(SAMPLED_QUERIES, part.counts[0].long() * BLOCK, heads.device)
    queries = part.q[:, part.q_order[:, places].T.long(), heads]
    weights = block_weights(queries, part.k, part.length, BLOCK, scale, use_kernels)[0]
    return (weights * part.kept(places // BLOCK)).sum(2).mean(1)


@_adaptive_op.register_fake
def _shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[2], 1), dtype=torch.float32)


@register_flop_formula(torch.ops.radial_attn.adaptive_attention)
def _flops(q: torch.Size, k: torch.Size, *arguments: Any, **_: Any) -> int:
    """Count only the blocks that are computed exactly, as `sparse_attention` does."""
    return round(4 * q.numel() * k[1] * AdaptiveRule(*arguments[2:5]).share_kept(q[1], k[1]))

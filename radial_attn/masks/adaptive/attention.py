"""`adaptive_attention`: check a call, then hand it to the operator."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from radial_attn.backends import check_backend, choose_backend
from radial_attn.backends.base import Backend, Feature
from radial_attn.backends.machine import working_on
from radial_attn.errors import InputError, check_tolerance, share, whole_number
from radial_attn.grid import TokenGrid, ceil_div
from radial_attn.masks.adaptive.arrangement import Arrangement, arrange, problem_of
from radial_attn.masks.adaptive.compiling import compile_kernels
from radial_attn.masks.adaptive.kernels.method import BLOCK
from radial_attn.masks.adaptive.precision import backend_for, exact_kernels
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.tolerance.call import CheckedItem, stand_by
from radial_attn.masks.adaptive.training import attend_with_gradients
from radial_attn.masks.checks import HeadChecks, Kind
from radial_attn.masks.support import TOLERANCE, Use, why_unsupported
from radial_attn.ops.attention import check_axes, check_call, needs_gradients
from radial_attn.ops.dense import torch_attention
from radial_attn.ops.plan_cache import planning_op
from radial_attn.parallel.peers import Peers

# Fewer than the other operators allow, because here no layout or offsets confirm which axis holds the tokens.
_MOST_HEADS = 64


def adaptive_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    density: float | None = None,
    leading: int = 0,
    trailing: int = 0,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    backend: str = "auto",
    *,
    tolerance: float | None = None,
    grid: TokenGrid | None = None,
) -> Tensor:
    """An approximation of dense attention that finds its own blocks, from the contents of `q`, `k` and `v`.

    Each head regroups its tokens into blocks of 128 similar ones. A block of queries attends exactly to the key blocks
    that matter most to it, and to summaries of all the others. So it hides no key, and cannot stand in for a mask.

    Without a `tolerance` it is differentiable in `q`, `k` and `v`, with the order and the blocks held fixed.

    Args:
        q: `[batch, tokens, heads, head_dim]`, with any strides, after any norm and rotary embedding.
        k: `[batch, kv_tokens, kv_heads, head_dim]`, where `kv_heads` divides `heads`.
        v: Shaped like `k`.
        density: The share of the video's key blocks that each block of queries keeps, by default 0.15. 1 gives dense
            attention. With a `tolerance` it is a ceiling on the mean over the heads, and by default there is none.
        leading: The number of tokens at the start, such as text, that see and are seen by every token exactly.
        trailing: The same at the end, any padding among them included.
        kv_lengths: Integers `[batch]` on `q`'s device. Tokens at or past an item's length have no effect on the others,
            whatever they hold. Their own rows are computed dense, so much padding costs time.
        scale: Multiplies the scores; `head_dim ** -0.5` by default.
        backend: `"auto"` takes the fastest 16-bit backend, or `int8` where that is faster and the `tolerance` has room
            for its rounding. A named one runs or raises `BackendError`.
        tolerance: The relative L2 error that each batch item may have against dense attention. The call tries every
            head on a sample of the queries, and gives it the fewest blocks that hold this, up to all of them.
        grid: Where the video lies among the tokens, in place of `leading` and `trailing`. With a `tolerance`, a head
            may then run a radial mask.

    Returns:
        A contiguous tensor shaped like `q`. The same inputs give the same bits, alone or in a batch.

    Raises:
        InputError: The tensors do not fit each other or the exact tokens, have their heads before their tokens, or
            need gradients under a `tolerance`.
        BackendError: The named backend cannot run this call on this machine.

    Example:
        >>> q = k = v = torch.randn(1, 2048 + 77, 2, 64)
        >>> adaptive_attention(q, k, v, density=0.25, trailing=77).shape
        torch.Size([1, 2125, 2, 64])
        >>> adaptive_attention(q, k, v, tolerance=0.03, grid=TokenGrid(8, 256, text_tokens=77)).shape
        torch.Size([1, 2125, 2, 64])
    """
    scale = check_call(q, k, v, kv_lengths, scale)
    check_axes(q, k, _MOST_HEADS)
    rule = checked_rule(q, k, density, leading, trailing, tolerance, grid)
    is_short = backend == "auto" and rule.why_no_gain(q.shape[1], k.shape[1], q.device)
    if is_short and kv_lengths is None and not needs_gradients(q, k, v):  # the operator would add a tenth to its time
        return torch_attention(None, scale, q, k, v).to(q.dtype).contiguous()
    return attend_adaptively(q, k, v, kv_lengths, rule, scale, backend)[0]


def checked_rule(
    q: Tensor,
    k: Tensor,
    density: float | None,
    leading: int,
    trailing: int,
    tolerance: float | None,
    grid: TokenGrid | None,
) -> AdaptiveRule:
    density = None if density is None else share("density", density, "the share of blocks to keep")
    tolerance = None if tolerance is None else check_tolerance(tolerance)
    ends = whole_number("leading", leading, minimum=0), whole_number("trailing", trailing, minimum=0)
    rule = AdaptiveRule.of(density, tolerance, *ends)
    if grid is not None:
        if not isinstance(grid, TokenGrid) or (grid.query_tokens, grid.tokens) != (q.shape[1], k.shape[1]):
            raise InputError(
                f"grid must be a TokenGrid of as many tokens as q {list(q.shape)} and k {list(k.shape)}, not {grid!r}"
            )
        if grid.causal is not None:
            raise InputError("adaptive attention hides no key, and this grid has causal chunks; use sparse_attention")
        rule = rule.on_grid(grid)
        if ends not in ((0, 0), (rule.leading, rule.trailing)):
            raise InputError(f"leading={leading} and trailing={trailing} contradict {grid!r}; give only the grid")
    if rule.leading + rule.trailing > min(q.shape[1], k.shape[1]):
        raise InputError(
            f"leading={rule.leading} and trailing={rule.trailing} are more tokens than q {list(q.shape)} and "
            f"k {list(k.shape)} both have; tensors are [batch, tokens, heads, head_dim]"
        )
    return rule


def attend_adaptively(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor | None,
    rule: AdaptiveRule,
    scale: float,
    backend: str,
    measure: bool = False,
    reports: bool = False,
    peers: Peers | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Make a call whose arguments are checked.

    Returns:
        The output. With `measure`, the recall `[heads, 1]`, as the minimum over the batch. With a tolerance and
        `reports`, the fields of `HeadChecks` as `[batch, heads, fields]`.
    """
    check_backend(backend, Feature.ADAPTIVE)
    if needs_gradients(q, k, v):
        if rule.tolerance is not None:
            raise InputError(why_unsupported([Use.GRADIENTS], [TOLERANCE]))
        check_backend(backend, Feature.GRADIENTS)
        out, recall = attend_with_gradients(q, k, v, kv_lengths, rule, scale, backend, measure)
        return out, recall, _measurements(q, False, False, None)[1]
    numbers = rule.density, rule.leading, rule.trailing, rule.tolerance, rule.frames, rule.tokens_per_frame
    group, heads = (None, None) if peers is None or rule.tolerance is None else (peers.group, list(peers.heads))
    return _adaptive_op(q, k, v, kv_lengths, *numbers, scale, backend, measure, reports, group, heads)


def arrangements(
    q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, rule: AdaptiveRule, scale: float, backend: Backend[Any]
) -> Iterator[Arrangement]:
    """The blocks that a call attends to, with or without a tolerance. The sequences must have a whole video block."""
    if rule.tolerance is None:
        yield from arrange(q, k, v, kv_lengths, rule, scale, backend)
    else:
        for item in range(len(q)):
            yield from CheckedItem(item, q, k, v, kv_lengths, rule, scale, backend).arrange()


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
    tolerance: float | None,
    frames: int,
    tokens_per_frame: int,
    scale: float,
    backend: str,
    measure: bool,
    reports: bool,
    peer_group: str | None,
    peer_heads: list[int] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    rule = AdaptiveRule(density, leading, trailing, tolerance, frames, tokens_per_frame)
    sizes = q.shape[1], k.shape[1]
    problem = problem_of(q)
    peers = None if peer_group is None or peer_heads is None else Peers(peer_group, tuple(peer_heads))
    with working_on(q.device):
        recall, checks = _measurements(q, measure, reports, peer_heads)
        recall.fill_(1)
        if rule.is_dense(*sizes) or (backend == "auto" and rule.why_no_gain(*sizes, q.device)):
            if reports:
                fields = HeadChecks(*checks.zero_().unbind(2))
                fields.density.fill_(1)
                fields.kind.fill_(Kind.DENSE)
            return _dense(q, k, v, kv_lengths, rule, scale, choose_backend(backend, problem)), recall, checks
        compile_kernels(q, k, v, kv_lengths, rule, scale, backend)
        chosen = backend_for(backend, tolerance, q.shape[1] * k.shape[1], problem)
        exact = None if chosen.exact or tolerance is None else exact_kernels(problem)
        # The output is allocated as late as possible, so that the probes can use its memory first.
        output = functools.cache(lambda: q.new_empty(q.shape))

        def attend(parts: Iterator[Arrangement]) -> None:
            for part in parts:
                part.attend(chosen, scale, output())
                if measure:
                    part.lower_recall(recall, scale, chosen.gpu_kernels)
                del part  # free its memory before the next one is built

        if tolerance is None:
            attend(arrange(q, k, v, kv_lengths, rule, scale, chosen))
            return output(), recall, checks.zero_()
        for item in range(len(q)):
            if peers is not None and not q.shape[2]:
                stand_by(peers, exact is not None, checks[item] if reports else None, q.device)
                continue
            checked = CheckedItem(item, q, k, v, kv_lengths, rule, scale, chosen, peers)
            attend(checked.arrange())
            if exact is not None:
                checked.mend(output(), exact)
            if reports:
                checks[item] = checked.checks(output())
            del checked
        return output(), recall, checks


def _measurements(q: Tensor, measure: bool, reports: bool, peer_heads: list[int] | None) -> tuple[Tensor, Tensor]:
    """Room for the recall and the checks. What is not asked for is empty, so that filling it launches nothing."""
    checks = len(q) if reports else 0, sum(peer_heads) if peer_heads else q.shape[2], len(HeadChecks._fields)
    return q.new_empty((q.shape[2], int(measure)), dtype=torch.float32), q.new_empty(checks, dtype=torch.float32)


def _dense(
    q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, rule: AdaptiveRule, scale: float, backend: Backend[Any]
) -> Tensor:
    """Under a tolerance this is never quantised, since no probe measures it."""
    problem = problem_of(q)
    if not q.numel():
        return q.new_empty(q.shape)
    if rule.tolerance is not None and kv_lengths is None:
        return torch_attention(None, scale, q, k, v).contiguous()
    if rule.tolerance is not None and not backend.exact:
        backend = choose_backend("auto", problem)
    full = q.new_ones((1, ceil_div(q.shape[1], BLOCK), ceil_div(k.shape[1], BLOCK)), dtype=torch.bool)
    return backend.forward(backend.plan_on_device(full, problem, q, k), q, k, v, kv_lengths, scale)[0]


@_adaptive_op.register_fake
def _shapes(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, measure, reports, _, peer_heads = arguments
    return q.new_empty(q.shape), *_measurements(q, measure, reports, peer_heads)


def _flops(products: int) -> Callable[..., int]:
    """Count only the exact blocks, as `sparse_attention` does. A tolerance counts as its ceiling."""

    def formula(q: torch.Size, k: torch.Size, *arguments: Any, **_: Any) -> int:
        return round(2 * products * q.numel() * k[1] * AdaptiveRule(*arguments[2:5]).share_kept(q[1], k[1]))

    return formula


_OPERATORS = torch.ops.radial_attn
register_flop_formula([_OPERATORS.adaptive_attention, _OPERATORS.adaptive_attention_forward])(_flops(2))
register_flop_formula(_OPERATORS.adaptive_attention_backward)(_flops(5))

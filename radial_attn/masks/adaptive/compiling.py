"""Adaptive attention has over 20 kernels, so the first call of each kind compiles them side by side."""

from typing import Any

from torch import Tensor

from radial_attn.backends.base import Backend
from radial_attn.backends.rehearsal import rehearse_once
from radial_attn.masks.adaptive.arrangement import arrange, problem_of
from radial_attn.masks.adaptive.precision import LEAST_TOLERANCE, backend_for, exact_kernels
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.tolerance.call import CheckedItem


def compile_kernels(
    q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, rule: AdaptiveRule, scale: float, name: str
) -> None:
    """If a later call of the same kind needs a kernel that the first did not, that one is compiled at its launch."""

    def call() -> None:
        # The backend is chosen within the rehearsal, because trying one out takes a kernel too.
        backend = backend_for(name, rule.tolerance, q.shape[1] * k.shape[1], problem_of(q))
        if backend.gpu_kernels:
            attend_first_item(q, k, v, kv_lengths, rule, scale, backend)

    sizes = q.shape[1].bit_length(), k.shape[1].bit_length(), q.shape[2:]
    has_room = None if rule.tolerance is None else rule.tolerance >= LEAST_TOLERANCE
    rehearse_once((name, q.dtype, sizes, kv_lengths is None, has_room, bool(rule.frames)), q.device, call)


def attend_first_item(
    q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, rule: AdaptiveRule, scale: float, backend: Backend[Any]
) -> None:
    """Make every launch of a call and drop the result. Unlike the real call, this exchanges nothing between ranks."""
    inputs = q[:1], k[:1], v[:1], kv_lengths, rule, scale, backend
    checked = None if rule.tolerance is None else CheckedItem(0, *inputs)
    out = q.new_empty(q[:1].shape)
    for part in arrange(*inputs) if checked is None else checked.arrange():
        part.attend(backend, scale, out)
        del part  # free its memory before the next one is built
    if checked is not None:
        if not backend.exact:
            checked.mend(out, exact_kernels(problem_of(q)))
        checked.checks(out)

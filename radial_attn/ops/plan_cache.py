"""The cache of backends' plans. A plan is made once for a layout and a device, and is freed with the layout."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from radial_attn.backends.base import Plan
from radial_attn.grid import ceil_div
from radial_attn.layout import BlockLayout

# Keyed by the storage of a layout's `indices`, because autograd saves only an alias of that tensor.
_plans = WeakIdKeyDictionary()

# Defines an operator that keeps plans. torch.compile must leave it out of CUDA graphs, which would reuse a plan's
# memory, and would replay the old layout's kernels after the layout, a CPU tensor, had changed.
planning_op = functools.partial(torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))


@dataclass(frozen=True)
class _Planned(Generic[Plan]):
    plan: Plan
    stream: torch.cuda.Stream | None  # where the plan's uploads were queued
    uploaded: Any  # an event after them


def layout_of(indptr: Tensor, indices: Tensor, tokens: int, kv_tokens: int, q_block: int, kv_block: int) -> BlockLayout:
    """The layout whose arrays an operator was given. It holds copies of them, as `cached_plan` needs."""
    heads = (len(indptr) - 1) // ceil_div(tokens, q_block)
    return BlockLayout(
        indptr, indices, tokens, (q_block, kv_block), kv_tokens=kv_tokens, heads=heads if heads > 1 else None
    )


def cached_plan(indices: Tensor, key: Hashable, device: torch.device, make: Callable[[], Plan]) -> Plan:
    """What `make` returned for this layout and key. It must not refer to `indices`, or neither is ever freed."""
    plans: dict[Hashable, _Planned[Plan]] = _plans.setdefault(indices.untyped_storage(), {})
    stream = torch.cuda.current_stream() if device.type == "cuda" else None
    if key not in plans:
        with torch.inference_mode(False), torch.no_grad():
            plans[key] = _Planned(make(), stream, None if stream is None else stream.record_event())
    planned = plans[key]
    # A graph capture has already waited for all earlier work, and may not wait for an outside event.
    if stream != planned.stream and not torch.cuda.is_current_stream_capturing():
        planned.uploaded.wait()
    return planned.plan

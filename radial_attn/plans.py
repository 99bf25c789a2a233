"""The cache of backends' plans. A plan is made once for a layout and a device, and goes when the layout does."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# Keyed by the storage of a layout's `indices`, which the aliases that autograd saves also have.
_plans = WeakIdKeyDictionary()


@dataclass(frozen=True)
class _Planned:
    plan: Any
    stream: torch.cuda.Stream | None  # where the plan's uploads were queued
    uploaded: Any  # an event after them


def cached_plan(indices: Tensor, key: Hashable, device: torch.device, make: Callable[[], Any]) -> Any:
    """What `make` returned for this layout and key. It must not refer to `indices`, or neither is ever freed."""
    plans: dict[Hashable, _Planned] = _plans.setdefault(indices.untyped_storage(), {})
    stream = torch.cuda.current_stream() if device.type == "cuda" else None
    if key not in plans:
        with torch.inference_mode(False), torch.no_grad():
            plans[key] = _Planned(make(), stream, None if stream is None else stream.record_event())
    planned = plans[key]
    # A graph capture has already waited for all earlier work, and may not wait for an outside event.
    if stream != planned.stream and not torch.cuda.is_current_stream_capturing():
        planned.uploaded.wait()
    return planned.plan

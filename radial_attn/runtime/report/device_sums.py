"""`DeviceSums`: running totals that stay on the device until a report is made, so that no forward waits for them."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)


class DeviceSums(Generic[Key]):
    """A total for each key. A model repeats its forwards, so a key that names a forward's layers comes again."""

    def __init__(self, combine: Callable[[Tensor, Tensor], Tensor] = torch.add) -> None:
        self._combine = combine
        self._totals: dict[tuple[Key, torch.device, torch.Size], Tensor] = {}

    def add(self, key: Key, values: Tensor) -> None:
        """`values` may be kept, so it must not be the output of a CUDA graph, which the next replay overwrites."""
        total = self._totals.get(place := (key, values.device, values.shape))
        self._totals[place] = values if total is None else self._combine(total, values)

    def read(self) -> list[tuple[Key, Any]]:
        """The totals as nested lists. A key has one for each device and shape. This synchronises with the GPU."""
        return [(key, total.tolist()) for (key, _, _), total in list(self._totals.items())]

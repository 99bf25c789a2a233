"""The peak memory of a function's tensors, found by running it on meta tensors, which have sizes and no contents."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Activations(NamedTuple):
    """Bytes of the tensors that a forward makes.

    Attributes:
        peak: The most that are alive at once.
        in_attention: The most that are alive during a call of self-attention, its output included.
        qkv: That call's Q, K and V.
    """

    peak: int
    in_attention: int
    qkv: int


@torch.no_grad()
def trace(forward: Callable[[], object]) -> Activations:
    with _Allocations() as allocations, _FusedKernels(allocations) as kernels:
        forward()
    return Activations(allocations.peak, *kernels.attention)


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.alive = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:  # or else it is a view, or was written in place
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, Tensor)]
    return {id(storage): storage for storage in storages}


class _FusedKernels(TorchFunctionMode):
    """On a GPU these are single kernels that allocate only their result. On meta tensors torch would spell them out."""

    def __init__(self, allocations: _Allocations) -> None:
        super().__init__()
        self.allocations, self.attention = allocations, (0, 0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func not in (F.scaled_dot_product_attention, F.rms_norm, torch.rms_norm):
            return func(*args, **(kwargs or {}))
        given = {**dict(zip(("query", "key"), args, strict=False)), **(kwargs or {})}
        result = torch.empty_like(given["query"])
        if func is F.scaled_dot_product_attention and given["query"].shape == given["key"].shape:
            self.attention = max(self.attention, (self.allocations.alive, 3 * result.nbytes))
        return result

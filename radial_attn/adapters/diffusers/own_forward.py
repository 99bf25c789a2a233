"""Giving one module a `forward` of ours. Its class stays, since diffusers' caches and guidance look classes up."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


class OwnForward:
    """Stands in for a module's `forward`, and calls `forward(module, ...)`. Unlike a closure, it can be pickled."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module, self.forward = module, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Step caches tell the kinds of block apart by their arguments."""
        return inspect.signature(type(self.module).forward.__get__(self.module))


def runs_class_forward(module: nn.Module) -> bool:
    """Hooks that have been removed leave the class's `forward` bound to the instance."""
    return getattr(module.forward, "__func__", None) is type(module).forward


def set_forward(module: nn.Module, forward: Callable[..., Any], is_block: bool) -> None:
    """Have `forward(module, ...)` run in place of the class's, unless another tool has wrapped or replaced that."""
    if isinstance(module.forward, OwnForward):
        module.forward.forward = forward
    elif runs_class_forward(module):
        # Within a block, torch.compile guards on an object's identity, so no two blocks would share a graph.
        own = OwnForward(module, forward)
        module.forward = own if is_block else own.__call__

"""Gradient checkpointing runs a block again in the backward pass, when later forwards may have changed its route."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from radial_attn.adapters.diffusers.compiling import compile_switch
from radial_attn.adapters.diffusers.internals import CHECKPOINT_ATTRIBUTE
from radial_attn.adapters.diffusers.processor import Patched
from radial_attn.runtime.per_thread import PerThread


class RouteKeeper:
    """Wraps a diffusers model's checkpoint function, so that the second run of a block takes the first run's routes."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint = checkpoint

    @classmethod
    def install(cls, transformer: Any) -> None:
        checkpoint = getattr(transformer, CHECKPOINT_ATTRIBUTE, None)
        if checkpoint is not None and not isinstance(checkpoint, cls):
            setattr(transformer, CHECKPOINT_ATTRIBUTE, cls(checkpoint))

    @classmethod
    def uninstall(cls, transformer: Any) -> None:
        if isinstance(keeper := getattr(transformer, CHECKPOINT_ATTRIBUTE, None), cls):
            setattr(transformer, CHECKPOINT_ATTRIBUTE, keeper.checkpoint)

    def __call__(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a compiled backward graph has the routes built in
            return self.checkpoint(block, *args, **kwargs)
        return self.checkpoint(_Pinned(block), *args, **kwargs)


class _Pinned(nn.Module):
    """Runs a block, on any thread, with the routes and the compile switch that it had when this wrapper was made."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        processors = (getattr(module, "processor", None) for module in block.modules())
        slots: list[PerThread[Any] | None] = [p._radial_layer.calls for p in processors if isinstance(p, Patched)]
        self.pinned = {slot: slot.get() for slot in (*slots, compile_switch(block)) if slot is not None}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        previous = {slot: slot.swap(value) for slot, value in self.pinned.items()}
        try:
            return self.block(*args, **kwargs)
        finally:
            for slot, value in previous.items():
                slot.swap(value)

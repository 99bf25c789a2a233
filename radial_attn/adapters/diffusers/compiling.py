"""`compile=True`: torch.compile on each repeated block, with one graph for all blocks of a class."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config

from radial_attn.runtime.per_thread import PerThread

# Each size takes up to two static graphs, dense and sparse. At torch's default of 8, a fifth size would run eagerly.
_GRAPH_LIMIT = 256


class CompiledCall:
    """A compiled block. Like `Module.compile`, it lives in `_compiled_call_impl`, which copies and pickles omit.

    `switch` is off on a thread whose pipeline shares the block without `compile=True`. The original block runs there.
    """

    def __init__(self, block: nn.Module, any_length: bool, switch: PerThread[bool]) -> None:
        self.previous, self.switch = block._compiled_call_impl, switch
        self.plain = self.previous or block._call_impl
        self.compiled = torch.compile(block._call_impl, dynamic=any_length)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.switch.get():
            return self.plain(*args, **kwargs)
        limit = max(_GRAPH_LIMIT, torch._dynamo.config.recompile_limit)
        # Duck shaping gives equal sizes one symbol, which could tie the prompt's length to an unrelated dimension.
        no_duck_shapes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with torch._dynamo.config.patch(recompile_limit=limit), no_duck_shapes:
            return self.compiled(*map(_restrided, args), **{name: _restrided(value) for name, value in kwargs.items()})


def compile_block(block: Any, any_length: bool = False, switch: PerThread[bool] | None = None) -> None:
    if not isinstance(block._compiled_call_impl, CompiledCall):
        block._compiled_call_impl = CompiledCall(block, any_length, switch or PerThread(True))


def compile_switch(block: Any) -> PerThread[bool] | None:
    return call.switch if isinstance(call := block._compiled_call_impl, CompiledCall) else None


def uncompile_block(block: Any) -> None:
    if isinstance(call := block._compiled_call_impl, CompiledCall):
        del block._compiled_call_impl
        if call.previous is not None:
            block._compiled_call_impl = call.previous


def _restrided(value: Any) -> Any:
    """Hidden states with standard strides. The first block's strides often differ, which would force a recompile."""
    if isinstance(value, Tensor) and value.dim() == 3:
        value = value.contiguous().view(-1).view(value.shape)  # the views also reset the stride of a batch of one
        return value if value.requires_grad else value.detach()  # a dynamic graph also guards on a view's base
    return value

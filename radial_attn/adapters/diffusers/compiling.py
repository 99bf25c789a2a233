"""`compile=True`: torch.compile on each repeated block, with one graph for all blocks of a class."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config

from radial_attn.runtime.per_thread import PerThread

# Each size takes up to two static graphs, dense and sparse. At torch's default of 8, a fifth size would run eagerly.
_GRAPH_LIMIT = 256


class CompiledCall:
    """Takes the place where `Module.compile` keeps its function, which copies and pickles of a module leave out.

    A thread whose `switch` is off runs the block as it was, since it serves a pipeline that has not asked to compile.
    """

    def __init__(self, block: nn.Module, any_length: bool, switch: PerThread[bool]) -> None:
        self.previous, self.switch = block._compiled_call_impl, switch
        self.plain = self.previous or block._call_impl
        self.compiled = torch.compile(block._call_impl, dynamic=any_length)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.switch.get():
            return self.plain(*args, **kwargs)
        limit = max(_GRAPH_LIMIT, torch._dynamo.config.recompile_limit)
        # With duck shapes, a graph would hold only while the first prompt's length equalled some other size.
        no_duck_shapes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with torch._dynamo.config.patch(recompile_limit=limit), no_duck_shapes:
            return self.compiled(*map(_plain, args), **{name: _plain(value) for name, value in kwargs.items()})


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


def _plain(value: Any) -> Any:
    """Hidden states with standard strides. The first block's often differ from the rest, which would cost a graph."""
    if isinstance(value, Tensor) and value.dim() == 3:
        value = value.contiguous().view(-1).view(value.shape)  # the views also reset the stride of a batch of one
        return value if value.requires_grad else value.detach()  # a graph for any length looks at a view's base too
    return value

"""Finding the attention function that ComfyUI would have called without our node, to use it for dense calls.

ComfyUI's dispatcher, `wrap_attn`, takes the first of three: a node's override, the attention that the checkpoint
selects for the layer (`preferred_attention`), and the function that the model called. An override is not given the
second, and its `container_function` is not given the third either. So we read both from the dispatcher's stack frame.
That avoids modifying ComfyUI's modules or the model, which other branches of a workflow share.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from radial_attn.adapters.comfyui import host

OVERRIDE = "optimized_attention_override"  # its key in ComfyUI's `transformer_options`
Attention = Callable[..., Tensor]
_OWN = "ComfyUI's own attention"


class Container(Protocol):
    """ComfyUI's `AttentionTensorContainer`. It holds a tensor's only reference, so `take` lets the caller free it."""

    def peek(self) -> Tensor: ...

    def take(self) -> Tensor: ...


class Destination(NamedTuple):
    """A dense attention function, `attend`, which takes Q, K and V as tensors or in their containers.

    `is_guess` is True if ComfyUI's dispatcher was not found on the stack, and its global attention is used instead.
    """

    name: str
    attend: Attention
    is_guess: bool = False


def peek(held: Tensor | Container) -> Tensor:
    return held if isinstance(held, Tensor) else held.peek()


def take(held: Tensor | Container) -> Tensor:
    return held if isinstance(held, Tensor) else held.take()


def destination(func: Attention | None, previous: Attention | None, is_only_override: bool) -> Destination:
    """The function that ComfyUI would have used for the current attention call.

    Args:
        func: The function that ComfyUI passes to an override. None if it passes containers.
        previous: The override that the node has replaced, if there was one.
        is_only_override: False if another node has wrapped our override in its own during the forward.
    """
    dispatcher = _dispatcher_variables()
    called = func or dispatcher.get("wrapper") or host.global_attention()
    is_guess = func is None and not dispatcher
    if previous is not None:
        return Destination(_OWN, partial(_through, previous, func or dispatcher.get("func") or called), is_guess)
    preferred = dispatcher.get("preferred_attention")
    if is_only_override and preferred is not None and preferred.function is not None:
        method = getattr(preferred, "method", None)
        return Destination("the checkpoint's own attention" + (f" ({method})" if method else ""), preferred.function)
    return Destination(_OWN, called, is_guess)


def _through(override: Attention, func: Attention, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Call another node's override as ComfyUI would."""
    if not isinstance(q, Tensor) and hasattr(override, "container_function"):
        return override.container_function(q, k, v, *args, **kwargs)
    return override(func, take(q), take(k), take(v), *args, **kwargs)


def _dispatcher_variables() -> Mapping[str, Any]:
    """The locals of the nearest `wrap_attn` wrapper on the stack, known by its free variables `func` and `wrapper`."""
    frame = inspect.currentframe()
    while frame is not None and not {"func", "wrapper"}.issubset(frame.f_code.co_freevars):
        frame = frame.f_back
    return {} if frame is None else frame.f_locals

"""Where ComfyUI would have sent an attention call if the node were not there.

ComfyUI's dispatcher, `wrap_attn`, takes the first of three: a node's override, the attention that the checkpoint
selects for the layer (`preferred_attention`), and the function that the model called. It does not pass the second to an
override, and it passes neither to an override's `container_function`. So they are read from its stack frame, which
leaves ComfyUI's modules and the model, which other branches of a workflow share, as they are.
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
    """ComfyUI's `AttentionTensorContainer`. It holds a tensor's only reference, so whoever takes that can free it."""

    def peek(self) -> Tensor: ...

    def take(self) -> Tensor: ...


class Destination(NamedTuple):
    """`attend` takes the model's arguments, as tensors or as the containers in which they came.

    `is_guess` says that ComfyUI's dispatcher was not found, so that its global attention stands in.
    """

    name: str
    attend: Attention
    is_guess: bool = False


def peek(held: Tensor | Container) -> Tensor:
    return held if isinstance(held, Tensor) else held.peek()


def take(held: Tensor | Container) -> Tensor:
    return held if isinstance(held, Tensor) else held.take()


def destination(func: Attention | None, previous: Attention | None, is_only_override: bool) -> Destination:
    """That of the call under way.

    Args:
        func: The function that ComfyUI gives to an override. It gives none with containers.
        previous: The override that the node has replaced, if there was one.
        is_only_override: False if another node has put its override around the node's, during the forward.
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
    """Those of the nearest caller that is `wrap_attn`'s inner function, which refers to `func` and to itself."""
    frame = inspect.currentframe()
    while frame is not None and not {"func", "wrapper"}.issubset(frame.f_code.co_freevars):
        frame = frame.f_back
    return {} if frame is None else frame.f_locals

"""Diagnosing why an attention call bypassed the patch, so that the warning names what another tool replaced."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import nn

from radial_attn.adapters.diffusers.internals import active_attention_backend, follows_active_backend
from radial_attn.adapters.diffusers.model_tree import uncompiled
from radial_attn.adapters.diffusers.redirect import TORCH_ATTENTION, LayerCall

# These libraries' `forward` wrappers either call the layer, or skip it at the user's request.
_KNOWN_LIBRARIES = ("diffusers", "accelerate", "peft", "torch", "radial_attn")


def why_not_intercepted(processor: Any, call: LayerCall) -> str | None:
    """Why a patched processor ran without calling torch's SDPA. None if diffusers' guidance skipped the call."""
    if F.scaled_dot_product_attention is not TORCH_ATTENTION:
        return (
            f"torch.nn.functional.scaled_dot_product_attention has been replaced by "
            f"{_name(F.scaled_dot_product_attention)}, which does not call torch's own; restore it, and choose the "
            "dense kernel with the transformer's set_attention_backend"
        )
    if any(mode.__module__.startswith("diffusers.") for mode in call.other_modes):
        return None
    if call.other_modes:
        return f"the function mode {call.other_modes[-1].__name__} did not pass the attention call on; turn it off"
    if follows_active_backend(processor.__class__) and (backend := active_attention_backend()) != "native":
        return (
            f"{processor.__class__.__name__} has no backend of its own, and diffusers' backend for the whole process "
            f"is {backend.value!r}, which does not call torch's attention; set that back to 'native'"
        )
    return (
        f"{processor.__class__.__name__} does not call torch's scaled_dot_product_attention; "
        "use diffusers' own processor"
    )


def why_replaced(transformer: nn.Module, path: str, attention: nn.Module) -> str | None:
    """A message if another tool has replaced `attention` as the module at `path`, or None."""
    if any(module is attention for _, module in _modules_along(transformer, path)):
        return None
    return f"another tool has replaced the module {path}; call radial_attn.apply again after that tool"


def why_not_reached(transformer: nn.Module, path: str) -> str | None:
    """A message if another tool has replaced the `forward` of the module at `path` or of a parent, or None."""
    for name, module in reversed([*_modules_along(transformer, path)]):
        if forward := foreign_forward(module):
            return (
                f"the forward of {name or 'the transformer'} is {forward}, which does not reach the processor of "
                f"{path}; have it call that processor, or put diffusers' own forward back"
            )
    return None


def foreign_forward(module: nn.Module) -> str | None:
    """The name of the first function in the wrapper chain of `module.forward` that no known library defines."""
    function: Any = module.forward
    while function is not None:
        plain = _plain(function)
        # `functools.wraps` copies `__module__`, but not the globals.
        home = getattr(plain, "__globals__", {}).get("__name__") or type(plain).__module__
        if home.partition(".")[0] not in _KNOWN_LIBRARIES:
            return _name(plain)
        function = getattr(function, "__wrapped__", None)
    return None


def _modules_along(root: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules from `root` down to `path` with their names. It stops at the first missing one."""
    yield "", root
    parts, module = path.split("."), root
    for depth, part in enumerate(parts, 1):
        if (child := getattr(module, part, None)) is None:
            return
        module = uncompiled(child)
        if not isinstance(module, nn.ModuleList):
            yield ".".join(parts[:depth]), module


def _plain(function: Any) -> Any:
    while isinstance(function, functools.partial) or inspect.ismethod(function):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return function


def _name(function: Any) -> str:
    plain = _plain(function)
    return plain.__code__.co_name if inspect.isfunction(plain) else getattr(plain, "__name__", type(plain).__name__)

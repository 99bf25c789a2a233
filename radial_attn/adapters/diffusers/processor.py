"""A copy of a module's own attention processor, which runs its stock code under a `Redirect`."""

import functools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.adapters.diffusers.internals import BACKEND_ATTRIBUTE, PARALLEL_ATTRIBUTE, active_attention_backend
from radial_attn.adapters.diffusers.modes import active_modes, call_under
from radial_attn.adapters.diffusers.redirect import TORCH_ATTENTION, Layer, Redirect
from radial_attn.runtime.race import HostAttention
from radial_attn.runtime.route import LayerInput


class Patched:
    """Marks the classes that `patch_processor` derives, and holds what they add to a processor."""

    _radial_layer: Layer
    _radial_stock: Any  # the processor that this one stands in for
    _radial_chosen_backend: Any  # what `set_attention_backend` asked for

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # diffusers' guidance hooks look a processor's class up in a registry.
        return type(self).__bases__[1]

    def _backend_in_force(self) -> Any:
        # Of diffusers' backends, only the native one is sure to call torch's attention, where the redirect waits.
        redirection = self._radial_layer.calls.get().redirection
        return "native" if redirection is not None and redirection.intercepts else self._radial_chosen_backend

    def _choose_backend(self, backend: Any) -> None:
        self._radial_chosen_backend = backend

    def _parallelism_in_force(self) -> Any:
        # Under ring attention we trade the keys ourselves, so diffusers must hand over this rank's as they are.
        redirection = self._radial_layer.calls.get().redirection
        return (
            None if redirection is not None and redirection.ring_degree > 1 else self.__dict__.get(PARALLEL_ATTRIBUTE)
        )

    def _choose_parallelism(self, config: Any) -> None:
        self.__dict__[PARALLEL_ATTRIBUTE] = config

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self._radial_stock),), vars(self)  # pickle cannot find a derived class by its name


def patch_processor(processor: Any, layer: Layer) -> Patched:
    stock = stock_processor(processor)
    patched = _blank(type(stock))
    vars(patched).update(
        vars(stock),
        _radial_layer=layer,
        _radial_stock=stock,
        _radial_chosen_backend=getattr(stock, BACKEND_ATTRIBUTE, None),
    )
    vars(patched).pop(BACKEND_ATTRIBUTE, None)
    return patched


def stock_processor(processor: Any) -> Any:
    """The processor that a patched one stood in for, with whatever has been set on it meanwhile."""
    if not isinstance(processor, Patched):
        return processor
    stock, backend = processor._radial_stock, processor._radial_chosen_backend
    vars(stock).update({name: value for name, value in vars(processor).items() if not name.startswith("_radial_")})
    if getattr(stock, BACKEND_ATTRIBUTE, backend) != backend:
        setattr(stock, BACKEND_ATTRIBUTE, backend)
    return stock


def _blank(base: type) -> Patched:
    return object.__new__(_derive(base))


@functools.cache  # one class for all layers, so that they share a compiled graph
def _derive(base: type) -> type[Patched]:
    stock_call: Any = base.__call__

    @functools.wraps(stock_call)  # diffusers drops the keywords that this signature does not name
    def call(self: Patched, *args: Any, **kwargs: Any) -> Any:
        layer = self._radial_layer
        layer_call = layer.calls.get()
        redirection = layer_call.redirection
        layer_call.called = True
        if redirection is None and not torch.compiler.is_dynamo_compiling():
            warnings.warn(
                "radial_attn was bypassed and attention ran dense: call transformer(...), not its forward or blocks",
                stacklevel=2,
            )
        if redirection is None or not redirection.intercepts:
            return stock_call(self, *args, **kwargs)
        text_mask = kwargs.get("attention_mask") if redirection.text_padding == "squared" else None
        if (
            text_mask is not None
            and redirection.route.selector is not None
            and F.scaled_dot_product_attention is TORCH_ATTENTION
        ):
            kwargs["attention_mask"] = text_mask.to("meta")  # the square is never read, so let it take no memory
        layer_call.other_modes = active_modes()
        layer_input = _layer_input(*args, **kwargs) if redirection.passes_layer else None
        redirect = Redirect(layer, layer_call, redirection, text_mask, layer_input)
        return call_under(redirect, lambda: stock_call(self, *args, **kwargs))

    members = {BACKEND_ATTRIBUTE: property(Patched._backend_in_force, Patched._choose_backend)}
    if hasattr(base, PARALLEL_ATTRIBUTE):
        members[PARALLEL_ATTRIBUTE] = property(Patched._parallelism_in_force, Patched._choose_parallelism)
    return type(f"Radial{base.__name__}", (Patched, base), {"__call__": call, "__module__": __name__, **members})


def _layer_input(attn: Any = None, hidden_states: Tensor | None = None, *_: Any, **__: Any) -> LayerInput:
    """Every processor of diffusers takes these two arguments first."""
    return LayerInput(attn, hidden_states)


def chosen_backend(processor: Any) -> Any:
    """The dense attention that the user has set in diffusers, or None if it is torch's own."""
    if not isinstance(processor, Patched) or not hasattr(processor._radial_stock, BACKEND_ATTRIBUTE):
        return None
    backend = processor._radial_chosen_backend or active_attention_backend()
    return None if backend == "native" else backend


def host_attention(processor: Any, heads: int, is_padded: bool) -> HostAttention | None:
    """That backend, as a call that can be timed."""
    if (backend := chosen_backend(processor)) is None:
        return None
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = k.new_ones((1, 1, 1, k.shape[1]), dtype=torch.bool) if is_padded else None
        return dispatch_attention_fn(q, k, v, attn_mask=mask, backend=backend)

    return HostAttention(f"your attention backend {getattr(backend, 'value', backend)}", heads, attend)

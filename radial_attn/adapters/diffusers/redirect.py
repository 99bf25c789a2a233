"""The redirection of a processor's call of torch's attention to a route of the runtime.

torch.compile traces this code. From a `LayerCall` it reads only what looks the same in every forward. A value that is
just written needs no guard, so the record is kept without a recompile.

Whether code is being traced is asked of `is_dynamo_compiling`, since `is_compiling` is true on every thread while any
one of them compiles.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid
from radial_attn.ops.plan_cache import planning_op
from radial_attn.parallel import Shards, ring_attention
from radial_attn.parallel.peers import Peers
from radial_attn.runtime.per_thread import PerThread
from radial_attn.runtime.report.record import CallRecord
from radial_attn.runtime.route import LayerInput, Route, attention_dtype

# Scripts often assign another function to `F.scaled_dot_product_attention`. This is the one that torch runs.
TORCH_ATTENTION = torch._C._nn.scaled_dot_product_attention


@dataclass(frozen=True)
class Redirection:
    """A route, and what must be known of the processor's sequence to follow it.

    Attributes:
        video_end: The tokens up to the end of the video, any that come before it included.
        text_padding: As in `Family`.
        intercepts: False leaves the stock processor wholly alone.
        is_opaque: Compiled code leaves the call to an operator that reads the route as it runs. One graph then serves
            every route and length, but has no gradients.
        passes_layer: The method is given the attention module and its input.
        ring_degree: Above 1, ring attention runs the route's layout on the `shards`.
        peers: Under Ulysses, ours or diffusers' own, the ranks whose heads share the route's tolerance.
    """

    route: Route
    video_end: int = 0
    text_padding: str | None = None
    shards: Shards | None = None
    intercepts: bool = True
    is_opaque: bool = False
    ring_degree: int = 1
    passes_layer: bool = False
    peers: Peers | None = None


NO_ROUTE = Route(TokenGrid(1, 1))  # for a call whose size does not matter, or is not known yet
UNTOUCHED = Redirection(NO_ROUTE, intercepts=False)
# From a call's queries, its keys and whether it has a mask, its own redirection, or None if it is not the video's.
Finder = Callable[[Tensor, Tensor, bool], Redirection | None]
_RING = "the error is not measured under ring attention; set ring_degree to 1 for one run to get it"
_LAYERS: "weakref.WeakValueDictionary[int, Layer]" = weakref.WeakValueDictionary()


class LayerCall:
    """One layer's part in one forward: where its attention is to go, and what became of it."""

    def __init__(
        self, redirection: Redirection | None, record: CallRecord | None = None, find: Finder | None = None
    ) -> None:
        self.redirection, self.find = redirection, find  # no redirection between forwards
        self.record = record or CallRecord()
        self.called = False
        self.intercepted = False
        self.other_modes: list[type] = []  # other tools' function modes, which have the first say on the attention call
        self.mask_fits: Tensor | None = None  # whether the mask is padding, or the causal one; read at the end


class Layer:
    """The link between the transformer's hooks, which run eagerly, and one processor, which may be compiled.

    Attributes:
        calls: The call that each thread is making. On a GPU the backward pass has a thread of its own, where
            checkpointing runs the layer again, so the default is the call of the latest forward with gradients.
    """

    def __init__(self) -> None:
        self.calls = PerThread(LayerCall(None))
        # The key is a tensor, because a graph would be compiled again for each number.
        with torch.inference_mode(False):
            _LAYERS[id(self)], self.key = self, torch.tensor(id(self), device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return Layer, ()  # it holds nothing that outlasts a forward

    def retire(self) -> None:
        """Run stock attention from now on, for any tool that has kept the patched processor."""
        self.calls.reset(LayerCall(UNTOUCHED))


class Redirect(TorchFunctionMode):
    """While it is active, on this thread only, `scaled_dot_product_attention` follows a route."""

    def __init__(
        self,
        layer: Layer,
        call: LayerCall,
        redirection: Redirection,
        text_mask: Tensor | None,
        layer_input: LayerInput | None = None,
    ) -> None:
        super().__init__()
        self.layer, self.call, self.redirection, self.text_mask = layer, call, redirection, text_mask
        self.layer_input = layer_input

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is TORCH_ATTENTION and self.redirection.is_opaque and torch.compiler.is_dynamo_compiling():
            return self._opaque_attention(*args, **(kwargs or {}))
        if func is TORCH_ATTENTION:
            return self._attention(*args, **(kwargs or {}))
        if func is torch.Tensor.unflatten:  # torch.compile cannot trace the method under a mode
            func = torch.unflatten
        return func(*args, **(kwargs or {}))

    def _opaque_attention(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        q, k, v = (t.to(attention_dtype(t.dtype, t.device)) for t in (query, key, value))
        return _attend_on_layer(self.layer.key, self.text_mask, q, k, v, *args, **kwargs)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        def stock(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return TORCH_ATTENTION(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

        find = self.call.find
        redirection = self.redirection if find is None else find(query, key, attn_mask is not None)
        if redirection is None or query.shape[-2] != key.shape[-2]:  # cross-attention, as image adapters add
            return stock(query, key, value)
        route, shards, grid = redirection.route, redirection.shards, redirection.route.grid
        peers = None if route.settings.tolerance is None else redirection.peers
        _check_call(redirection, query, dropout_p, is_causal)
        if grid.causal is None:
            kv_lengths = self._lengths(attn_mask, query.shape[0], grid.tokens)
        else:
            kv_lengths, self.call.mask_fits = None, _is_causal_mask(attn_mask, grid.tokens, grid.causal)
        self.call.intercepted = True
        factor = query.shape[3] ** -0.5 if scale is None else scale

        def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return stock(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return route.attend(self.call.record, q, k, v, kv_lengths, factor, dense, self.layer_input, peers)

        if route.selector is None and shards is None and route.observer is None:
            return self.call.record.time(lambda: stock(query, key, value), query.device)
        q, k, v = (t.transpose(1, 2).to(attention_dtype(t.dtype, t.device)) for t in (query, key, value))
        if redirection.ring_degree > 1:
            assert shards is not None and route.selector is not None and route.selector.layout is not None
            self.call.record.why_unmeasured = _RING
            ring = route.selector.layout, shards, redirection.ring_degree, kv_lengths, factor, route.backend
            return self.call.record.time(lambda: ring_attention(q, k, v, *ring), q.device).transpose(1, 2)
        out = attend(q, k, v) if shards is None else shards.attend(attend, q, k, v, on_every_rank=peers is not None)
        return out.transpose(1, 2)

    def _lengths(self, mask: Tensor | None, batch: int, tokens: int) -> Tensor | None:
        """Each sample's count of keys. Whether the mask was only padding is read once, when the forward ends."""
        if self.text_mask is not None:
            keys = self.text_mask.bool()
        elif mask is None:
            return None
        elif mask.dtype == torch.bool and mask.shape[-1] == tokens and all(n == 1 for n in mask.shape[-3:-1]):
            keys = mask.reshape(-1, tokens).expand(batch, tokens)
        else:
            raise InputError(
                f"radial attention takes only a boolean key-padding mask, [batch, 1, 1, {tokens}], not {mask.dtype} "
                f"{list(mask.shape)}; drop the mask, or remove the patch"
            )
        self.call.mask_fits = (keys[:, :-1] >= keys[:, 1:]).all()
        return keys.sum(1, dtype=torch.int32) + (tokens - keys.shape[1])


@planning_op("radial_attn::attend_on_layer")
def _attend_on_layer(
    layer_key: Tensor,
    text_mask: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    layer = _LAYERS[int(layer_key)]
    call = layer.calls.get()
    assert call.redirection is not None
    redirect = Redirect(layer, call, call.redirection, text_mask)
    out = redirect._attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return out.transpose(1, 2).contiguous().transpose(1, 2)


@_attend_on_layer.register_fake
def _shape(layer_key: Tensor, text_mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.transpose(1, 2).shape[:-1], value.shape[-1])).transpose(1, 2)


def _is_causal_mask(mask: Tensor | None, tokens: int, causal: int) -> Tensor:
    """Whether the first and the last query of each chunk see what they should. The whole mask is too large to read."""
    if mask is None or mask.dtype != torch.bool or mask.shape[-2:] != (tokens, tokens):
        got = "none" if mask is None else f"{mask.dtype} {list(mask.shape)}"
        raise InputError(
            f"the grid has causal chunks, so the model must pass a boolean mask of {tokens} x {tokens}, and it passes "
            f"{got}; correct the grid"
        )
    chunk = torch.arange(tokens, device=mask.device) // causal
    firsts, lasts = (mask[..., at::causal, :] == (chunk <= chunk[at::causal, None]) for at in (0, causal - 1))
    return firsts.all() & lasts.all()


def _check_call(redirection: Redirection, query: Tensor, dropout_p: float, is_causal: bool) -> None:
    if dropout_p != 0 or is_causal:
        raise InputError("the patch takes no dropout and no is_causal, and this model asks for one; remove the patch")
    tokens, shards = redirection.route.grid.tokens, redirection.shards
    most = tokens if shards is None else tokens - redirection.video_end + shards.size
    least = redirection.video_end if redirection.text_padding == "trimmed" else most
    if query.dim() != 4 or not least <= query.shape[2] <= most:
        raise InputError(
            f"the model's inputs give {most} tokens, but its attention got queries of shape {list(query.shape)}; if "
            "another tool adds or drops tokens, describe the sequence with apply(..., family=radial_attn.Family(...))"
        )

"""`Forward`: ComfyUI's attention override for one pass through the model."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor

from radial_attn.adapters.comfyui import host
from radial_attn.adapters.comfyui.dispatch import OVERRIDE, Attention, Container, Destination, destination, peek, take
from radial_attn.adapters.comfyui.models import VideoModel
from radial_attn.adapters.comfyui.padding import Padding
from radial_attn.grid import TokenGrid
from radial_attn.ops.attention import check_call, needs_gradients
from radial_attn.ops.dense import torch_attention
from radial_attn.runtime import Runtime
from radial_attn.runtime.race import HostAttention
from radial_attn.runtime.report.record import CallRecord
from radial_attn.runtime.route import attention_dtype
from radial_attn.runtime.routes import Routes
from radial_attn.runtime.tally import FinishedCall

Inputs = tuple[Tensor, Tensor, Tensor] | tuple[Container, Container, Container]
_GUESSED = (
    "went to ComfyUI's global attention, because this release hides which one the model chose; update Radial Attention"
)
_WEIGHTED = (
    "ran dense because the model weights or masks its attention, as it does for a guide with a mask or with a "
    "strength other than 1"
)


class Forward:
    """Takes the video's self-attention. Every other call, and every dense one, goes where it would have gone.

    Args:
        video: The video's tokens, which outnumber those of any other sequence that the model attends to.
        previous: The override of another node, if there is one.

    Attributes:
        reasons: The number of dense calls for each reason, which is worded to follow "3 calls".
    """

    def __init__(self, runtime: Runtime, model: VideoModel, video: TokenGrid, previous: Attention | None) -> None:
        self.reasons: Counter[str] = Counter()
        self.calls: list[tuple[Routes, FinishedCall]] = []
        self._runtime, self._model, self._video, self._previous = runtime, model, video, previous
        self._padding: tuple[Tensor, Padding | None] | None = None

    @torch.compiler.disable
    def __call__(self, func: Attention, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """`func` is ComfyUI's own attention. The other arguments are those that the model gave to it."""
        return self._attend(func, (q, k, v), args, kwargs)

    @torch.compiler.disable
    def container_function(self, q: Container, k: Container, v: Container, *args: Any, **kwargs: Any) -> Tensor:
        """ComfyUI calls this when the model gives up its tensors, so that the attention can free them early."""
        return self._attend(None, (q, k, v), args, kwargs)

    def _attend(self, func: Attention | None, held: Inputs, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        is_only_override = (kwargs.get("transformer_options") or {}).get(OVERRIDE) is self
        dense, out = destination(func, self._previous, is_only_override), None
        if min(peek(tensor).shape[-2] for tensor in held[:2]) >= self._video.tokens:
            with host.own_allocations():
                out = self._sparse(dense, held, *args, **kwargs)
        if out is not None:
            return out
        if dense.is_guess:
            self.reasons[_GUESSED] += 1
        return dense.attend(*held, *args, **kwargs)

    def _sparse(
        self,
        dense: Destination,
        held: Inputs,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        scale: float | None = None,
        **others: Any,
    ) -> Tensor | None:
        """The output, or None for a call that the host is to run. Only then do containers keep their tensors."""
        q, k, v = map(peek, held)
        head_dim, dtype = q.shape[-1] // (1 if skip_reshape else heads), attention_dtype(v.dtype, v.device)
        q, k, v = (t.transpose(1, 2) if skip_reshape else t.unflatten(2, (-1, head_dim)) for t in (q, k, v))
        grid = self._model.grid(self._video, k.shape[1])
        padding = None if mask is None else self._padding_of(mask, grid)
        grid = grid if padding is None else padding.grid
        runtime, layer = self._runtime, len(self.calls)
        own = HostAttention(dense.name, q.shape[2], partial(_tokens_first, dense.attend, others))
        routes = runtime.routes(grid, q.device, dtype, head_dim, needs_gradients(q, k, v), padding is not None, own)
        route, record = runtime.start_call(routes, str(layer), layer, prefers_stock=True)
        if q.shape[1] != k.shape[1] or (mask is not None and padding is None):
            route, record = routes.stock, CallRecord()
            self.reasons[_WEIGHTED] += 1
        elif not route.is_sparse and not routes.no_gain:  # for that, the runtime has a note of its own
            self.reasons[self._why_scheduled_dense(layer)] += 1
        self.calls.append((routes, FinishedCall(str(layer), route, record, 4 * q.numel() * k.shape[1])))
        if route.selector is None:
            return None
        for tensor in held:
            take(tensor)
        q, k, v = (t.to(dtype) if padding is None else t.to(dtype)[:, padding.order] for t in (q, k, v))
        lengths = None if padding is None else padding.lengths(q)
        scale = check_call(q, k, v, lengths, scale)
        out = route.attend(record, q, k, v, lengths, scale, partial(torch_attention, lengths, scale))
        del q, k, v  # before the output is copied
        out = out if padding is None else padding.restore(out)
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)

    def _padding_of(self, mask: Tensor, grid: TokenGrid) -> Padding | None:
        """Reading a mask makes the host wait, and every layer passes the same one."""
        if self._padding is None or self._padding[0] is not mask:
            self._padding = mask, Padding.of(mask, grid)
        return self._padding[1]

    def _why_scheduled_dense(self, layer: int) -> str:
        settings, step, total = self._runtime.settings, self._runtime.step, self._runtime.total
        if layer < (settings.dense_layers or 0):
            return f"ran dense in the first layers (dense_layers={settings.dense_layers})"
        if step in settings.warmup_steps(total):
            return f"ran dense in the warm-up (dense_steps={settings.dense_steps:g})"
        return f"ran dense in the last steps (dense_last_steps={settings.dense_last_steps:g})"


def _tokens_first(dense: Attention, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One of ComfyUI's attention functions, on `[batch, tokens, heads, head_dim]`."""
    return dense(q.flatten(2), k.flatten(2), v.flatten(2), q.shape[2], **options).reshape(q.shape)

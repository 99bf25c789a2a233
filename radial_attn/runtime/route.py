"""`Route`: one way to run an attention call, which is a method on a backend or the host's own dense attention.

torch.compile traces `Route.attend`. A route holds no step or layer number, and a `CallRecord` is only written to or
looks the same in every call, so one graph serves all layers and steps.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid
from radial_attn.masks.base import AttentionCall, Selector
from radial_attn.ops.attention import needs_gradients
from radial_attn.ops.dense_sample import DenseSample
from radial_attn.runtime.report.record import CallRecord, Measurement
from radial_attn.runtime.settings import Settings

DenseAttention = Callable[[Tensor, Tensor, Tensor], Tensor]
STOCK_BACKEND = "stock"  # in a report, the host's own attention


class LayerInput(NamedTuple):
    """A layer's attention module and that module's input, for a method that has `needs_layer`."""

    module: Any = None
    hidden_states: Tensor | None = None


@dataclass(frozen=True)
class Route:
    """One way to run a call.

    Attributes:
        grid: The tokens of the call.
        selector: The method that attends. With None, the host's own dense attention runs.
        backend: The name of the backend that the method runs on.
        is_sparse: False if the selector keeps every block, as it does in a dense step on one of our kernels.
        settings: Those that the selector was prepared with.
        use_kernels: Whether measuring may use GPU kernels.
        observer: A selector that measures this dense call without attending.
        needs_layer: Whether the call must come with a `LayerInput`.
        why_no_gradients: The error for a call that needs gradients, if the method has none.
    """

    grid: TokenGrid
    selector: Selector | None = None
    backend: str = STOCK_BACKEND
    is_sparse: bool = False
    settings: Settings = field(default=Settings(), compare=False)
    use_kernels: bool = False
    observer: Selector | None = None
    needs_layer: bool = False
    why_no_gradients: str | None = None

    def attend(
        self,
        record: CallRecord,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        dense: DenseAttention,
        layer: LayerInput | None = None,
    ) -> Tensor:
        """Tensors are `[batch, tokens, heads, head_dim]`. They may lack the end of the text, as Mochi's do."""
        if self.why_no_gradients is not None and needs_gradients(q, k, v):
            raise InputError(self.why_no_gradients)
        module, hidden_states = layer or (None, None)
        if self.needs_layer and (module is None or hidden_states is None):
            raise InputError(
                f"the pattern {self.settings.pattern!r} needs each layer's attention module and its input; "
                "use it through radial_attn.apply, or pass module and hidden_states to Runtime.attention"
            )
        how = self.grid, self.settings, self.backend, self.use_kernels, record.plan_on_device
        call = AttentionCall(q, k, v, kv_lengths, scale, *how, None, module, hidden_states)
        return record.time(lambda: self._attend(record, call, dense), q.device)

    def _attend(self, record: CallRecord, call: AttentionCall, dense: DenseAttention) -> Tensor:
        if self.observer is not None:
            record.add(Measurement(recall=self.observer.observe(call)))
        q, k, v, kv_lengths, scale = call[:5]
        if self.selector is None:
            return dense(q, k, v)
        grid, tokens, sample = self.grid, k.shape[1], None
        if tokens != grid.tokens:  # with the padding put back, one layout serves every prompt
            q, k, v = (F.pad(t, (0, 0, 0, 0, 0, grid.tokens - tokens)) for t in (q, k, v))
            if kv_lengths is None:
                kv_lengths = torch.full(q.shape[:1], tokens, dtype=torch.int32, device=q.device)
        if self.settings.measure:
            sample = DenseSample.of(q, k, v, (grid.video_start, grid.video_end), kv_lengths, scale, self.use_kernels)
        call = AttentionCall(q, k, v, kv_lengths, *call[4:10], sample, call.module, call.hidden_states)
        out, density, recall, _ = self.selector.attend(call)
        record.add(Measurement(density, recall, None if sample is None else sample.error(out)))
        return out if tokens == grid.tokens else out[:, :tokens]


def attention_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which torch's attention would run such a tensor, given autocast."""
    if dtype != torch.float64 and device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return dtype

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
from radial_attn.grid import TokenGrid, hides_keys
from radial_attn.masks.base import AttentionCall, Selector
from radial_attn.ops.attention import needs_gradients
from radial_attn.ops.dense_sample import DenseSample
from radial_attn.parallel.peers import Peers
from radial_attn.runtime.report.attention_clock import runs_eagerly
from radial_attn.runtime.report.record import CallRecord, Measurement
from radial_attn.runtime.settings import Settings

DenseAttention = Callable[[Tensor, Tensor, Tensor], Tensor]
STOCK_BACKEND = "stock"  # in a report, the host's own attention
_CAUSAL = "the error is not measured in causal chunks; compare the output with that of a run with dense_steps=1.0"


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
        peers: Peers | None = None,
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
        call = AttentionCall(q, k, v, kv_lengths, scale, *how, None, module, hidden_states, peers)
        return record.time(lambda: self._attend(record, call, dense), q.device)

    def _attend(self, record: CallRecord, call: AttentionCall, dense: DenseAttention) -> Tensor:
        if self.observer is not None:
            record.add(Measurement(recall=self.observer.observe(call)))
        q, k, v, kv_lengths = call[:4]
        if self.selector is None:
            return dense(q, k, v)
        grid, tokens, sample = self.grid, k.shape[1], None
        if tokens != grid.tokens:  # with the padding put back, one layout serves every prompt
            q, k, v = (F.pad(t, (0, 0, 0, 0, 0, grid.tokens - tokens)) for t in (q, k, v))
            if kv_lengths is None:
                kv_lengths = torch.full(q.shape[:1], tokens, dtype=torch.int32, device=q.device)
        call = AttentionCall(q, k, v, kv_lengths, *call[4:])
        if self.settings.measure and q.shape[2]:  # under Ulysses, a rank may have no head
            sample = self._sample(call)
            call = AttentionCall(*call[:10], sample, *call[11:])
        out, density, recall, checks = self.selector.attend(call)
        if sample is None and checks is None and runs_eagerly(q.device) and record.is_sampled:
            if hides_keys(grid.query_tokens, grid.tokens, grid.causal):
                record.why_unmeasured = _CAUSAL
            else:
                sample = self._sample(call)
        record.dtype = q.dtype
        record.add(Measurement(density, recall, None if sample is None else sample.error(out), checks))
        return out if tokens == grid.tokens else out[:, :tokens]

    def _sample(self, call: AttentionCall) -> DenseSample:
        """Dense attention on some of the video's queries. Over a key cache, only the last tokens have queries."""
        cached = self.grid.tokens - self.grid.query_tokens
        video = max(0, self.grid.video_start - cached), self.grid.video_end - cached
        return DenseSample.of(call.q, call.k, call.v, video, call.kv_lengths, call.scale, self.use_kernels)


def attention_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which torch's attention would run such a tensor, given autocast."""
    if dtype != torch.float64 and device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return dtype

"""Where one attention call goes, and the choice among the ways for one size of video.

torch.compile traces `Route.attend`. A route holds no step or layer number, and a `CallRecord` is only written to or
looks the same in every call, so one graph serves all layers and steps.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.backends import choose_backend
from radial_attn.backends.base import Backend, Feature, Problem
from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid, hides_keys
from radial_attn.layout.block_layout import BlockLayout, block_shape
from radial_attn.masks.adaptive.attention import attend_adaptively
from radial_attn.masks.adaptive.mask import AdaptiveSelector
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.base import AttentionCall, FixedSelector, Mask, Selection, Selector
from radial_attn.masks.radial.rule import BLOCK_SIZES
from radial_attn.ops.attention import refined_attention, sparse_attention
from radial_attn.ops.dense_sample import DenseSample
from radial_attn.ops.recall import sampled_recall
from radial_attn.runtime.report.attention_clock import Span, timed
from radial_attn.runtime.settings import Settings

DenseAttention = Callable[[Tensor, Tensor, Tensor], Tensor]
STOCK_BACKEND = "stock"  # in a report, the host's own attention


@dataclass(frozen=True)
class Probe:
    """What a call measures over the video tokens `range(*video)`: its recall, and with `of_error` its error too.

    The recall of a `layout` is measured before the call attends, so that its selector can choose by it.
    """

    layout: BlockLayout | None
    video: tuple[int, int]
    use_kernels: bool
    of_error: bool = False


class CallRecord:
    """The link between a runtime, which runs eagerly, and one layer's call, which may be compiled.

    Attributes:
        planned_choice: From the selector, on the device.
        recalls: The probe's results: one, or one for each sample of a model that attends them in turn.
        errors: Likewise.
        densities: Likewise, those of the `DeviceLayout`s.
        spans: Likewise, when the call began and ended, unless it was compiled.
    """

    def __init__(self, planned_choice: Tensor | None = None) -> None:
        self.planned_choice = planned_choice
        self.recalls: tuple[Tensor, ...] = ()
        self.errors: tuple[Tensor, ...] = ()
        self.densities: tuple[Tensor, ...] = ()
        self.spans: tuple[Span, ...] = ()

    def time(self, call: Callable[[], Tensor], device: torch.device) -> Tensor:
        """Make the call, and keep its span."""
        out, spans = timed(call, device)
        if spans:
            self.spans += spans
        return out


@dataclass(frozen=True)
class Route:
    """One way to run a call.

    Attributes:
        tokens: The length of the whole sequence.
        selector: Gives the blocks that `backend` computes. With None, the host's own dense attention runs.
        causal: The tokens in a causal chunk.
    """

    tokens: int
    selector: Selector | None = None
    backend: str = STOCK_BACKEND
    is_sparse: bool = False
    far_field: bool = False
    probe: Probe | None = None
    causal: int | None = None

    def attend(
        self,
        record: CallRecord,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        dense: DenseAttention,
    ) -> Tensor:
        """Tensors are `[batch, tokens, heads, head_dim]`. They may lack the end of the text, as Mochi's do."""
        return record.time(lambda: self._attend(record, q, k, v, kv_lengths, scale, dense), q.device)

    def _attend(
        self,
        record: CallRecord,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        dense: DenseAttention,
    ) -> Tensor:
        recall, tokens = None, k.shape[1]
        if (probe := self.probe) is not None and probe.layout is not None:
            recall = sampled_recall(q, k, probe.layout, probe.video, kv_lengths, scale, probe.use_kernels)
            record.recalls = (*record.recalls, recall)
        if self.selector is None:
            return dense(q, k, v)
        if tokens != self.tokens:  # with the padding put back, one layout serves every prompt
            q, k, v = (F.pad(t, (0, 0, 0, 0, 0, self.tokens - tokens)) for t in (q, k, v))
            if kv_lengths is None:
                kv_lengths = torch.full(q.shape[:1], tokens, dtype=torch.int32, device=q.device)
        call = AttentionCall(q, k, v, kv_lengths, scale, recall, record.planned_choice)
        sample = None
        if probe is not None and probe.of_error:
            sample = DenseSample.of(q, k, v, probe.video, kv_lengths, scale, probe.use_kernels)
        out = self._over(self.selector.select(call), call, record, sample)
        if sample is not None:
            record.errors = (*record.errors, sample.error(out))
        return out if tokens == self.tokens else out[:, :tokens]

    def _over(
        self, selection: Selection, call: AttentionCall, record: CallRecord, sample: DenseSample | None
    ) -> Tensor:
        """Attend over the selected blocks. With a `sample`, the recall of those made on the device is recorded."""
        (layout, choice), (q, k, v, kv_lengths, scale, _, _) = selection, call
        if isinstance(layout, BlockLayout):
            if choice is None:
                return sparse_attention(
                    q, k, v, layout, kv_lengths, scale, self.backend, far_field=self.far_field, causal=self.causal
                )
            return refined_attention(q, k, v, layout, kv_lengths, scale, self.backend, self.far_field, choice)[0]
        if isinstance(layout, AdaptiveRule):
            out, recall = attend_adaptively(q, k, v, kv_lengths, layout, scale, self.backend, sample is not None)
            record.recalls += () if sample is None else (recall,)
            return out
        out, lse = sparse_attention(
            q, k, v, layout, kv_lengths, scale, self.backend, return_lse=True, far_field=self.far_field
        )
        record.recalls += () if sample is None else (sample.recall(lse),)
        record.densities = (*record.densities, layout.density)
        return out


@dataclass(frozen=True, eq=False)
class Routes:
    """The ways in which layers can run at one size. They are chosen before any of a forward's work.

    Attributes:
        no_gain: Why `auto` runs every layer dense, if it does.
        stock: The host's own dense attention.
        dense: The fastest way to run a dense layer.
        is_quantized: Whether that way is the backend's own 8-bit attention, as `quantize_dense` asks.
        warmup: The way to run the warm-up at its own density, if it has one that gains anything.
    """

    grid: TokenGrid
    device: torch.device
    selector: Selector
    no_gain: str | None
    sparse: Route
    stock: Route
    dense: Route
    is_quantized: bool = False
    warmup: Route | None = None

    @classmethod
    def choose(cls, grid: TokenGrid, problem: Problem, is_padded: bool, mask: Mask, settings: Settings) -> "Routes":
        """`is_padded` says whether calls come with a padding mask."""
        settings = settings.at_size(grid.video_tokens)
        is_causal = hides_keys(grid.query_tokens, grid.tokens, grid.causal)
        selector, stock = mask.prepare(grid, settings), Route(grid.tokens, causal=grid.causal)
        _check_selector(selector, settings)
        _check_chunks(grid, is_causal, selector, settings)
        layout, gradients = selector.layout, Feature.GRADIENTS in problem.needs
        (q_block, kv_block), is_adaptive = block_shape(selector.block_size), isinstance(selector, AdaptiveSelector)
        needs = {
            Feature.GRADIENTS: gradients and settings.backend == "auto",  # a named one may yet get frozen weights
            Feature.FAR_FIELD: settings.far_field,
            Feature.DEVICE_LAYOUT: layout is None and not is_adaptive,
            Feature.ADAPTIVE: is_adaptive,
            Feature.CAUSAL: is_causal,
            Feature.HEAD_CHOICE: layout is not None and not selector.is_fixed,
            Feature.PER_HEAD: len(selector.head_densities) > 1,
        }
        needed = frozenset(feature for feature, is_needed in needs.items() if is_needed)
        sparse_problem = replace(problem, q_block=q_block, kv_block=kv_block, needs=needed)
        backend = choose_backend(settings.backend, sparse_problem)
        if settings.backend == "auto" and (
            reason := backend.why_no_gain(grid.tokens, selector.density, problem.device)
        ):
            return cls(grid, problem.device, selector, reason, stock, stock, stock)

        probe = Probe(layout, (grid.video_start, grid.video_end), backend.gpu_kernels)
        if selector.needs_recall:  # dense calls are measured too, so that a saved calibration covers them
            stock = replace(stock, probe=probe)
        measured = replace(probe, of_error=True) if settings.measure else stock.probe
        sparse = Route(grid.tokens, selector, backend.name, True, settings.far_field, measured, grid.causal)
        warmup = None
        # Early steps decide which video comes out, so the warm-up takes no 8-bit backend.
        if settings.warmup_density is not None:
            first = mask.prepare(grid, replace(settings, density=settings.warmup_density))
            early = backend if backend.exact else choose_backend("auto", sparse_problem)
            is_named = settings.backend == early.name
            if first.density < 1 and (is_named or not early.why_no_gain(grid.tokens, first.density, problem.device)):
                first_probe = measured and replace(measured, layout=first.layout)
                warmup = replace(sparse, selector=first, backend=early.name, probe=first_probe)
        dense = stock
        for_dense = backend if backend.exact or settings.quantize_dense else choose_backend("auto", problem)
        if not gradients and (dense_backend := _dense_backend(for_dense, problem, is_padded)):
            full = BlockLayout.full(grid.query_tokens, kv_tokens=grid.tokens)
            dense = replace(stock, selector=FixedSelector(full), backend=dense_backend.name)
        is_quantized = dense is not stock and for_dense.runs_dense_steps and not for_dense.exact
        return cls(grid, problem.device, selector, None, sparse, stock, dense, is_quantized, warmup)


def attention_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which torch's attention would run such a tensor, given autocast."""
    if dtype != torch.float64 and device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return dtype


def _check_selector(selector: Selector, settings: Settings) -> None:
    if selector.layout is None and settings.far_field:
        raise InputError(f"{settings.pattern!r} makes its layouts on the device, so leave out far_field")
    if settings.measure and selector.layout is not None and selector.block_size not in BLOCK_SIZES:
        raise InputError(f"measure needs square blocks of 64 or 128, not {selector.block_size}; reblock the layout")


def _check_chunks(grid: TokenGrid, is_causal: bool, selector: Selector, settings: Settings) -> None:
    """Refuse what cannot serve causal chunks, or the newest frames' queries over a cache."""
    if not is_causal and grid.query_tokens == grid.tokens:
        return
    for name in ("measure", "min_recall"):
        if getattr(settings, name):
            raise InputError(f"{name} does not serve causal chunks or a key cache; leave it out")
    if is_causal and settings.far_field:
        raise InputError("far_field would let later chunks of this causal model reach earlier ones; leave it out")
    if is_causal and not selector.is_fixed:
        name, fix = (f"the pattern {settings.pattern!r}", "pattern") if settings.quality is None else ("quality", "it")
        raise InputError(
            f"{name} chooses blocks by content, which would let later chunks of this causal model reach earlier ones; "
            f"leave {fix} out, and the radial mask runs"
        )


def _dense_backend(backend: Backend[Any], problem: Problem, is_padded: bool) -> Backend[Any] | None:
    """The backend that runs dense layers, or None for the host's own attention."""
    if backend.runs_dense_steps:
        return backend
    if is_padded and problem.device.type == "cuda" and backend.gpu_kernels:
        # A mask keeps torch off its flash kernel, while a length costs ours nothing.
        exact = choose_backend("auto", problem)
        return exact if exact.gpu_kernels else None
    return None

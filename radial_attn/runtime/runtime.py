"""`Runtime`: the schedule, the mask and the report, around the attention calls of any host."""

import os
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from itertools import groupby, pairwise
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.backends import why_no_gpu_kernel
from radial_attn.backends.base import Feature, Problem
from radial_attn.backends.machine import upload
from radial_attn.errors import InputError, whole_number
from radial_attn.families import named_preset
from radial_attn.families.preset import CAUTIOUS
from radial_attn.grid import TokenGrid
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.layout.varlen import chunk_end
from radial_attn.masks.adaptive import AdaptiveSelector
from radial_attn.masks.calibration import Calibration
from radial_attn.masks.radial import RadialMask
from radial_attn.ops.attention import check_call
from radial_attn.runtime.race import HostAttention, raced
from radial_attn.runtime.report import Report
from radial_attn.runtime.route import CallRecord, DenseAttention, Route, Routes, attention_dtype
from radial_attn.runtime.settings import Settings
from radial_attn.runtime.tally import FinishedCall, Tally

Step = TypeVar("Step")
_SIZES_KEPT = 4
_MOST_UNCOUNTED = 256  # calls that wait to be counted, so that reading their recall seldom makes the host wait
_STATE_VERSION = 2


class Runtime:
    """Radial attention for a model that calls it in place of its own self-attention. It needs torch alone.

    Args:
        preset: The name of a preset, whose values the settings default to. With None they are cautious ones.
        **settings: Those of `radial_attn.apply`, but for `compile` and `family`.

    Raises:
        InputError: The preset is unknown, or a setting is out of range.
        BackendError: The named backend lacks what a setting needs.

    Example:
        >>> runtime = Runtime("wan2.1-14b", dense_steps=1)
        >>> q = k = v = torch.randn(1, 24 * 128, 2, 32)
        >>> for step in range(2):
        ...     runtime.set_step(step, 2)
        ...     out = runtime.attention(q, k, v, layer=3, grid=TokenGrid(24, 128))
        >>> runtime.report().sparse_steps
        1
    """

    step: int | None

    def __init__(self, preset: str | None = None, **settings: Any) -> None:
        if unknown := settings.keys() - {field.name for field in fields(Settings)} | settings.keys() & {"compile"}:
            raise InputError(
                f"Runtime has no setting {min(unknown)!r}; it takes those of apply, but compile and family"
            )
        defaults = CAUTIOUS if preset is None else named_preset(preset).settings
        self._set_up(preset or "this model", Settings(**settings).filled_from(defaults))

    def _set_up(self, model: str, settings: Settings, calibration: Calibration | None = None) -> None:
        """`settings` has been filled from a preset."""
        self.model, self.settings = model, settings
        self.calibration = calibration or (Calibration.load(settings.calibration) if settings.calibration else None)
        self._mask = settings.mask if self.calibration is None else RadialMask(self.calibration)
        self._routes: dict[Hashable, Routes] = {}
        self._latest: Routes | None = None
        self.begin_run(0)
        self.end_run()

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the settings and the step, and starts a report of its own."""
        kept = {name: getattr(self, name) for name in ("model", "calibration", "step", "total")}
        return {"version": _STATE_VERSION, "settings": vars(self.settings), **kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _STATE_VERSION:
            raise InputError("this pickle is from a later release; upgrade radial-attn")
        self._set_up(state["model"], Settings(**state["settings"]), state["calibration"])
        self.step, self.total = state["step"], state["total"]

    def set_step(self, i: int, total: int) -> None:
        """Say that the coming calls belong to step `i`, from 0, of `total`. Going back to 0 starts a new report."""
        i, total = whole_number("the step", i, minimum=0), whole_number("total", total)
        if i >= total:
            raise InputError(f"steps count from 0, so the step must be below the total of {total}, not {i}")
        self._count_waiting()
        if self.driver is None and (self.step is None or i == 0 < self.step):
            self.begin_run(total)
        self.step, self.total = i, total

    def steps(self, timesteps: Collection[Step]) -> Iterator[Step]:
        """Yield each of `timesteps`, after `set_step` for it. It fits where a host wraps its loop in a progress bar."""
        self.end_run()
        for i, timestep in enumerate(timesteps):
            self.set_step(i, len(timesteps))
            yield timestep

    @torch.compiler.disable
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layer: int,
        grid: TokenGrid,
        kv_lengths: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """One layer's self-attention: sparse, or dense if the step or the layer is one that stays so.

        It counts the call, so torch.compile breaks its graph here.

        Args:
            q: `[batch, tokens, heads, head_dim]`, after any norm and rotary embedding.
            k: `[batch, tokens, kv_heads, head_dim]`, where `kv_heads` divides `heads`.
            v: Shaped like `k`.
            layer: The layer's place in the model, from 0.
            grid: Where the video lies among the tokens, which of them have queries, and any causal chunks.
            kv_lengths: Integers `[batch]`. Keys at or past an item's length are padding.
            scale: Multiplies the scores; `head_dim ** -0.5` by default.

        Returns:
            A tensor shaped like `q`. Under autocast it has the dtype that torch's attention would give.

        Raises:
            InputError: The tensors do not fit each other or the grid, or the mask cannot serve this size.
            BackendError: The named backend cannot run here.
        """
        q, k, v = (t.to(attention_dtype(t.dtype, t.device)) if isinstance(t, Tensor) else t for t in (q, k, v))
        factor, depth = check_call(q, k, v, kv_lengths, scale), whole_number("layer", layer, minimum=0)
        if not isinstance(grid, TokenGrid) or (grid.query_tokens, grid.tokens) != (q.shape[1], k.shape[1]):
            raise InputError(
                f"grid must be a TokenGrid of as many tokens as q {list(q.shape)} and k {list(k.shape)}, which are "
                f"[batch, tokens, heads, head_dim], not {grid!r}; over a key cache, give it query_frames"
            )
        gradients = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
        routes = self.routes(grid, q.device, q.dtype, q.shape[3], gradients, is_padded=kv_lengths is not None)
        route, record = self.start_call(routes, str(depth), depth)
        dense = partial(torch_attention, kv_lengths, factor)
        if grid.causal is not None:
            dense = partial(_chunk_by_chunk, dense, grid.causal)
        out = route.attend(record, q, k, v, kv_lengths, factor, dense)
        self._waiting.append((routes, FinishedCall(str(depth), route, record, 4 * q.numel() * grid.tokens)))
        if len(self._waiting) >= _MOST_UNCOUNTED:
            self._count_waiting()
        return out

    def report(self) -> Report:
        """What has run since the latest run began."""
        self._count_waiting()
        return self._tally.report()

    @property
    def layout(self) -> BlockLayout | None:
        """The layout for the size of the latest call; None before the first, or if it is made on the device.

        Under `min_recall`, its heads are the masks among which the model's heads choose.
        """
        return None if self._latest is None else self._latest.selector.layout

    def save_calibration(self, path: str | os.PathLike[str]) -> None:
        """Save what `min_recall` measured in the latest run, for `calibration=path` with any budget."""
        self.measured_calibration().save(path)

    # What follows is for adapters, which run their own hooks eagerly around calls that may be compiled.

    def measured_calibration(self) -> Calibration:
        """What `save_calibration` saves."""
        self._count_waiting()
        meter = self._tally.meter
        if meter is None or (calibration := meter.calibration(self.total)) is None:
            raise InputError(
                "nothing was measured, so there is no calibration; run the model with min_recall first, "
                "at a size where report() shows sparse calls"
            )
        return calibration

    def begin_run(self, total: int, driver: object = None) -> None:
        """Start a new report, at step 0. While a `driver` sets the step, `set_step` starts no other."""
        self.step = 0
        self.total, self.driver, self._tally = total, driver, Tally(self.model, self.settings)
        self._waiting: list[tuple[Routes, FinishedCall]] = []

    def advance(self, step: int) -> None:
        """Go on to `step`. The step that has ended counts, even if no call came in it."""
        self._count_waiting()
        self._tally.add_step(self.step)
        self.step = step

    def end_run(self) -> None:
        """Forget the step. The report stays until the next run begins."""
        self._count_waiting()
        self.step = self.driver = None

    def routes(
        self,
        grid: TokenGrid,
        device: torch.device,
        dtype: torch.dtype,
        head_dim: int,
        gradients: bool,
        is_padded: bool,
        host: HostAttention | None = None,
    ) -> Routes:
        """The ways to run calls of this kind. What cannot run is refused here, before any dense step is paid for.

        Under `backend="auto"`, none of them is slower than `host`.
        """
        problem = Problem(device, dtype, head_dim).needing(Feature.GRADIENTS, gradients)
        key = grid, grid.columns, problem, is_padded, host
        if (routes := self._routes.pop(key, None)) is None:
            routes = Routes.choose(grid, problem, is_padded, self._mask, self.settings)
            if host is not None and self.settings.backend == "auto" and not (gradients or self.settings.always_dense):
                routes = raced(routes, problem, host)
        self._routes = {**dict(list(self._routes.items())[1 - _SIZES_KEPT :]), key: routes}
        self._latest = routes
        if routes.no_gain and not self.settings.always_dense:
            self.warn(f"attention ran dense because {routes.no_gain}. Name a backend to run sparse all the same")
            is_adaptive = isinstance(routes.selector, AdaptiveSelector)
            if reason := why_no_gpu_kernel(problem.needing(Feature.ADAPTIVE, is_adaptive)):
                self.warn(reason)
        return routes

    def start_call(
        self, routes: Routes, layer: str, depth: int, prefers_stock: bool = False
    ) -> tuple[Route, CallRecord]:
        """The route of a layer at this step. `prefers_stock` says that the user has chosen the host's dense kernel."""
        route = None if routes.no_gain else self._route_of_step(routes)
        if route is None or route.selector is None or depth < (self.settings.dense_layers or 0):
            return routes.stock if prefers_stock and not routes.is_quantized else routes.dense, CallRecord()
        choice = route.selector.planned_choice(layer, self.step, self.total)
        return route, CallRecord(None if choice is None else upload(choice, routes.device))

    def finish_calls(self, routes: Routes, calls: Sequence[FinishedCall], bypassed_flops: Sequence[int] = ()) -> None:
        """Count the calls of one forward. If they measured recall, the host waits for it once."""
        self._tally.add(routes, calls, bypassed_flops, self.step, self.total)

    def warn(self, note: str) -> None:
        """Put a note in the report and raise it as a warning, once in a run."""
        self._tally.warn(note)

    def _count_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for routes, group in groupby(waiting, key=lambda entry: entry[0]):
            self.finish_calls(routes, [call for _, call in group])

    def _route_of_step(self, routes: Routes) -> Route | None:
        """None if the step is dense."""
        settings = self.settings
        if settings.always_dense:
            return None
        if self.step is None:
            if settings.dense_steps or settings.dense_last_steps:
                self.warn(
                    "the denoising step is unknown, so no step is kept dense; call set_step(i, total) in your own "
                    "loop, apply the patch to the pipeline that runs, or pass dense_steps=0"
                )
            return routes.sparse
        if routes.warmup is not None and self.step in settings.warmup_steps(self.total):
            return routes.warmup
        sparse = settings.sparse_steps(self.total)
        if not sparse:
            self.warn(f"dense_steps and dense_last_steps cover all {self.total} steps; lower them to gain any speed")
        return routes.sparse if self.step in sparse else None


def _chunk_by_chunk(dense: DenseAttention, causal: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention with no mask: each chunk's queries attend the keys up to its end."""
    history = k.shape[1] - q.shape[1]
    bounds = history, *range(chunk_end(history, causal), k.shape[1], causal), k.shape[1]
    return torch.cat([dense(q[:, a - history : b - history], k[:, :b], v[:, :b]) for a, b in pairwise(bounds)], 1)


def torch_attention(kv_lengths: Tensor | None, scale: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    mask = None
    if kv_lengths is not None:
        valid = torch.arange(k.shape[1], device=k.device) < kv_lengths[:, None]
        k, v = (t.masked_fill(~valid[..., None, None], 0) for t in (k, v))  # a zero weight does not cancel a NaN
        mask = valid[:, None, None]
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1]).transpose(
        1, 2
    )

"""`Runtime`: the schedule, the method and the report, for the attention calls of any model."""

import os
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from radial_attn.backends import choose_backend, why_no_gpu_kernel
from radial_attn.backends.base import Feature, Problem
from radial_attn.backends.machine import arch_of
from radial_attn.errors import InputError, RadialError, whole_number
from radial_attn.families import named_preset
from radial_attn.families.preset import CAUTIOUS
from radial_attn.grid import TokenGrid
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.layout.varlen import chunk_end
from radial_attn.masks.adaptive.mask import AdaptiveMask
from radial_attn.masks.radial.budget import BudgetSelector
from radial_attn.masks.radial.calibration import Calibration
from radial_attn.masks.radial.mask import RadialMask
from radial_attn.masks.support import Use
from radial_attn.masks.trained import TrainedMask
from radial_attn.ops.attention import check_call
from radial_attn.ops.dense import torch_attention
from radial_attn.runtime.race import HostAttention, raced
from radial_attn.runtime.report import Report
from radial_attn.runtime.report.record import CallRecord
from radial_attn.runtime.route import DenseAttention, LayerInput, Route, attention_dtype
from radial_attn.runtime.routes import Routes
from radial_attn.runtime.run import Run, Runs
from radial_attn.runtime.schedule import Stage, stage_of_noise, stage_of_step
from radial_attn.runtime.settings import Settings
from radial_attn.runtime.tally import FinishedCall, Tally

Step = TypeVar("Step")
_SIZES_KEPT = 4
_STATE_VERSION = 4


class Runtime:
    """Sparse attention for a model that calls it in place of its own self-attention. It needs torch alone.

    Several threads may use one runtime at once. Each has its own step and its own report.

    Args:
        preset: The name of a preset, whose values the settings default to. With None, the defaults suit any model.
        **settings: Those of `radial_attn.apply`, except `compile` and `family`.

    Raises:
        InputError: The preset is unknown, or a setting is out of range.
        BackendError: The named backend lacks what a setting needs.

    Example:
        >>> runtime = Runtime("wan2.1-14b", pattern="radial", dense_steps=1)
        >>> q = k = v = torch.randn(1, 24 * 128, 2, 32)
        >>> for step in range(2):
        ...     runtime.set_step(step, 2)
        ...     out = runtime.attention(q, k, v, layer=3, grid=TokenGrid(24, 128))
        >>> runtime.report().sparse_steps
        1
    """

    # If the user named no method, the radial mask's settings. They take over when the default level cannot run.
    fallback: Settings | None

    def __init__(self, preset: str | None = None, **settings: Any) -> None:
        if unknown := settings.keys() - {field.name for field in fields(Settings)} | settings.keys() & {"compile"}:
            raise InputError(
                f"Runtime has no setting {min(unknown)!r}; it takes those of apply, except compile and family"
            )
        defaults = CAUTIOUS if preset is None else named_preset(preset).settings
        self._set_up_from(preset or "this model", Settings(**settings), defaults)

    def _set_up_from(self, model: str, given: Settings, defaults: Mapping[str, Any]) -> None:
        self._set_up(model, given.or_default_level().filled_from(defaults))
        if given.leaves_method_open and given.warmup_density is None:
            self.fallback = given.filled_from(defaults)

    def _set_up(self, model: str, settings: Settings, calibration: Calibration | None = None) -> None:
        """`settings` has been filled from a preset. A pickle brings its `calibration`, as the file may be gone."""
        self.model, self.settings = model, settings
        self.fallback = None
        self.mask = settings.mask.loaded(settings) if calibration is None else RadialMask(calibration)
        self.calibration = self.mask.calibration if isinstance(self.mask, RadialMask) else None
        self._routes: dict[Hashable, Routes] = {}
        self._routes_lock = threading.RLock()
        self._latest: Routes | None = None
        self._runs = Runs(lambda: Tally(model, self.settings))

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the settings and any step that was given, and starts a report of its own."""
        run = self._runs.reported()
        kept = {"model": self.model, "calibration": self.calibration, "total": run.total}
        step = run.step if run.has_given_step else None
        settings = {"settings": vars(self.settings), "fallback": self.fallback and vars(self.fallback)}
        return {"version": _STATE_VERSION, **settings, "step": step, **kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _STATE_VERSION:
            raise InputError("this pickle is from a later release; upgrade radial-attn")
        settings = Settings(**state["settings"])
        if state["version"] < 4 and settings.density is None:  # with a density, a level ran at that, and still does
            settings = replace(settings, tolerance=settings.level_tolerance)
        self._set_up(state["model"], settings, state["calibration"])
        if fallback := state.get("fallback"):
            self.fallback = Settings(**fallback)
        if state["step"] is not None:
            self._runs.lend(self._runs.begin(state["step"], state["total"]))

    @property
    def step(self) -> int | None:
        """This thread's step, from 0, or None if it is unknown."""
        return self._runs.reported().step

    @property
    def total(self) -> int:
        """The number of steps in this thread's run, or 0 if it is unknown."""
        return self._runs.reported().total

    def set_step(self, i: int, total: int) -> None:
        """Say that the coming calls belong to step `i`, from 0, of `total`. Going back to 0 starts a new report."""
        i, total = whole_number("the step", i, minimum=0), whole_number("total", total)
        if i >= total:
            raise InputError(f"steps count from 0, so the step must be below the total of {total}, not {i}")
        run = self._runs.own()
        if run is None or not (run.is_driven or (run.has_given_step and (i > 0 or run.step == 0))):
            self._runs.lend(run := self._runs.begin())
        self._runs.resume(run)
        run.go_to(i, total)

    def steps(self, timesteps: Collection[Step]) -> Iterator[Step]:
        """Yield each of `timesteps` as a step of a new run. It fits where a host wraps its loop in a progress bar.

        When the loop ends, by running out, by `break` or by an exception, the step is unknown again.
        """
        total = len(timesteps)
        self._runs.lend(run := self._runs.begin(0, total))
        try:
            for i, timestep in enumerate(timesteps):
                self._runs.resume(run)
                run.go_to(i, total)
                yield timestep
        finally:
            run.end()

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
        module: torch.nn.Module | None = None,
        hidden_states: Tensor | None = None,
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
            module: The layer's attention module. Only a method with weights of its own needs it.
            hidden_states: Likewise, that module's input.

        Returns:
            A tensor shaped like `q`. Under autocast it has the dtype that torch's attention would give.

        Raises:
            InputError: The tensors do not fit each other or the grid, or the method cannot handle this size.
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
        if gradients:
            self.expect(Use.GRADIENTS)
        routes = self.routes(grid, q.device, q.dtype, q.shape[3], gradients, is_padded=kv_lengths is not None)
        route, record = self.start_call(routes, str(depth), depth)
        dense = partial(torch_attention, kv_lengths, factor)
        if grid.causal is not None:
            dense = partial(_chunk_by_chunk, dense, grid.causal)
        out = route.attend(record, q, k, v, kv_lengths, factor, dense, LayerInput(module, hidden_states))
        self.run.add_call(routes, FinishedCall(str(depth), route, record, 4 * q.numel() * grid.tokens))
        return out

    def report(self) -> Report:
        """What has run in the latest run. A thread that has made runs gets its own latest one."""
        run = self._runs.reported()
        run.count_waiting()
        report = replace(run.tally.report(), settings=self.settings)  # they change if the radial mask takes over
        if run.step and not run.total and not report.sparse_calls and not report.notes:
            # The number of steps is unknown, so no call could warn that the warm-up would cover them all.
            return replace(report, notes=("no step has run sparse so far; if the run is over, lower dense_steps",))
        return report

    @property
    def layout(self) -> BlockLayout | None:
        """The layout for the size of the latest call; None before the first, or if it is made on the device.

        Under `min_recall`, it has one head for each mask that the model's heads can choose.
        """
        routes = self._runs.reported().routes or self._latest
        return None if routes is None else routes.selector.layout

    def save_calibration(self, path: str | os.PathLike[str]) -> None:
        """Save what `min_recall` measured in the latest run, for `calibration=path` with any budget."""
        self.measured_calibration().save(path)

    # What follows is for adapters, which run their own hooks eagerly around calls that may be compiled.

    def measured_calibration(self) -> Calibration:
        """What `save_calibration` saves."""
        run = self._runs.reported()
        run.count_waiting()
        measured = run.tally.measured
        if measured is None or not isinstance(measured.selector, BudgetSelector):
            raise InputError(
                "nothing was measured, so there is no calibration; run the model with min_recall first, "
                "at a size where report() shows sparse calls"
            )
        return measured.selector.calibration_from(run.tally.recalls, measured.grid, run.total)

    @property
    def run(self) -> Run:
        """The run in which this thread's calls count."""
        return self._runs.current()

    def begin_run(self, total: int, is_shared: bool = False) -> Run:
        """Start a new run at step 0, for this thread. `set_step` does not start another until it has ended.

        With `is_shared` it is the run of every thread, for an adapter that may set the step from any of them.
        """
        run = self._runs.begin(0, total)
        run.is_driven = True
        if is_shared:
            self._runs.share(run)
        return run

    def resume(self, run: Run) -> None:
        """Count this thread's calls in `run` again."""
        self._runs.resume(run)

    def follow_timestep(self, timestep: float | None, pure_noise: float) -> None:
        """Unless the step has been given, take it from a timestep that falls from `pure_noise` to 0.

        A lower timestep is the next step, and a higher one starts a new run. With None the step is unknown.
        """
        run = self.run
        if run.has_given_step:
            return
        if timestep is None:
            if run.timestep is not None:
                run.end()
            return
        if run.timestep is None or timestep > run.timestep:
            run = self._runs.begin(0)
            run.pure_noise = pure_noise
        elif timestep < run.timestep:
            run.go_to((run.step or 0) + 1, 0)
        run.timestep = timestep

    def expect(self, *uses: Use) -> None:
        """Change to the radial mask for good, if the user named no method and only that mask supports these uses."""
        with self._routes_lock:
            if self.fallback and self.settings.why_unsupported(*uses) and not self.fallback.why_unsupported(*uses):
                self._fall_back(self.fallback)

    def _fall_back(self, radial: Settings) -> None:
        """It lasts, so that a model which was trained through the mask is also sampled through it."""
        self.settings, self.mask, self.fallback, self._routes = radial, radial.mask, None, {}
        (run := self.run).count_waiting()
        if run.tally.report().sparse_calls:  # a report is about one method
            run.tally = Tally(self.model, radial)

    def _choose(self, grid: TokenGrid, problem: Problem, is_padded: bool) -> Routes:
        mask, settings = self.mask, self.settings
        will_run = settings.tolerance and not (settings.always_dense or grid.causal or problem.needs)
        try:
            if will_run and isinstance(mask, AdaptiveMask) and arch_of(problem.device):
                mask.compile_ahead(grid, problem, settings)
            return Routes.choose(grid, problem, is_padded, mask, settings, choose_backend)
        except RadialError:  # such as for causal chunks
            if (radial := self.fallback) is None:
                raise
        routes = Routes.choose(grid, problem, is_padded, radial.mask, radial, choose_backend)
        self._fall_back(radial)
        return routes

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
        """The routes for calls of this kind. What cannot run is refused here, before the dense steps have taken time.

        Under `backend="auto"`, none of them is slower than `host`.
        """
        problem = Problem(device, dtype, head_dim).needing(Feature.GRADIENTS, gradients)
        key = grid, grid.columns, problem, is_padded, host
        with self._routes_lock:
            if (routes := self._routes.pop(key, None)) is None:
                routes = self._choose(grid, problem, is_padded)
                is_raced = self.settings.backend == "auto" and not (gradients or self.settings.always_dense)
                if host is not None and is_raced and not self.mask.needs_layer:  # the host's lacks its added output
                    routes = raced(routes, problem, host)
            self._routes = {**dict(list(self._routes.items())[1 - _SIZES_KEPT :]), key: routes}
        self._latest = self.run.routes = routes
        if routes.no_gain and not self.settings.always_dense:
            self.warn(f"attention ran dense because {routes.no_gain}. Name a backend to run sparse all the same")
            is_adaptive = Feature.ADAPTIVE in routes.selector.needs(self.settings)
            if reason := why_no_gpu_kernel(problem.needing(Feature.ADAPTIVE, is_adaptive)):
                self.warn(reason)
        return routes

    def start_call(
        self, routes: Routes, layer: str, depth: int, prefers_stock: bool = False
    ) -> tuple[Route, CallRecord]:
        """The route of a layer at this step. `prefers_stock` says that the user has chosen the host's dense kernel."""
        run = self.run
        route = routes.of_call(Stage.DENSE if routes.no_gain else self._stage(routes, run), depth, prefers_stock)
        if route.selector is None or not route.is_sparse:
            return route, CallRecord()
        plan = route.selector.plan(layer, run.step if run.total else None, run.total)
        if isinstance(self.mask, TrainedMask):
            record = CallRecord(plan, routes.device)
            record.why_unmeasured = f"the model was trained with {self.mask.title}, so dense attention is not its truth"
            return route, record
        is_sampled = route is routes.sparse and run.tally.sampler.picks(layer, routes.grid.tokens)
        return route, CallRecord(plan, routes.device, is_sampled)

    def finish_calls(self, routes: Routes, calls: Sequence[FinishedCall], bypassed_flops: Sequence[int] = ()) -> None:
        """Count the calls of one forward. If they measured recall, the host waits for it once."""
        run = self.run
        run.tally.add(routes, calls, bypassed_flops, run.step)

    def warn(self, note: str) -> None:
        """Put a note in the report and raise it as a warning, once in a run."""
        self.run.tally.warn(note)

    def _stage(self, routes: Routes, run: Run) -> Stage:
        """The stage of the run's step, with a warning where the schedule cannot do what the settings ask."""
        settings, last = self.settings, self.settings.dense_last_steps
        if settings.always_dense:
            return Stage.DENSE
        if run.step is None:
            if settings.dense_steps or last:
                self.warn(
                    "the denoising step is unknown, so no step is kept dense; call set_step(i, total) in your own "
                    "loop, or pass dense_steps=0, as training should"
                )
            return Stage.SPARSE
        if not run.total:
            if last and isinstance(last, int):
                self.warn(
                    f"dense_last_steps={last} is not applied, because a timestep does not tell how many steps are "
                    "left; give it as a fraction, or call set_step(i, total) in your loop"
                )
            return stage_of_noise(settings, run.step, (run.timestep or 0) / run.pure_noise)
        stage = stage_of_step(settings, run.step, run.total)
        if not settings.sparse_steps(run.total) and not (stage is Stage.WARM_UP and routes.warmup):
            self.warn(f"dense_steps and dense_last_steps cover all {run.total} steps; lower them to gain any speed")
        return stage


def _chunk_by_chunk(dense: DenseAttention, causal: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention with no mask: each chunk's queries attend the keys up to its end."""
    history = k.shape[1] - q.shape[1]
    bounds = history, *range(chunk_end(history, causal), k.shape[1], causal), k.shape[1]
    return torch.cat([dense(q[:, a - history : b - history], k[:, :b], v[:, :b]) for a, b in pairwise(bounds)], 1)

"""Tracking a pipeline's denoising step from its progress bar, or from the timesteps if its loop has no bar.

Every pipeline with a bar advances it once per step. The scheduler's `step_index` is offset in video-to-video and absent
from some schedulers, and counting forwards fails because guidance makes several per step.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from radial_attn.adapters.diffusers import loops
from radial_attn.adapters.diffusers.internals import steps_of_a_chunk
from radial_attn.adapters.diffusers.patch import Patch
from radial_attn.adapters.diffusers.pipeline_runtime import PipelineRuntime
from radial_attn.runtime.run import Run

Patches = Callable[[], Mapping[Any, Patch]]  # returns a pipeline's current patch for each transformer


class _PipelineLoop:
    """A `Loop` that starts a `Run` in each of its pipeline's runtimes. Constructing it opens it."""

    def __init__(self, pipe: Any, patches: Patches, total: int) -> None:
        self.pipe, self.is_open, self._patches = pipe, True, patches
        self._step, self._steps = 0, total
        self._runs: dict[PipelineRuntime, Run] = {}
        self._follow()
        loops.enter(self)

    def patch_of(self, transformer: Any) -> Patch | None:
        return self._follow().get(transformer)

    def start_forward(self, inputs: Mapping[str, Any]) -> None:
        """Do nothing. Only a loop without a progress bar needs the arguments."""

    def _follow(self) -> Mapping[Any, Patch]:
        """Resume the runs on this thread, and start one for any transformer that a step callback has attached."""
        for runtime, run in self._runs.items():
            runtime.resume(run)
        patches = self._patches()
        for runtime in {patch.runtime for patch in patches.values()} - self._runs.keys():
            self._runs[runtime] = runtime.begin_run(self._steps)
            self._runs[runtime].go_to(self._step, self._steps)
        return patches

    def _go_to(self, step: int, steps: int) -> None:
        """Move to `step`. The report counts the step that has just ended, even if it made no attention call."""
        self._step, self._steps = step, steps
        for run in self._runs.values():
            run.tally.add_step(run.step)
            run.go_to(step, steps)

    def _end(self, has_run: bool) -> None:
        self.is_open = False
        runs = self._runs.values()
        for run in runs:
            run.end()
        if has_run and not any(run.reached or run.tally.report().calls for run in runs):
            for run in runs:
                run.tally.warn("the patch was bypassed: the pipeline ran, and no attention call reached it")


class ProgressBar(_PipelineLoop):
    """Wraps a pipeline's progress bar, and passes each step that it counts to the runtimes."""

    def __init__(self, pipe: Any, patches: Patches, bar: Any, total: int) -> None:
        self._bar = self._entered = bar
        self._total, self._done = total, 0
        super().__init__(pipe, patches, total)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entered, name)

    def __enter__(self) -> "ProgressBar":
        self._entered = self._bar.__enter__()
        return self

    def __exit__(self, *error: Any) -> Any:
        self._end(has_run=error[0] is None and self._done > 0)
        return self._bar.__exit__(*error)

    def __iter__(self) -> Iterator[Any]:
        try:
            for item in self._bar:
                yield item
                self._advance(1)
        finally:
            self._end(has_run=self._done == self._total)

    def __del__(self) -> None:
        """End the runs of a bar that was never closed, so that later forwards do not inherit its last step."""
        for run in self._runs.values():
            run.end()

    def update(self, n: int = 1) -> Any:
        self._advance(n)
        return self._entered.update(n)

    def close(self) -> None:
        self._end(has_run=self._done == self._total)
        self._entered.close()

    def _advance(self, steps: int) -> None:
        self._done += steps
        if self.is_open:
            self._follow()
            loops.enter(self)
            total = steps_of_a_chunk(self.pipe) or self._total  # each chunk has its own warm-up
            self._go_to(min(self._done, self._total - 1) % total, total)


class ChunkLoop(_PipelineLoop):
    """One chunk of a loop with no bar. Its steps are counted from the timesteps that the model is given."""

    def __init__(self, pipe: Any, patches: Patches, count_steps: Callable[[], int]) -> None:
        self._count_steps = count_steps
        self._point: tuple[Any, ...] | None = None
        super().__init__(pipe, patches, total=1)  # the scheduler is set up within the chunk

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        self._end(has_run=error[0] is None)

    def start_forward(self, inputs: Mapping[str, Any]) -> None:
        """Advance if the timestep, the latents' shape or the scheduler's index has changed.

        The timestep alone is not enough: pyramid stages share one, and rounding can give two steps the same one.
        """
        index, total = getattr(self.pipe.scheduler, "step_index", None), self._count_steps()
        previous, self._point = self._point, (float(inputs["timestep"].max()), inputs["hidden_states"].shape, index)
        is_next = previous is not None and previous != self._point
        self._go_to(min(self._step + is_next, total - 1), total)

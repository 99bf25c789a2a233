"""Telling a pipeline's runtimes their step: from its progress bar, or in a loop that has none from the timesteps.

Every pipeline with a bar advances it once a step. The scheduler's own index is offset in video-to-video and missing in
some, and guidance makes forwards a poor count.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from radial_attn.adapters.diffusers import loops
from radial_attn.adapters.diffusers.internals import steps_of_a_chunk
from radial_attn.adapters.diffusers.patch import Patch
from radial_attn.adapters.diffusers.pipeline_runtime import PipelineRuntime
from radial_attn.runtime.run import Run

Patches = Callable[[], Mapping[Any, Patch]]  # by transformer, those that serve a pipeline now


class _PipelineLoop:
    """A `Loop` with a run in each runtime that serves its pipeline. It is open from when it is made."""

    def __init__(self, pipe: Any, patches: Patches, total: int) -> None:
        self.pipe, self.is_open, self._patches = pipe, True, patches
        self._step, self._steps = 0, total
        self._runs: dict[PipelineRuntime, Run] = {}
        self._follow()
        loops.enter(self)

    def patch_of(self, transformer: Any) -> Patch | None:
        return self._follow().get(transformer)

    def start_forward(self, inputs: Mapping[str, Any]) -> None:
        """A loop that is told its steps has no use for the arguments."""

    def _follow(self) -> Mapping[Any, Patch]:
        """Make the runs this thread's. One begins for any transformer that a step's callback has attached."""
        for runtime, run in self._runs.items():
            runtime.resume(run)
        patches = self._patches()
        for runtime in {patch.runtime for patch in patches.values()} - self._runs.keys():
            self._runs[runtime] = runtime.begin_run(self._steps)
            self._runs[runtime].go_to(self._step, self._steps)
        return patches

    def _go_to(self, step: int, steps: int) -> None:
        """The step that has ended counts, even if no call came in it."""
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
    """A pipeline's own progress bar, with the steps that it counts passed on."""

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
        """A bar that is dropped without being closed must not leave its last step in force."""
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
        """A pyramid's next stage starts at the same timestep, and rounding can give two steps the same one."""
        index, total = getattr(self.pipe.scheduler, "step_index", None), self._count_steps()
        previous, self._point = self._point, (float(inputs["timestep"].max()), inputs["hidden_states"].shape, index)
        is_next = previous is not None and previous != self._point
        self._go_to(min(self._step + is_next, total - 1), total)

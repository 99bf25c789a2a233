"""`Run`: the step and the tally of one denoising loop. `Runs` keeps those of several threads apart."""

import itertools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from radial_attn.runtime.per_thread import PerThread
from radial_attn.runtime.routes import Routes
from radial_attn.runtime.tally import FinishedCall, Tally

_MOST_UNCOUNTED = 256  # Calls are counted in groups, because reading their recall synchronises with the GPU.
_ticks = itertools.count()


@dataclass(eq=False)
class Run:
    """One denoising loop, or a stretch of calls whose step is unknown. Each has its own report.

    Attributes:
        step: From 0, or None if it is unknown.
        total: The number of steps, or 0 if it is unknown.
        is_driven: An adapter sets the step, so `set_step` starts no other run.
        timestep: The latest one, if the steps are counted from the model's timesteps. It falls from `pure_noise` to 0.
        routes: Those of the latest call.
        reached: The layers that an adapter has seen called.
    """

    tally: Tally
    step: int | None = None
    total: int = 0
    is_driven: bool = False
    has_ended: bool = False
    timestep: float | None = None
    pure_noise: float = 1.0
    routes: Routes | None = None
    reached: set[str] = field(default_factory=set)
    began: int = field(default_factory=lambda: next(_ticks))
    last_used: int = field(default_factory=lambda: next(_ticks))
    _waiting: list[tuple[Routes, FinishedCall]] = field(default_factory=list)

    @property
    def has_given_step(self) -> bool:
        """Whether a caller has said what the step is."""
        return self.step is not None and self.timestep is None

    def add_call(self, routes: Routes, call: FinishedCall) -> None:
        self._waiting.append((routes, call))
        if len(self._waiting) >= _MOST_UNCOUNTED:
            self.count_waiting()

    def count_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        self.count(waiting)

    def count(self, calls: Iterable[tuple[Routes, FinishedCall]]) -> None:
        """Count calls of the present step, which may be of several sizes."""
        for routes, group in itertools.groupby(calls, key=lambda entry: entry[0]):
            self.tally.add(routes, [call for _, call in group], (), self.step)

    def go_to(self, step: int, total: int) -> None:
        self.count_waiting()
        self.step, self.total = step, total

    def end(self) -> None:
        """Forget the step. Later calls belong to another run."""
        self.count_waiting()
        had_ended = self.has_ended
        self.step, self.timestep, self.is_driven, self.has_ended = None, None, False, True
        if not had_ended:
            self.tally.conclude()


class Runs:
    """The runs of one runtime. A run belongs to the thread that began it."""

    def __init__(self, new_tally: Callable[[], Tally]) -> None:
        self._new_tally = new_tally
        self._latest = Run(new_tally(), has_ended=True)
        self._own: PerThread[Run | None] = PerThread(None)
        self._lent: Run | None = None

    def begin(self, step: int | None = None, total: int = 0) -> Run:
        run = self._latest = Run(self._new_tally(), step, total)
        self.resume(run)
        return run

    def resume(self, run: Run) -> None:
        """Make `run` this thread's again, after one that was nested in it."""
        run.last_used = next(_ticks)
        self._own.swap(run)

    def lend(self, run: Run) -> None:
        """Let threads with no run of their own join this one, until its owner makes an attention call itself.

        That serves a loop that sets the step and hands its forwards to other threads, as `nn.DataParallel` does.
        """
        self._lent = run

    def share(self, run: Run) -> None:
        """Make `run` that of every thread."""
        self._own.reset(run)

    def own(self) -> Run | None:
        """This thread's run, unless that has ended."""
        run = self._own.get()
        return None if run is None or run.has_ended else run

    def current(self) -> Run:
        """The run in which this thread's calls count. If there is none, one begins whose step is unknown."""
        run, lent = self.own(), self._lent
        if run is None or run.step is None:
            run = lent if lent is not None and not lent.has_ended else run or self.begin()
        elif run is lent:
            self._lent = None
        run.last_used = next(_ticks)
        return run

    def reported(self) -> Run:
        """This thread's latest run, or anyone's if it has had none. The main thread also sees a later one."""
        run, latest = self._own.get(), self._latest
        if run is None or (threading.current_thread() is threading.main_thread() and latest.began > run.last_used):
            return latest
        return run

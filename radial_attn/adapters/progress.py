"""Reading the denoising step from a pipeline's progress bar, which every pipeline advances once a step.

The scheduler's own index is offset in video-to-video and missing in some, and guidance makes forwards a poor count.
"""

import warnings
from collections.abc import Iterator, Sized
from typing import Any

from radial_attn.adapters.patch import patch_of, transformers_of
from radial_attn.adapters.run import Run
from radial_attn.errors import InputError


class Watcher:
    """Stands in for one pipeline's `progress_bar` method."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.previous = vars(pipe).get("progress_bar")

    @classmethod
    def install(cls, pipe: Any) -> None:
        if not isinstance(vars(pipe).get("progress_bar"), cls):
            pipe.progress_bar = cls(pipe)

    @classmethod
    def uninstall(cls, pipe: Any) -> None:
        """Give the method back, unless one of the pipeline's transformers still needs the step."""
        watcher = vars(pipe).get("progress_bar")
        if isinstance(watcher, cls) and not any(map(patch_of, transformers_of(pipe))):
            del pipe.progress_bar
            if watcher.previous is not None:
                pipe.progress_bar = watcher.previous

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        make = self.previous or type(self.pipe).progress_bar.__get__(self.pipe)
        bar = make(*args, **kwargs)
        given: dict[str, Any] = dict(zip(("iterable", "total"), args, strict=False), **kwargs)
        total = len(given["iterable"]) if isinstance(given.get("iterable"), Sized) else given.get("total")
        patches = [patch_of(transformer) for transformer in transformers_of(self.pipe)]
        if not all(patches):
            warnings.warn(
                "radial_attn: this pipeline has a transformer that is not patched, and it runs dense; "
                "call radial_attn.apply(pipe) again after replacing one",
                stacklevel=2,
            )
        return _Bar(bar, total, {patch.run for patch in patches if patch}) if total else bar


class _Bar:
    """A progress bar that also tells runs their step."""

    def __init__(self, bar: Any, total: int, runs: set[Run]) -> None:
        self._bar = self._entered = bar
        self._total, self._runs, self._done = total, runs, 0
        for run in runs:
            run.begin(total, driver=self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entered, name)

    def __enter__(self) -> "_Bar":
        self._entered = self._bar.__enter__()
        return self

    def __exit__(self, *error: Any) -> Any:
        self._end(finished=error[0] is None)
        return self._bar.__exit__(*error)

    def __iter__(self) -> Iterator[Any]:
        try:
            for item in self._bar:
                yield item
                self._advance(1)
        finally:
            self._end(finished=self._done == self._total)

    def update(self, n: int = 1) -> Any:
        self._advance(n)
        return self._entered.update(n)

    def _advance(self, steps: int) -> None:
        self._done += steps
        for run in self._runs:
            if run.driver is not self:
                raise InputError(
                    "another run started on this transformer before this one ended; give each thread its own pipeline"
                )
            run.step = min(self._done, self._total - 1)

    def _end(self, finished: bool) -> None:
        for run in self._runs:
            if run.driver is self:
                run.end()
                if finished and self._done and not run.report.calls:
                    run.warn("the patch was bypassed: the pipeline ran, and no attention call reached it")

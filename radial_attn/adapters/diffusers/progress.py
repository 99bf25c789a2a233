"""Reading the denoising step from a pipeline's progress bar, which every pipeline advances once a step.

The scheduler's own index is offset in video-to-video and missing in some, and guidance makes forwards a poor count.
"""

import copy
from collections.abc import Iterator, Sized
from typing import Any

from radial_attn.adapters.diffusers.installer import Installer
from radial_attn.adapters.diffusers.internals import progress_bar_owners, steps_of_a_chunk
from radial_attn.adapters.diffusers.model_tree import transformers_of
from radial_attn.adapters.diffusers.patch import patch_of
from radial_attn.adapters.diffusers.pipeline_runtime import PipelineRuntime
from radial_attn.errors import InputError


class ProgressWatcher:
    """Stands in for the `progress_bar` method of one pipeline, or of one `block` of a modular pipeline."""

    installer: Installer | None = None
    block: Any = None

    def __init__(self, pipe: Any, owner: Any) -> None:
        self.pipe, self.block = pipe, None if owner is pipe else owner
        self.previous = vars(owner).get("progress_bar")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """`pipe.blocks` copies the blocks alone. Those copies get their own method back, and none of the weights."""
        if self.block is not None and id(self.pipe) not in memo:
            return copy.deepcopy(self._stock_method(), memo)
        clone = memo[id(self)] = copy.copy(self)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    @property
    def owner(self) -> Any:
        return self.pipe if self.block is None else self.block

    @classmethod
    def all_of(cls, pipe: Any) -> list["ProgressWatcher"]:
        methods = (vars(owner).get("progress_bar") for owner in progress_bar_owners(pipe))
        return [method for method in methods if isinstance(method, cls)]

    @classmethod
    def install(cls, pipe: Any, installer: Installer) -> None:
        for owner in progress_bar_owners(pipe):
            if not isinstance(vars(owner).get("progress_bar"), cls):
                owner.progress_bar = cls(pipe, owner)
            owner.progress_bar.installer = installer

    @classmethod
    def uninstall(cls, pipe: Any) -> None:
        """Give the method back, unless one of the pipeline's transformers still needs the step."""
        for watcher in () if any(map(patch_of, transformers_of(pipe))) else cls.all_of(pipe):
            del watcher.owner.progress_bar
            if watcher.previous is not None:
                watcher.owner.progress_bar = watcher.previous

    def _stock_method(self) -> Any:
        return self.previous or type(self.owner).progress_bar.__get__(self.owner)

    def runtimes(self) -> set[PipelineRuntime]:
        """The runs of the transformers that the pipeline holds now, after any new one has been patched."""
        if self.installer is not None:
            self.installer.adopt(self.pipe)
        return {patch.runtime for patch in map(patch_of, transformers_of(self.pipe)) if patch}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bar = self._stock_method()(*args, **kwargs)
        given: dict[str, Any] = dict(zip(("iterable", "total"), args, strict=False), **kwargs)
        total = len(given["iterable"]) if isinstance(given.get("iterable"), Sized) else given.get("total")
        return _ProgressBar(bar, total, self) if total else bar


class _ProgressBar:
    """A progress bar that also tells runs their step."""

    def __init__(self, bar: Any, total: int, watcher: ProgressWatcher) -> None:
        self._bar = self._entered = bar
        self._total, self._watcher, self._done = total, watcher, 0
        self._runtimes: set[PipelineRuntime] = set()
        self._follow()

    def _follow(self) -> None:
        """Drive the runs of the pipeline's transformers. A step's callback, which may attach one, comes before this."""
        for runtime in self._watcher.runtimes() - self._runtimes:
            runtime.begin_run(self._total, driver=self)
            self._runtimes.add(runtime)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entered, name)

    def __enter__(self) -> "_ProgressBar":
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
        self._follow()
        total = steps_of_a_chunk(self._watcher.pipe) or self._total  # each chunk has its own warm-up
        for runtime in self._runtimes:
            if runtime.driver is not self:
                raise InputError(
                    "another run started on this transformer before this one ended; give each thread its own pipeline"
                )
            runtime.advance(min(self._done, self._total - 1) % total)
            runtime.total = total

    def _end(self, finished: bool) -> None:
        for runtime in self._runtimes:
            if runtime.driver is self:
                runtime.end_run()
        if finished and self._done and not any(runtime.reached or runtime.report().calls for runtime in self._runtimes):
            for runtime in self._runtimes:
                runtime.warn("the patch was bypassed: the pipeline ran, and no attention call reached it")

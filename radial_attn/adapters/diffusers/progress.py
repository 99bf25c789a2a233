"""Watching a pipeline's denoising loops, by wrapping a method that each of them calls."""

import copy
from collections.abc import Collection, Sized
from functools import partial
from typing import Any

from radial_attn.adapters.diffusers.hooks import PATCHING
from radial_attn.adapters.diffusers.installer import Installer
from radial_attn.adapters.diffusers.internals import is_chunk_loop, progress_bar_owners, steps_in_chunk_loop
from radial_attn.adapters.diffusers.model_tree import experts_of, transformers_of
from radial_attn.adapters.diffusers.patch import Patch, patch_of, patches_of
from radial_attn.adapters.diffusers.pipeline_loops import ChunkLoop, ProgressBar
from radial_attn.adapters.diffusers.pipeline_runtime import PipelineRuntime

_BAR, _CHUNK = "progress_bar", "loop_step"


class ProgressWatcher:
    """Replaces the `method` of one pipeline, or of one `block` of a modular pipeline, and calls the original.

    That method is `progress_bar`, or `loop_step` for a loop that has no bar and denoises one chunk per iteration.

    Attributes:
        installer: Patches any transformer that is attached to the pipeline later. None after `Handle.remove`.
    """

    # Pickles from earlier releases lack some of these attributes, and rely on the defaults.
    installer: Installer | None = None
    block: Any = None
    method = _BAR

    def __init__(self, pipe: Any, owner: Any) -> None:
        self.pipe, self.block = pipe, None if owner is pipe else owner
        self.method = _CHUNK if is_chunk_loop(owner) else _BAR
        self.previous = vars(owner).get(self.method)
        if isinstance(self.previous, ProgressWatcher):  # a shallow copy of a pipeline has the original's watcher
            self.previous = self.previous.previous

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """`pipe.blocks` deep-copies the blocks. Give such a copy the original method, so that no weights are copied."""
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
        methods = (vars(owner).get(name) for owner in progress_bar_owners(pipe) for name in (_BAR, _CHUNK))
        return [method for method in methods if isinstance(method, cls) and method.pipe is pipe]

    @classmethod
    def install(cls, pipe: Any, installer: Installer) -> None:
        for owner in progress_bar_owners(pipe):
            watcher = cls(pipe, owner)
            setattr(owner, watcher.method, watcher)
        for watcher in cls.all_of(pipe):
            watcher.installer = installer

    @classmethod
    def uninstall(cls, pipe: Any, removed: Collection[PipelineRuntime]) -> None:
        """Restore the methods, unless a transformer still has a patch, which needs to know which pipeline calls it."""
        is_needed = any(map(patch_of, transformers_of(pipe)))
        for watcher in cls.all_of(pipe):
            if watcher.installer is not None and watcher.installer.runtime in removed:
                watcher.installer = None
            if not is_needed:
                watcher.installer = None
                delattr(watcher.owner, watcher.method)
                if watcher.previous is not None:
                    setattr(watcher.owner, watcher.method, watcher.previous)

    def _stock_method(self) -> Any:
        return self.previous or getattr(type(self.owner), self.method).__get__(self.owner)

    def patches(self) -> dict[Any, Patch]:
        """The pipeline's patch for each of its transformers. A newly attached transformer is patched first."""
        found = {}
        with PATCHING:
            for name, model in experts_of(self.pipe).items():
                patch = patch_for(self.pipe, model)
                if patch is None and self.installer is not None:
                    patch = self.installer.adopt(self.pipe, name, model)
                if patch is not None:
                    found[model] = patch
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.method == _CHUNK:
            return self._denoise_chunk(*args, **kwargs)
        bar = self._stock_method()(*args, **kwargs)
        given: dict[str, Any] = dict(zip(("iterable", "total"), args, strict=False), **kwargs)
        total = len(given["iterable"]) if isinstance(given.get("iterable"), Sized) else given.get("total")
        return ProgressBar(self.pipe, self.patches, bar, total) if total else bar

    def _denoise_chunk(self, components: Any, state: Any, **kwargs: Any) -> Any:
        count_steps = partial(steps_in_chunk_loop, components, state, kwargs.get("k", 0))
        with ChunkLoop(self.pipe, self.patches, count_steps):
            return self._stock_method()(components, state, **kwargs)


def patch_for(pipe: Any, transformer: Any) -> Patch | None:
    """The patch that was applied through this pipeline, or else one that was applied to the transformer directly."""
    patches = patches_of(transformer)
    if own := next((patch for patch in patches if pipe in patch.pipes), None):
        return own
    # A copied or unpickled patch has an empty `pipes`, so match it to its pipeline by their shared runtime.
    runtimes = [watcher.installer.runtime for watcher in ProgressWatcher.all_of(pipe) if watcher.installer]
    candidates = [*(patch for patch in patches if patch.runtime in runtimes), *(p for p in patches if p.is_bare)]
    if not candidates:
        return None
    candidates[0].pipes.add(pipe)
    candidates[0].hooks.watched.add(pipe)
    return candidates[0]

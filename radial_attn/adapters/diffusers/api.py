"""`apply`, `parallelize` and the `Handle` that they return."""

import os
import weakref
from dataclasses import fields
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from radial_attn.adapters.diffusers.hooks import PATCHING
from radial_attn.adapters.diffusers.installer import Installer
from radial_attn.adapters.diffusers.model_tree import experts_of
from radial_attn.adapters.diffusers.patch import Patch, patch_of
from radial_attn.adapters.diffusers.pipeline_runtime import PipelineRuntime
from radial_attn.adapters.diffusers.progress import ProgressWatcher, patch_for
from radial_attn.adapters.diffusers.sharding import shard_plan_of
from radial_attn.adapters.diffusers.tokenizer import warn_if_spaces_are_lost
from radial_attn.adapters.diffusers.trained_layers import method_of, settings_for
from radial_attn.errors import InputError
from radial_attn.families import CAUTIOUS, Family, built_in_family, family_of, named_preset, unsupported
from radial_attn.layout import BlockLayout
from radial_attn.masks import RADIAL, Mask, Use
from radial_attn.masks.radial.rule import RadialPattern
from radial_attn.masks.support import parallel_uses
from radial_attn.parallel.job import join_job
from radial_attn.parallel.ring import check_ring_degree
from radial_attn.runtime import Report, Settings


class Handle:
    """The patch on a pipeline or a transformer, as `apply` returns it. As a context manager, it is removed on exit."""

    def __init__(self, patches: list[Patch]) -> None:
        self._runtime, self._runtimes = patches[0].runtime, {patch.runtime for patch in patches}
        self._pipes = weakref.WeakSet(pipe for patch in patches for pipe in patch.pipes)

    @property
    def layout(self) -> BlockLayout | None:
        """The layout for the size of the latest forward; None before the first, or if it is made on the device.

        Under `min_recall`, it has one head for each mask that the model's heads can choose.
        """
        return self._runtime.layout

    def report(self) -> Report:
        """What has run in the latest pipeline call, or hand-written loop. Each thread sees its own latest one."""
        return self._runtime.report()

    def save_calibration(self, path: str | os.PathLike[str]) -> None:
        """Save what `min_recall` measured in the latest run, for `apply(..., calibration=path)` with any budget.

        Raises:
            InputError: Nothing was measured, or the file cannot be written.
        """
        self._runtime.save_calibration(path)

    def set_step(self, i: int, total: int) -> None:
        """Say that the coming forwards belong to step `i`, from 0, of `total`. Pipelines need no such call.

        It holds for the calling thread. Without it, a bare transformer's warm-up follows the timestep.

        Raises:
            InputError: `i` is not a whole number below `total`.
        """
        self._runtime.set_step(i, total)

    def remove(self) -> None:
        """Undo all that `apply` and `parallelize` did. It does nothing a second time, or after a later `apply`.

        Another pipeline that shares the transformer keeps its own patch.
        """
        with PATCHING:
            for patch in [patch for runtime in self._runtimes for patch in runtime.patches]:
                self._pipes.update((*patch.pipes, *patch.hooks.watched))
                patch.remove()
            for pipe in self._pipes:
                ProgressWatcher.uninstall(pipe, self._runtimes)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def apply(
    pipe: Any,
    *,
    quality: str | None = None,
    tolerance: float | None = None,
    dense_steps: int | float | None = None,
    dense_last_steps: int | float | None = None,
    dense_layers: int | None = None,
    decay_factor: float | None = None,
    density: float | None = None,
    warmup_density: float | None = None,
    pattern: str | RadialPattern | BlockLayout | Mask | None = None,
    block_size: int = 128,
    backend: str = "auto",
    compile: bool = False,
    far_field: bool = False,
    measure: bool = False,
    min_recall: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    quantize_dense: bool = False,
    family: Family | None = None,
    preset: str | None = None,
) -> Handle:
    """Make a diffusers video model's self-attention sparse, in place. A second call replaces the first.

    Settings left at None take the model's preset. The size of the video is read from each forward. Pipelines that
    share a transformer each have their own settings and report, and may run at once on threads.

    With no method named, `quality="balanced"` runs. The model's radial mask runs in its place if a setting belongs to
    a fixed mask, if the backend lacks adaptive attention, or from the first forward that needs gradients, causal chunks
    or ring attention. A model from `load_trained` runs the method that it was trained with, and no other.

    Args:
        pipe: A pipeline, or a bare transformer.
        quality: `"fast"`, `"balanced"` or `"best"`, which stand for a `tolerance` of 0.045, 0.03 and 0.012. The last
            also keeps the warm-up dense. A setting that you also give takes precedence.
        tolerance: The relative L2 error that a call may have against dense attention. Each head then runs the cheapest
            of adaptive attention, the radial mask and dense attention that holds it.
        dense_steps: The steps of the warm-up: an int counts them, and a float is a fraction of the run. They run dense,
            or under a tolerance at a quarter of it, and are then a fifth of the run by default. 1.0 is always dense.
        dense_last_steps: The same for the last steps.
        dense_layers: The first layers, which stay dense at every step.
        decay_factor: Scales the width of the band between distant frames. Smaller is sparser.
        density: With a `quality` or a `tolerance`, a ceiling on the mean share of blocks after the warm-up. For the
            radial mask, in place of `decay_factor`, the largest share to keep at whatever size is run. For `"adaptive"`
            with no tolerance, the share of the video's blocks, by default 0.15.
        warmup_density: For adaptive attention, the same in the warm-up. 1 keeps the warm-up dense.
        pattern: `"radial"`, which is the model's published mask; `"wan"`, `"hunyuan"` or a `RadialPattern`;
            `"adaptive"`, which chooses blocks by their contents; or your own `BlockLayout`, or a
            `radial_attn.masks.Mask`.
        block_size: 128 or 64.
        backend: `"auto"` takes the fastest exact one, or `"int8"` where that is faster and the tolerance has room for
            it. It runs dense where sparse would not be faster. A named one always runs, or raises `BackendError`.
        compile: Also compile the transformer's repeated blocks with `torch.compile`.
        far_field: The skipped blocks also take part, through summaries of similar keys.
        measure: Put each layer's error against dense attention in the report, and each head's recall, which is the
            share of attention's weight that the mask keeps.
        min_recall: In place of `decay_factor`, give each head in each call the sparsest mask with this recall.
        calibration: A file from `Handle.save_calibration`, which `min_recall` follows in place of measuring.
        quantize_dense: With the backend `"int8"` or `"sage"`, run the dense steps and layers in 8 bits too.
        family: Describes a transformer that is not built in. Adaptive attention can often do without one.
        preset: The name of the preset whose settings to take, in place of the one that the model's config suggests.

    Returns:
        A handle, with the report of what has run and the means to undo the patch.

    Raises:
        InputError: The model is not supported, or a setting is out of range. The model is then left as it was.
        BackendError: The named backend lacks what a setting needs.

    Example:
        >>> with apply(pipe, pattern="radial", dense_steps=1, backend="reference") as handle:
        ...     video = pipe("a red ball", height=128, width=128, num_frames=17, num_inference_steps=2).frames[0]
        >>> handle.report().sparse_steps
        1
    """
    given = locals()
    settings = Settings(**{setting.name: given[setting.name] for setting in fields(Settings)})
    if family is not None and not isinstance(family, Family):
        raise InputError(f"family must be a radial_attn.Family, not {family!r}")
    experts = _experts(pipe)
    first, is_pipeline = next(iter(experts.values())), not isinstance(pipe, nn.Module)
    described, model_index = family or built_in_family(first), getattr(pipe, "config", None) if is_pipeline else None
    found = None if preset is None else named_preset(preset)
    if found is None and described is not None:
        found = described.preset_for(getattr(first, "config", {}), model_index)
    name = described.name if described else type(first).__name__
    name, defaults = (found.name, found.settings) if found else (name, CAUTIOUS)
    if trained := method_of(first):
        settings = settings_for(trained, first.config.num_attention_heads, settings)
    runtime = PipelineRuntime(name, settings, defaults)
    installer = Installer(runtime, family)
    with PATCHING:
        patches = installer.install(pipe, experts)
        if is_pipeline:
            ProgressWatcher.install(pipe, installer)
    warn_if_spaces_are_lost(pipe)
    return Handle(patches)


def parallelize(pipe: Any, group: Any = None, *, ring_degree: int = 1) -> Handle:
    """Share each forward of a Wan or HunyuanVideo model among the processes of a job.

    Call it on every rank, before or after `apply`; without `apply`, attention stays dense. Every rank must then make
    the same calls with the same seed, and every rank gets the whole result.

    Args:
        pipe: A pipeline, or a bare transformer.
        group: A `torch.distributed` process group. By default all ranks, joined from torchrun's environment.
        ring_degree: The segments into which ring attention cuts the video. The ranks of one segment share its heads,
            by Ulysses; with 1, all ranks do.

    Returns:
        A handle whose `remove` undoes this and `apply`.

    Raises:
        InputError: The family has no shard plan, the process was not started by torchrun, `ring_degree` does not
            divide the ranks, or ring attention does not support the settings of `apply`.

    Example:
        >>> parallelize(pipe)  # in a script that `torchrun --nproc-per-node 4` starts  # doctest: +SKIP
    """
    transformers = list(_experts(pipe).values())
    serving = patch_of if isinstance(pipe, nn.Module) else partial(patch_for, pipe)
    for model in transformers:
        patch = serving(model)
        shard_plan_of(patch.family if patch else family_of(model))
        if patch and ring_degree != 1:
            (patch.runtime.fallback or patch.runtime.settings).check_support(Use.RING)
    join_job()
    ring_degree = check_ring_degree(ring_degree, dist.get_world_size(group))
    if not any(map(serving, transformers)):
        dense: dict[str, Any] = {} if method_of(transformers[0]) else {"pattern": RADIAL, "dense_steps": 1.0}
        apply(pipe, **dense)
    patches = [patch for patch in map(serving, transformers) if patch]
    for patch in patches:
        patch.runtime.expect(*parallel_uses(ring_degree))
        patch.shard(group, ring_degree)
    for installer in filter(None, (watcher.installer for watcher in ProgressWatcher.all_of(pipe))):
        installer.sharded, installer.group, installer.ring_degree = True, group, ring_degree
    return Handle(patches)


def _experts(pipe: Any) -> dict[str, Any]:
    if isinstance(pipe, str | bytes | type) or pipe is None:
        raise InputError(f"pass a loaded diffusers pipeline or transformer, not {pipe!r}")
    if experts := experts_of(pipe):
        return experts
    if hasattr(pipe, "load_components"):
        raise InputError(f"this {type(pipe).__name__} holds no transformer yet; call its load_components first")
    raise InputError(unsupported(f"{type(pipe).__name__}, which has no transformer,"))

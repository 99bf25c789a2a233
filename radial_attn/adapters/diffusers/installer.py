"""`Installer`: one call of `apply`, which patches a pipeline's transformers now and any that it is given later."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from radial_attn.adapters.diffusers.hooks import PATCHING
from radial_attn.adapters.diffusers.model_tree import EXPERTS, expert_of_layer, experts_of, layer_prefix
from radial_attn.adapters.diffusers.patch import Patch, patch_of, patches_of
from radial_attn.adapters.diffusers.pipeline_runtime import PipelineRuntime
from radial_attn.adapters.diffusers.searching_patch import SearchingPatch
from radial_attn.adapters.diffusers.sharding import shard_plan_of
from radial_attn.adapters.diffusers.trained_layers import check_method
from radial_attn.adapters.diffusers.unknown_model import why_unsearchable, with_template
from radial_attn.errors import InputError
from radial_attn.families import Family, built_in_family, unsupported
from radial_attn.masks import Use


@dataclass
class Installer:
    """`family` is None for the built-in ones. The fields after it say what `parallelize` has asked for."""

    runtime: PipelineRuntime
    family: Family | None
    sharded: bool = False
    group: Any = None
    ring_degree: int = 1

    def install(self, target: Any, experts: dict[str, Any]) -> list[Patch]:
        """Patch these transformers of a pipeline, or a bare one, replacing any earlier patch of that target."""
        with PATCHING:
            return self._install(target, experts)

    def _install(self, target: Any, experts: dict[str, Any]) -> list[Patch]:
        patches = [self._patch(model, self._prefix(target, name)) for name, model in experts.items()]
        self._check_mask_fits(target, patches)
        for patch in patches:
            if (earlier := patch_of(patch.transformer)) and earlier.sharding:
                self.sharded, self.group, self.ring_degree = True, earlier.sharding.group, earlier.sharding.ring_degree
        for patch in patches if self.sharded else ():
            shard_plan_of(patch.family)
        if self.ring_degree > 1:
            self.runtime.expect(Use.RING)
            self.runtime.settings.check_support(Use.RING)

        for patch in patches:  # every refusal lies above, so none leaves a model half patched
            earlier_patches, patch.is_bare = patches_of(patch.transformer), isinstance(target, nn.Module)
            if not patch.is_bare:
                patch.pipes.add(target)
            patch.install()  # before the others go, so that a forward on another thread keeps its processors
            for earlier in earlier_patches:
                if patch.is_bare:
                    patch.pipes.update(earlier.pipes)
                earlier.pipes -= patch.pipes
                if not earlier.pipes:
                    earlier.remove()
            if self.sharded:
                patch.shard(self.group, self.ring_degree)
        return patches

    def adopt(self, pipe: Any, name: str, model: Any) -> Patch | None:
        """Patch a transformer that the pipeline was given after `apply`, such as an expert that a callback loads."""
        try:
            return self.install(pipe, {name: model})[0]
        except InputError as error:
            if self.sharded:
                raise
            self.runtime.warn(f"the pipeline's new {name} is not patched, and runs dense: {error}")
            return None

    def _patch(self, model: Any, prefix: str) -> Patch:
        if family := self.family or built_in_family(model):
            return Patch(model, family, self.runtime, prefix)
        if not self.runtime.mask.needs_frames:
            patch = SearchingPatch(model, self.runtime, prefix)
            self.runtime.fallback = None  # the radial mask needs the frames
            return patch
        hint = ". With adaptive attention, which is the default, apply looks for its self-attention by itself"
        raise with_template(model, unsupported(type(model).__name__) + ("" if why_unsearchable(model) else hint))

    def _prefix(self, target: Any, expert: str) -> str:
        calibration, alone = self.runtime.calibration, list(experts_of(target)) == [expert] and not self.runtime.heads
        if alone and calibration and all(expert_of_layer(name) == EXPERTS[0] for name in calibration.recall):
            return ""  # a version 1 file may name a lone second expert's layers as the first one's
        return layer_prefix(expert)

    def _check_mask_fits(self, target: Any, patches: list[Patch]) -> None:
        heads = dict(self.runtime.heads)
        for patch in patches:
            check_method(patch.transformer, self.runtime.mask)
            heads |= patch.heads_by_layer()
        first_sparse = self.runtime.settings.dense_layers or 0
        sparse = [site.name for patch in patches for site in patch.sites if site.depth >= first_sparse]
        has_two = not isinstance(target, nn.Module) and getattr(target, "config", {}).get("boundary_ratio") is not None
        absent = set(EXPERTS) - set(map(expert_of_layer, heads)) if has_two else set()
        self.runtime.mask.check_model(heads, sparse, lambda layer: expert_of_layer(layer) in absent)

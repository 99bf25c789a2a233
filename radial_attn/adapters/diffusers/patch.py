"""`Patch`: gives one transformer's layers their routes before each forward, and counts their calls after it."""

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from radial_attn.adapters.diffusers.bypass import foreign_forward, why_not_intercepted, why_not_reached, why_replaced
from radial_attn.adapters.diffusers.forward_arguments import arguments_by_name
from radial_attn.adapters.diffusers.hooks import Forward, Hooks, hooks_of
from radial_attn.adapters.diffusers.internals import (
    context_parallel_config,
    has_step_cache,
    offload_device,
)
from radial_attn.adapters.diffusers.loops import Loop
from radial_attn.adapters.diffusers.model_tree import expert_of_layer, find_modules, layer_prefix
from radial_attn.adapters.diffusers.pipeline_runtime import PipelineRuntime
from radial_attn.adapters.diffusers.processor import chosen_backend, host_attention
from radial_attn.adapters.diffusers.redirect import UNTOUCHED, LayerCall, Redirection
from radial_attn.adapters.diffusers.sharding import Sharding, peers_of_diffusers, ring_of_diffusers
from radial_attn.adapters.diffusers.timesteps import falling_timestep, pure_noise_of
from radial_attn.backends import Problem
from radial_attn.errors import InputError
from radial_attn.families import FAMILIES, Family
from radial_attn.grid import TokenGrid
from radial_attn.masks.support import PARALLELISM_OF_DIFFUSERS, RING_ATTENTION, Use, parallel_uses, why_unsupported
from radial_attn.parallel import Shards
from radial_attn.runtime.route import attention_dtype
from radial_attn.runtime.routes import Routes, agreed_among, on_ring
from radial_attn.runtime.tally import FinishedCall

_STATE_VERSION = 3


@dataclass(frozen=True)
class Site:
    """One self-attention module, and its place in the stack."""

    attention: Any
    name: str
    depth: int

    @property
    def path(self) -> str:
        """The module's name within its transformer."""
        return self.name.removeprefix(layer_prefix(expert_of_layer(self.name)))


@dataclass(frozen=True)
class _Planned(Forward):
    routes: Routes
    call_flops: int
    skipped: Collection[int]  # the depths at which the model leaves attention out on purpose


class Patch:
    """Making one checks the model and changes nothing; `install` does the rest.

    Pipelines that share a transformer have a patch each, and those share its `Hooks`.

    Attributes:
        pipes: The pipelines whose forwards it serves.
        is_bare: It was applied to the transformer itself, so it serves any pipeline that has no patch of its own.
    """

    hooks: Hooks

    def __init__(self, transformer: Any, family: Family, runtime: PipelineRuntime, prefix: str = "") -> None:
        """`prefix` goes before the layers' names, to tell them from those of another transformer."""
        self.transformer, self.family, self.runtime = transformer, family, runtime
        self.pipes: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_bare = False
        self.sharding: Sharding | None = None
        self.sites = [*self._find(family.attention, prefix), *self._find(family.side_attention, prefix)]
        self.blocks = [block for path in family.block_paths for block in find_modules(transformer, path)]
        if not self.sites or not all(hasattr(site.attention, "processor") for site in self.sites):
            raise InputError(
                f"{type(transformer).__name__} has no attention modules with a processor at "
                f"{', '.join(family.attention)}; correct the family's paths"
            )
        if family.dtype_module and not any(
            hasattr(m, "weight") for m in find_modules(transformer, family.dtype_module)
        ):
            raise InputError(f"there is no module with a weight at {family.dtype_module}; correct dtype_module")
        self.heads, self._head_dim = self._head_shape()

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, so that a pickle names few of our classes. The pipelines are left out of it."""
        is_built_in = FAMILIES.get(self.family.transformer_class or "") is self.family
        return {
            **vars(self),
            "version": _STATE_VERSION,
            "family": self.family.transformer_class if is_built_in else self.family,
            "sites": [vars(site) for site in self.sites],
            "pipes": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] < 3:  # a transformer had one patch, which held the layers and the hooks itself
            layers = {site["attention"]: site.pop("layer") for site in state["sites"]}
            hooks = Hooks(state["transformer"], [self], layers, state.pop("_hooks"))
            del state["_forward"]
            state |= {"hooks": hooks, "is_bare": True}
        family, sites = state["family"], [Site(**site) for site in state["sites"]]
        vars(self).update(state, family=FAMILIES[family] if isinstance(family, str) else family, sites=sites)
        self.pipes = weakref.WeakSet()
        self.runtime.patches.add(self)
        self.runtime.heads |= self.heads_by_layer()

    @torch.compiler.disable
    def _before(self, *call: Any) -> None:
        """A pickle from before version 3 has this method and the next as its transformer's hooks."""
        self.hooks.before(*call)

    @torch.compiler.disable
    def _after(self, *call: Any) -> Any:
        return self.hooks.after(*call)

    def _find(self, paths: tuple[str, ...], prefix: str) -> list[Site]:
        modules = [module for path in paths for module in find_modules(self.transformer, path)]
        names = {module: name for name, module in self.transformer.named_modules()}
        return [Site(module, prefix + names[module], depth) for depth, module in enumerate(modules)]

    @property
    def head_dim(self) -> int:
        return self._head_dim  # stored pickles have this attribute

    def _head_shape(self) -> tuple[int, int]:
        attention, config = self.sites[0].attention, getattr(self.transformer, "config", None)
        heads = getattr(attention, "heads", None) or getattr(attention, "num_heads", None)
        head_dim = getattr(config, "attention_head_dim", None) or sum(getattr(config, "axes_dims", ()))  # Kandinsky's
        if heads and hasattr(attention, "inner_dim"):
            head_dim = attention.inner_dim // heads
        if not heads or not head_dim:
            name = type(attention).__name__
            raise InputError(f"cannot tell the head size of {name}; give it `heads` and `inner_dim`")
        return heads, head_dim

    def install(self) -> None:
        self.hooks = hooks_of(self.transformer) or Hooks(self.transformer, [], {}, [])
        self.runtime.patches.add(self)
        self.runtime.heads |= self.heads_by_layer()
        self.hooks.add(self)

    def heads_by_layer(self) -> dict[str, int]:
        return {site.name: self.heads for site in self.sites}

    def shard(self, group: Any, ring_degree: int) -> None:
        """Share each forward among the ranks of `group`. It follows `install`, whose hook has to run first."""
        if self.sharding is not None:
            self.sharding.remove()
        self.sharding = Sharding(self.transformer, self.family, group, ring_degree)

    def remove(self) -> None:
        if self.sharding is not None:
            self.sharding.remove()
        self.hooks.remove(self)

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any], loop: Loop | None) -> Forward:
        """Find the step, and each layer's route, for a forward with these arguments in a pipeline's `loop` or none."""
        gradients = torch.is_grad_enabled()
        inputs = arguments_by_name(self.transformer, args, kwargs)
        latents = next((value for value in (*inputs.values(), *args) if isinstance(value, Tensor)), None)
        if latents is None:
            raise InputError(f"the forward of {type(self.transformer).__name__} was given no tensor of latents")
        if gradients and self.runtime.fallback and self._is_training(args, kwargs):
            self.runtime.expect(Use.GRADIENTS)
        if loop is None:
            self._follow_timestep(inputs, latents, gradients)
        else:
            loop.start_forward(inputs)
        self._check_parallelism(gradients)
        return self._start_layers(inputs, latents, gradients)

    def _is_training(self, *inputs: Any) -> bool:
        """Whether a weight, or a tensor anywhere in the inputs, needs a gradient."""
        leaves = (*tree_leaves(inputs), *self.transformer.parameters())
        return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves)

    def _follow_timestep(self, inputs: Mapping[str, Any], latents: Tensor, gradients: bool) -> None:
        """Reading the timestep makes the host wait for the GPU, so it is read only if a route depends on it."""
        runtime, settings = self.runtime, self.runtime.settings
        if settings.always_dense or not (settings.dense_steps or settings.dense_last_steps):
            return
        if runtime.run.has_given_step:
            return
        # Training draws its timesteps at random, so they are not the steps of a run.
        is_training = gradients and self._is_training(latents)
        timestep = None if is_training else falling_timestep(self.transformer, inputs)
        runtime.follow_timestep(timestep, pure_noise_of(self.transformer, timestep))

    def _start_layers(self, inputs: Mapping[str, Any], latents: Tensor, gradients: bool) -> Forward:
        """Give each layer its route for the coming forward."""
        runtime, family, config = self.runtime, self.family, getattr(self.transformer, "config", None)
        grid, device, padding = self._grid(inputs), self._device_of(latents), family.text_padding
        typed: Any = find_modules(self.transformer, family.dtype_module)[0].weight if family.dtype_module else latents
        dtype, is_padded = attention_dtype(typed.dtype, device), padding in ("masked", "squared")
        shards, ring_degree = self._start_shards(grid, inputs, device)
        # Ranks must agree on their routes, so they do not time the host's attention: each could get another result.
        context = context_parallel_config(self.sites[0].attention.processor)
        is_alone = shards is None and context is None
        host = host_attention(self.sites[-1].attention.processor, self.heads, is_padded) if is_alone else None
        routes = runtime.routes(grid, device, dtype, self._head_dim, gradients, is_padded, host)
        if reason := family.why_dense and family.why_dense(config, inputs):
            routes = self._kept_dense(routes, reason)
        if not is_alone:
            runtime.settings.check_support(*parallel_uses(ring_degree), selector=routes.selector)
        peers = peers_of_diffusers(context, self.heads) if shards is None else shards.peers(self.heads)
        if ring_degree > 1:
            routes = on_ring(routes, Problem(device, dtype, self._head_dim))
        elif peers is not None and runtime.settings.tolerance is not None:
            own, routes = routes, agreed_among(peers, routes, Problem(device, dtype, self._head_dim))
            if routes.no_gain and not own.no_gain:
                runtime.warn(f"attention ran dense because {routes.no_gain}")
        dense_layers = runtime.settings.dense_layers or 0
        if not routes.no_gain and not runtime.settings.always_dense and all(s.depth < dense_layers for s in self.sites):
            runtime.warn(f"dense_layers={dense_layers} covers every layer; lower it to gain any speed")

        passes_layer = runtime.mask.needs_layer  # an opaque operator cannot take a module
        is_opaque, calls = family.unpadded_text and not gradients and not passes_layer, {}
        for site in self.sites:
            prefers_stock = chosen_backend(site.attention.processor) is not None
            route, record = runtime.start_call(routes, site.name, site.depth, prefers_stock)
            # A stock call is intercepted only to check it, so that what a sparse step would refuse is refused early.
            is_untouched = route.selector is None and shards is None and (prefers_stock or routes.no_gain)
            how = is_opaque or ring_degree > 1, ring_degree, passes_layer, peers
            redirection = Redirection(route, grid.video_end, padding, shards, True, *how)
            calls[site.attention] = LayerCall(UNTOUCHED if is_untouched else redirection, record)
        call_flops = 4 * len(latents) * self.heads * self._head_dim * grid.tokens**2
        skipped = family.skipped_layers(config, inputs) if family.skipped_layers else ()
        return _Planned(self, calls, device, is_opaque, routes, call_flops, skipped)

    def _start_shards(
        self, grid: TokenGrid, inputs: Mapping[str, Any], device: torch.device
    ) -> tuple[Shards | None, int]:
        """How this forward's tokens are split among the ranks, if we must exchange them, and the ring degree."""
        if self.sharding is None:
            return ring_of_diffusers(context_parallel_config(self.sites[0].attention.processor), grid)
        shards = self.sharding.start(grid, inputs, device)
        return shards, 1 if shards is None else self.sharding.ring_degree

    def _kept_dense(self, routes: Routes, reason: str) -> Routes:
        self.runtime.warn(f"attention ran dense because {reason}")
        return routes.kept_dense(reason)

    def finish(self, forward: Forward) -> None:
        """Count the calls of a forward that has ended, and check the masks that they met."""
        self._count(forward)
        checks = [call.mask_fits for call in forward.calls.values() if call.mask_fits is not None]
        if checks and not torch.stack([check.to(checks[0].device) for check in checks]).all():
            if isinstance(forward, _Planned) and (causal := forward.routes.grid.causal):
                raise InputError(f"the model's mask is not causal in chunks of {causal} tokens; correct the grid")
            raise InputError(
                "the attention mask hides keys in mid-sequence, and radial attention takes only padding at the end; "
                "move the padding there, or remove the patch"
            )

    def _count(self, forward: Forward) -> None:
        assert isinstance(forward, _Planned)
        calls, bypassed = [], []
        for site in self.sites:
            layer = forward.calls[site.attention]
            redirection = layer.redirection or UNTOUCHED
            if layer.called:
                self.runtime.run.reached.add(site.name)
            if site.depth in forward.skipped and layer.called:
                continue
            if cause := self._why_bypassed(site, layer):
                bypassed.append(cause)
            elif layer.called and (layer.intercepted or not layer.other_modes):  # or else guidance skipped the call
                calls.append(FinishedCall(site.name, redirection.route, layer.record, forward.call_flops))
        self.runtime.finish_calls(forward.routes, calls, [forward.call_flops] * len(bypassed))
        if bypassed and self.sharding is not None:
            raise InputError(f"sequence parallelism was bypassed: {bypassed[0]}")
        if bypassed:
            self.runtime.warn(f"the patch was bypassed: {bypassed[0]}")

    def _why_bypassed(self, site: Site, call: LayerCall) -> str | None:
        """Why a layer's attention got past the patch in this forward. None if it did not, or was skipped on purpose."""
        processor, redirection = site.attention.processor, call.redirection or UNTOUCHED
        if call.called:
            was_needed = redirection.route.selector is not None or redirection.shards is not None
            return why_not_intercepted(processor, call) if was_needed and not call.intercepted else None
        if not self.hooks.is_patched(site.attention):
            return f"another tool has put in {type(processor).__name__}; call radial_attn.apply again after that tool"
        if cause := why_replaced(self.transformer, site.path, site.attention):
            return cause
        # A step cache skips only layers that it has run before.
        return None if site.name in self.runtime.run.reached else why_not_reached(self.transformer, site.path)

    def _grid(self, inputs: Mapping[str, Any]) -> TokenGrid:
        try:
            grid = self.family.grid(getattr(self.transformer, "config", None), inputs)
        except KeyError as error:
            raise InputError(
                f"the size of the video is read from the argument {error} of the transformer's forward, and "
                f"{foreign_forward(self.transformer) or 'this forward'} has none of that name; pass it by that "
                "keyword, or describe the model with apply(..., family=radial_attn.Family(...))"
            ) from error
        if not isinstance(grid, TokenGrid):
            raise InputError(f"the grid function of {self.family.name} must return a TokenGrid, not {grid!r}")
        return grid

    def _device_of(self, latents: Tensor) -> torch.device:
        """Offloading moves the inputs only after the pre-hook has run."""
        offloaded_to = offload_device(self.transformer)
        if latents.device.type == "cpu" and offloaded_to is not None:
            return torch.empty(0, device=offloaded_to).device
        return latents.device

    def _check_parallelism(self, gradients: bool) -> None:
        context = context_parallel_config(self.sites[0].attention.processor)
        if context is None and self.sharding is None:
            return
        if context is not None and self.sharding is not None:
            raise InputError("radial_attn.parallelize and enable_parallelism both share out the tokens; use only one")
        uses = parallel_uses(1 if context is None else context.ring_degree)
        self.runtime.expect(*uses)
        self.runtime.settings.check_support(*uses)
        if self.runtime.settings.measure:
            self.runtime.warn(
                "under sequence parallelism, each rank's error and recall cover its own share of the heads"
            )
        if gradients and (self.sharding is None or self.sharding.ring_degree > 1):
            way = PARALLELISM_OF_DIFFUSERS if self.sharding is None else RING_ATTENTION
            raise InputError(why_unsupported([Use.GRADIENTS], [way]))
        if self.sharding is not None and has_step_cache(self.blocks[0]):
            raise InputError("a step cache could skip different steps on different ranks; call disable_cache()")


def patch_of(transformer: Any) -> Patch | None:
    """The transformer's latest patch, which serves the forwards that come from no patched pipeline."""
    hooks = hooks_of(transformer)
    return hooks.latest if hooks else None


def patches_of(transformer: Any) -> tuple[Patch, ...]:
    hooks = hooks_of(transformer)
    return tuple(hooks.patches) if hooks else ()

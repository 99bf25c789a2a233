"""`SearchingPatch`: a method that needs no frames, such as adaptive attention, on a transformer that has no family.

The latents give the number of the video's tokens. A call with that many queries or more, and as many keys, is the
video's self-attention. Each call is judged as it comes, so no trial forward makes the first run differ.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from radial_attn.adapters.diffusers.bypass import why_not_intercepted
from radial_attn.adapters.diffusers.hooks import PATCHING, Forward
from radial_attn.adapters.diffusers.internals import context_parallel_config
from radial_attn.adapters.diffusers.patch import Patch, Site
from radial_attn.adapters.diffusers.pipeline_runtime import PipelineRuntime
from radial_attn.adapters.diffusers.redirect import NO_ROUTE, LayerCall, Redirection
from radial_attn.adapters.diffusers.sharding import peers_of_diffusers
from radial_attn.adapters.diffusers.unknown_model import (
    not_found,
    possible_self_attention,
    video_of_latents,
    why_unsearchable,
)
from radial_attn.errors import InputError
from radial_attn.families import Family
from radial_attn.grid import TokenGrid
from radial_attn.runtime.route import attention_dtype
from radial_attn.runtime.routes import Routes
from radial_attn.runtime.tally import FinishedCall


@dataclass(frozen=True)
class _Search(Forward):
    """`shapes` has the queries and keys of every attention call by layer, and `video_calls` those of the video."""

    video: TokenGrid
    gradients: bool
    shapes: dict[str, tuple[int, int]] = field(default_factory=dict)
    video_calls: list[tuple[Routes, FinishedCall]] = field(default_factory=list)


class SearchingPatch(Patch):
    """Its family lists every module that may be the video's self-attention."""

    def __init__(self, transformer: Any, runtime: PipelineRuntime, prefix: str = "") -> None:
        if cause := why_unsearchable(transformer):
            raise not_found(transformer, cause)
        self._paths = possible_self_attention(transformer)
        self._found: list[str] = []  # the layers' names, in running order
        family = Family(type(transformer).__name__, tuple(dict.fromkeys(self._paths.values())), video_of_latents)
        super().__init__(transformer, family, runtime, prefix)

    def _find(self, paths: tuple[str, ...], prefix: str) -> list[Site]:
        return [site for site in super()._find(paths, prefix) if site.path in self._paths]

    def _head_shape(self) -> tuple[int, int]:
        return 0, 0  # each call shows its own

    def _start_layers(self, inputs: Mapping[str, Any], latents: Tensor, gradients: bool) -> Forward:
        try:
            video = video_of_latents(self.transformer.config, inputs)
        except InputError as error:
            raise not_found(self.transformer, str(error)) from None
        passes_layer = self.runtime.mask.needs_layer
        search = _Search(self, {}, self._device_of(latents), not gradients and not passes_layer, video, gradients)
        unknown = Redirection(NO_ROUTE, is_opaque=search.is_opaque, passes_layer=passes_layer)
        for site in self.sites:
            find = functools.partial(self._redirection_of, search, site)
            search.calls[site.attention] = LayerCall(unknown, find=find)
        return search

    @torch.compiler.disable
    def _redirection_of(
        self, search: _Search, site: Site, query: Tensor, key: Tensor, is_padded: bool
    ) -> Redirection | None:
        runtime, tokens = self.runtime, query.shape[-2]
        search.shapes[site.name] = max(search.shapes.get(site.name, (0, 0)), (tokens, key.shape[-2]))
        if query.dim() != 4 or tokens != key.shape[-2] or tokens < search.video.tokens:
            return None
        with PATCHING:
            if site.name not in self._found:
                self._found.append(site.name)
        grid, dtype = _exact_at_both_ends(search.video, tokens), attention_dtype(query.dtype, query.device)
        routes = runtime.routes(grid, query.device, dtype, query.shape[3], search.gradients, is_padded)
        if tokens >= 2 * search.video.tokens:
            routes = self._kept_dense(
                routes, "some layers have as many other tokens as the video has; a Family can say where those lie"
            )
        call = search.calls[site.attention]
        route, call.record = runtime.start_call(routes, site.name, self._found.index(site.name))
        search.video_calls.append((routes, FinishedCall(site.name, route, call.record, 4 * query.numel() * tokens)))
        context, heads = context_parallel_config(site.attention.processor), getattr(site.attention, "heads", None)
        return Redirection(route, grid.video_end, peers=peers_of_diffusers(context, heads) if heads else None)

    def _count(self, forward: Forward) -> None:
        assert isinstance(forward, _Search)
        if not self._found:
            raise not_found(self.transformer, self._why_none(forward))
        self.runtime.run.count(forward.video_calls)
        found = [site for name in self._found for site in self.sites if site.name == name]
        self.runtime.run.reached.update(site.name for site in found if forward.calls[site.attention].called)
        for site in (site for site in found if site.name not in forward.shapes):
            processor, call = site.attention.processor, forward.calls[site.attention]
            if cause := why_not_intercepted(processor, call) if call.called else self._why_bypassed(site, call):
                self.runtime.warn(f"the patch was bypassed: {cause}")
        paths = ", ".join(dict.fromkeys(self._paths[site.path] for site in found))
        self.runtime.warn(
            f"{self.family.name} is not built in, and its self-attention was found in {len(found)} layers at {paths}"
        )
        if len(found) <= (self.runtime.settings.dense_layers or 0):
            self.runtime.warn("dense_layers covers every layer that was found; lower it to gain any speed")

    def _why_none(self, search: _Search) -> str:
        if search.shapes:
            queries, keys = max(search.shapes.values())
            return (
                f"the video has {search.video.tokens} tokens, and no attention call is among all of them; the longest "
                f"has {queries} queries and {keys} keys"
            )
        causes = (why_not_intercepted(module.processor, call) for module, call in search.calls.items() if call.called)
        return next(filter(None, causes), "no processor ran")


def _exact_at_both_ends(video: TokenGrid, tokens: int) -> TokenGrid:
    """Other tokens lie before the video or after it. That many stay exact at each end, which covers every split."""
    others = tokens - video.tokens
    if not others:
        return video
    leading = min(others, video.tokens - 1)
    return TokenGrid(1, video.tokens - leading, others, leading_tokens=leading)

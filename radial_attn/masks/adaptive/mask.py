"""Adaptive attention as a `Mask`. Its blocks come from each call's contents, so preparing it takes no work."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from radial_attn.backends import check_backend
from radial_attn.backends.base import Feature, Problem
from radial_attn.backends.machine import working_on
from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid
from radial_attn.masks.adaptive.attention import attend_adaptively
from radial_attn.masks.adaptive.compiling import compile_kernels
from radial_attn.masks.adaptive.kernels.method import BLOCK, RUN
from radial_attn.masks.adaptive.rule import DEFAULT_DENSITY, AdaptiveRule
from radial_attn.masks.adaptive.tolerance.options import sorted_levels
from radial_attn.masks.base import Attended, AttentionCall, Mask, MaskSettings, Selector
from radial_attn.masks.checks import HeadChecks
from radial_attn.masks.support import TOLERANCE, Support, Use

# The seconds that an H200 takes to find the blocks: for each token of each head, and at the least.
_CHOOSING, _LEAST_CHOOSING = 2e-9, 2e-3
_CHECKING = 0.6e-9  # what a tolerance adds for each token of each head


@dataclass(frozen=True)
class AdaptiveMask(Mask):
    takes = ("tolerance", "density", "warmup_density")
    default_density = DEFAULT_DENSITY
    # It regroups tokens from the whole sequence, so it needs all of a head's keys at once and hides none of them.
    supports = frozenset({Use.GRADIENTS, Use.KEY_CACHE, Use.ULYSSES})
    needs_frames = False

    def support(self, settings: MaskSettings, selector: Selector | None) -> list[Support]:
        chooser = "quality" if settings.quality else None if settings.tolerance is None else "tolerance"
        subject = "adaptive attention" + (f", which {chooser} runs," if chooser else "")
        fix = f"leave out {chooser or 'that pattern'} to get the radial mask"
        supports = [Support(subject, self.supports, fix)]
        if chooser:
            supports.append(Support(chooser, TOLERANCE.uses, "replace it by the pattern 'adaptive' and a density"))
        return supports

    def check(self, settings: MaskSettings) -> None:
        if settings.far_field:
            raise InputError(
                "far_field does not apply to the pattern 'adaptive', which has summaries of its own; leave it out"
            )
        if settings.block_size != BLOCK:
            raise InputError(f"block_size={settings.block_size} does not apply to the pattern 'adaptive'; use {BLOCK}")
        check_backend(settings.backend, Feature.ADAPTIVE)

    def prepare(self, grid: TokenGrid, settings: MaskSettings) -> "AdaptiveSelector":
        rule = AdaptiveRule.of(settings.density, settings.tolerance).on_grid(grid)
        if rule.leading + rule.trailing > grid.query_tokens:
            raise InputError(
                f"adaptive attention needs as many queries as the {rule.leading + rule.trailing} tokens of text, and "
                f"has {grid.query_tokens}; raise query_frames, or use a radial pattern"
            )
        return AdaptiveSelector(rule, grid)

    def build_kernels(self, noise: Callable[[], Tensor], grid: TokenGrid, settings: MaskSettings) -> None:
        """The length, the head size and whether there is a tolerance decide which kernels are built."""
        x, rule = noise(), self.prepare(grid, settings).rule
        lengths = torch.full((1,), grid.tokens, dtype=torch.int32, device=x.device) if rule.trailing else None
        attend_adaptively(
            x, x, x, lengths, rule, x.shape[3] ** -0.5, settings.backend, reports=rule.tolerance is not None
        )

    def compile_ahead(self, grid: TokenGrid, problem: Problem, settings: MaskSettings) -> None:
        """Compile a whole run's kernels side by side, and launch none.

        Otherwise the run would wait three times: to try out the backends, in its 16-bit warm-up, and for `int8`.
        """
        rule, sizes = self.prepare(grid, settings).rule, (grid.query_tokens, grid.tokens)
        if rule.is_dense(*sizes) or (settings.backend == "auto" and rule.why_no_gain(*sizes, problem.device)):
            return
        q, k = (torch.empty(1, size, 2, problem.head_dim, dtype=problem.dtype, device=problem.device) for size in sizes)
        lengths = k.new_full((1,), grid.tokens, dtype=torch.int32) if rule.trailing else None
        with working_on(problem.device):
            compile_kernels(q, k, k, lengths, rule, 1.0, settings.backend)


class AdaptiveSelector(Selector):
    def __init__(self, rule: AdaptiveRule, grid: TokenGrid) -> None:
        self.rule, self.sizes = rule, (grid.query_tokens, grid.tokens)
        lowest = rule if rule.tolerance is None or rule.is_dense(*self.sizes) else sorted_levels(rule)[0][0]
        super().__init__(BLOCK, lowest.share_kept(*self.sizes))

    def needs(self, settings: MaskSettings) -> set[Feature]:
        return {Feature.ADAPTIVE}

    def why_no_gain(self, device: torch.device) -> str | None:
        return self.rule.why_no_gain(*self.sizes, device)

    @property
    def checked_tolerance(self) -> float | None:
        return self.rule.tolerance

    def attend(self, call: AttentionCall) -> Attended:
        inputs = call.q, call.k, call.v, call.kv_lengths, self.rule, call.scale, call.backend
        reports = self.rule.tolerance is not None
        out, recall, fields = attend_adaptively(*inputs, call.sample is not None, reports, call.peers)
        checks = HeadChecks(*fields.unbind(2)) if reports else None
        density = None if checks is None else checks.density.mean()
        return Attended(out, density, None if call.sample is None else recall, checks)

    def estimated_seconds(self, dense_seconds: float, head_tokens: int) -> float:
        """Every query also attends to one summary for each `RUN` keys. A tolerance counts as its ceiling."""
        choosing = _CHOOSING + (0 if self.rule.tolerance is None else _CHECKING)
        return dense_seconds * (self.rule.share_kept(*self.sizes) + 1 / RUN) + max(
            _LEAST_CHOOSING, choosing * head_tokens
        )


MASKS = {"adaptive": AdaptiveMask()}

"""Adaptive attention as a `Mask`. Its blocks come from each call's contents, so preparing it takes no work."""

from dataclasses import dataclass

from radial_attn.backends import check_backend
from radial_attn.backends.base import Feature
from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid
from radial_attn.masks.adaptive.kernels.method import BLOCK
from radial_attn.masks.adaptive.rule import DEFAULT_DENSITY, AdaptiveRule
from radial_attn.masks.base import AttentionCall, Mask, MaskSettings, Selection, Selector


@dataclass(frozen=True)
class AdaptiveMask(Mask):
    takes = ("density", "warmup_density")
    default_density = DEFAULT_DENSITY

    def check(self, settings: MaskSettings) -> None:
        if settings.far_field:
            raise InputError(
                "far_field does not apply to the pattern 'adaptive', which has summaries of its own; leave it out"
            )
        if settings.block_size != BLOCK:
            raise InputError(f"block_size={settings.block_size} does not apply to the pattern 'adaptive'; use {BLOCK}")
        check_backend(settings.backend, Feature.ADAPTIVE)

    def prepare(self, grid: TokenGrid, settings: MaskSettings) -> "AdaptiveSelector":
        rule = AdaptiveRule(settings.density or DEFAULT_DENSITY, grid.video_start, grid.tokens - grid.video_end)
        if rule.leading + rule.trailing > grid.query_tokens:
            raise InputError(
                f"adaptive attention needs as many queries as the {rule.leading + rule.trailing} tokens of text, and "
                f"has {grid.query_tokens}; raise query_frames, or use a radial pattern"
            )
        return AdaptiveSelector(rule, grid)


class AdaptiveSelector(Selector):
    def __init__(self, rule: AdaptiveRule, grid: TokenGrid) -> None:
        super().__init__(BLOCK, rule.share_kept(grid.query_tokens, grid.tokens))
        self.rule, self.head_densities = rule, (self.density,)

    def select(self, call: AttentionCall) -> Selection:
        return Selection(self.rule)


MASKS = {"adaptive": AdaptiveMask()}

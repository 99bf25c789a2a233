"""Attention over the same blocks in every call, which is what the radial mask and a user's own layout run."""

from dataclasses import dataclass

from torch import Tensor

from radial_attn.backends.base import Feature
from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.masks.base import Attended, AttentionCall, Mask, MaskSettings, Plan, Selection, Selector
from radial_attn.masks.support import EVERY_USE, Use
from radial_attn.ops.attention import sparse_attention
from radial_attn.ops.recall import sampled_recall

_NEAR_TARGET = 0.8  # the least share of the requested density that passes without a warning


class FixedSelector(Selector):
    """Attends over one `BlockLayout`. `head_densities` has the density of each of the layout's heads."""

    layout: BlockLayout
    is_fixed = True

    def __init__(self, layout: BlockLayout) -> None:
        super().__init__(layout.block_size, layout.density)
        kept = layout.indptr[:: layout.rows].diff().tolist()
        self.layout, self.head_densities = layout, tuple(count / (layout.rows * layout.columns) for count in kept)

    @property
    def overrides_attend(self) -> bool:
        return type(self).attend is not FixedSelector.attend

    @property
    def usual_support(self) -> frozenset[Use]:
        return EVERY_USE - {Use.RING} if self.overrides_attend else EVERY_USE

    def needs(self, settings: MaskSettings) -> set[Feature]:
        if settings.measure and self.block_size not in (64, 128):
            raise InputError(f"measure needs square blocks of 64 or 128, not {self.block_size}; reblock the layout")
        needs = {Feature.FAR_FIELD: settings.far_field, Feature.PER_HEAD: len(self.head_densities) > 1}
        return {feature for feature, is_needed in needs.items() if is_needed}

    def select(self, call: AttentionCall) -> Selection:
        return Selection(self.layout)

    def attend(self, call: AttentionCall) -> Attended:
        inputs = call.q, call.k, call.v, self.select(call).layout, call.kv_lengths, call.scale, call.backend
        out = sparse_attention(*inputs, far_field=call.settings.far_field, causal=call.grid.causal)
        return Attended(out, recall=None if call.sample is None else self.observe(call))

    def observe(self, call: AttentionCall) -> Tensor:
        """Every head's recall under each of the layout's heads."""
        video = call.grid.video_start, call.grid.video_end
        return sampled_recall(call.q, call.k, self.layout, video, call.kv_lengths, call.scale, call.use_kernels)

    def read(self, recall: Tensor, plan: Plan | None, density: float) -> tuple[list[float], list[float]]:
        choice = self.layout_heads(recall, plan)
        own = [row[chosen] for row, chosen in zip(recall.tolist(), choice, strict=True)]
        return own, [self.head_densities[chosen] for chosen in choice]

    def layout_heads(self, recall: Tensor, plan: Plan | None) -> list[int]:
        """For each of the model's heads, the head of the layout that it ran."""
        return [head % recall.shape[1] for head in range(len(recall))]

    def why_unexpected(self, density: float, settings: MaskSettings) -> str | None:
        if settings.density and density < _NEAR_TARGET * settings.density:
            return f"density={settings.density:g} gives {density:.3f} at this size, where no mask lies between the two"
        return None


@dataclass(frozen=True)
class FixedMask(Mask):
    """A user's own layout."""

    layout: BlockLayout

    def prepare(self, grid: TokenGrid, settings: MaskSettings) -> Selector:
        if (self.layout.q_tokens, self.layout.kv_tokens) != (grid.query_tokens, grid.tokens):
            raise InputError(
                f"the layout is for {self.layout.q_tokens} x {self.layout.kv_tokens} tokens, and this video has "
                f"{grid.query_tokens} x {grid.tokens}: {grid.frames} frames of {grid.tokens_per_frame} and "
                f"{grid.tokens - grid.video_tokens} others; "
                "build a layout for this size, or pass a Mask, which builds one for every size"
            )
        return FixedSelector(self.layout)

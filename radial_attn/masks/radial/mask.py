"""The radial rule as a `Mask`: one layout for all heads, or under a recall budget one of a ladder for each head."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from radial_attn.grid import TokenGrid
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.masks.base import AttentionCall, FixedSelector, Mask, MaskSettings, Selection, Selector
from radial_attn.masks.radial.calibration import Calibration
from radial_attn.masks.radial.ladder import Ladder, radial_ladder
from radial_attn.masks.radial.rule import PATTERNS, radial_layout, resolve_pattern
from radial_attn.ops.recall import sparsest_meeting


@dataclass(frozen=True)
class RadialMask(Mask):
    """With a `calibration`, a budget follows that in place of measuring."""

    calibration: Calibration | None = None
    takes = ("density", "decay_factor", "min_recall")

    def prepare(self, grid: TokenGrid, settings: MaskSettings) -> Selector:
        pattern = resolve_pattern(settings.pattern or "wan", settings.decay_factor)
        sizes, block = (grid.frames, grid.tokens_per_frame, grid.text_tokens), settings.block_size
        if settings.min_recall is None:
            ends: dict[str, Any] = {"text_first": grid.text_first, "leading_tokens": grid.leading_tokens}
            rule = {"density": settings.density, "query_frames": grid.query_frames, **ends}
            return FixedSelector(radial_layout(*sizes, pattern, None, block, **rule))
        if self.calibration is not None:
            self.calibration.check_size(grid, block)
        patterns = pattern if self.calibration is None else self.calibration.patterns
        ladder = radial_ladder(*sizes, patterns, block, grid.text_first, grid.leading_tokens)
        return BudgetSelector(ladder, settings.min_recall, self.calibration)


class BudgetSelector(Selector):
    """Gives each head the sparsest rung of a ladder whose recall meets the budget."""

    layout: BlockLayout

    def __init__(self, ladder: Ladder, min_recall: float, calibration: Calibration | None) -> None:
        super().__init__(ladder.layout.block_size, ladder.densities[0])
        self.layout, self.head_densities, self.patterns = ladder.layout, ladder.densities, ladder.patterns
        self.min_recall, self.calibration, self.needs_recall = min_recall, calibration, calibration is None

    def select(self, call: AttentionCall) -> Selection:
        if call.planned_choice is not None:
            return Selection(self.layout, call.planned_choice.to(call.q.device))
        assert call.recall is not None
        return Selection(self.layout, self.choice_given(call.recall))

    def planned_choice(self, layer: str, step: int | None, total: int) -> Tensor | None:
        return None if self.calibration is None else self.choice_given(self.calibration.recall_at(layer, step, total))

    def choice_given(self, recall: Tensor) -> Tensor:
        return sparsest_meeting(recall, self.min_recall)


MASKS = dict.fromkeys(PATTERNS, RadialMask())

"""The recall budget, `min_recall`: each head runs the sparsest radial mask that keeps enough of its attention."""

import statistics
from collections.abc import Mapping

import torch
from torch import Tensor

from radial_attn.backends.base import Feature
from radial_attn.grid import TokenGrid
from radial_attn.masks.base import Attended, AttentionCall, MaskSettings, Plan
from radial_attn.masks.fixed import FixedSelector
from radial_attn.masks.radial.calibration import Calibration
from radial_attn.masks.radial.ladder import Ladder
from radial_attn.ops.attention import refined_attention
from radial_attn.ops.recall import sparsest_meeting

_NEARLY_DENSE = 0.9


class BudgetSelector(FixedSelector):
    """Its layout has one head for each mask of the ladder. Each of the model's heads runs one of those.

    Without a calibration it measures every call, the dense ones too, so that a calibration saved from the run covers
    them.
    """

    is_fixed = False

    def __init__(self, ladder: Ladder, min_recall: float, calibration: Calibration | None) -> None:
        self.layout, self.head_densities, self.patterns = ladder.layout, ladder.densities, ladder.patterns
        self.block_size, self.density = ladder.layout.block_size, ladder.densities[0]
        self.min_recall, self.calibration, self.observes = min_recall, calibration, calibration is None

    def needs(self, settings: MaskSettings) -> set[Feature]:
        return super().needs(settings) | {Feature.HEAD_CHOICE}

    def plan(self, layer: str, step: int | None, total: int) -> Plan | None:
        if self.calibration is None:
            return None
        choice = sparsest_meeting(self.calibration.recall_at(layer, step, total), self.min_recall)
        return Plan(choice, statistics.fmean(self.head_densities[chosen] for chosen in choice.tolist()))

    def attend(self, call: AttentionCall) -> Attended:
        recall: Tensor | None
        if call.plan is None:
            choice = sparsest_meeting(recall := self.observe(call), self.min_recall)
        else:
            choice, recall = call.plan.to(call.q.device), None if call.sample is None else self.observe(call)
        inputs = call.q, call.k, call.v, self.layout, call.kv_lengths, call.scale, call.backend
        return Attended(refined_attention(*inputs, call.settings.far_field, choice)[0], recall=recall)

    def layout_heads(self, recall: Tensor, plan: Plan | None) -> list[int]:
        return (sparsest_meeting(recall, self.min_recall) if plan is None else plan.tensor).tolist()

    def why_unexpected(self, density: float, settings: MaskSettings) -> str | None:
        is_dense = density > _NEARLY_DENSE
        return f"min_recall={self.min_recall} keeps nearly every block; lower it to gain speed" if is_dense else None

    def calibration_from(self, recalls: Mapping[str, Mapping[int, Tensor]], grid: TokenGrid, total: int) -> Calibration:
        """`recalls` has what a run of `total` steps measured, by layer and step."""
        tables = {}
        for layer, steps in recalls.items():
            missing = torch.full_like(next(iter(steps.values())), torch.nan)
            tables[layer] = torch.stack([steps.get(step, missing) for step in range(max(total, max(steps) + 1))])
        return Calibration(grid.frames, grid.tokens_per_frame, self.layout.kv_block, self.patterns, tables)

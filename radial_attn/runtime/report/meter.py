"""`Meter`: the recall that one run has measured at one size."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from radial_attn.grid import TokenGrid
from radial_attn.masks.base import Selector
from radial_attn.masks.radial.calibration import Calibration
from radial_attn.runtime.report.recall_map import RecallMap


class Reading(NamedTuple):
    """What one probe measured, on the host."""

    table: Tensor  # [heads, rungs]
    rows: list[list[float]]  # the same
    finite: bool
    choice: list[int]  # the rung that each head takes, given this recall


def read_recalls(recalls: list[Tensor], selector: Selector) -> list[Reading]:
    """The probes of a whole forward. The GPU idles meanwhile, so they share one transfer and a few operations."""
    if not recalls:
        return []
    whole = torch.cat([recall.to(recalls[0].device) for recall in recalls]).cpu()
    sizes = [len(recall) for recall in recalls]
    rows, finite, choice = (t.tolist() for t in (whole, whole.isfinite().all(1), selector.choice_given(whole)))
    parts = (slice(*ends) for ends in pairwise(accumulate(sizes, initial=0)))
    return [
        Reading(table, rows[part], all(finite[part]), choice[part])
        for table, part in zip(whole.split(sizes), parts, strict=True)
    ]


@dataclass
class _Heads:
    """One layer's sparse calls so far. The lists have a value for each head."""

    lowest: list[float]
    recall_sum: list[float]
    density_sum: list[float]
    calls: int = 1


@dataclass
class Meter:
    grid: TokenGrid
    selector: Selector
    _ran: dict[str, _Heads] = field(default_factory=dict)
    _by_step: defaultdict[str, dict[int, Tensor]] = field(default_factory=lambda: defaultdict(dict))

    def add_rungs(self, layer: str, step: int, recall: Tensor) -> None:
        """One call's recall on every rung. Of a step's calls, such as the two of guidance, the lowest counts."""
        steps = self._by_step[layer]
        steps[step] = torch.minimum(steps[step], recall) if step in steps else recall

    def add_sparse_call(self, layer: str, recall: list[float], density: list[float]) -> None:
        if (old := self._ran.get(layer)) is None:
            self._ran[layer] = _Heads(recall, recall, density)
        else:
            sums = list(map(add, old.recall_sum, recall)), list(map(add, old.density_sum, density))
            self._ran[layer] = _Heads(list(map(min, old.lowest, recall)), *sums, old.calls + 1)

    def recall_map(self) -> RecallMap | None:
        if not self._ran:
            return None
        layers = self._ran.values()
        return RecallMap(
            list(self._ran),
            [[total / heads.calls for total in heads.recall_sum] for heads in layers],
            [list(heads.lowest) for heads in layers],
            [[total / heads.calls for total in heads.density_sum] for heads in layers],
        )

    def calibration(self, total: int) -> Calibration | None:
        """For a run of `total` steps. None if no ladder was measured."""
        patterns, layout = self.selector.patterns, self.selector.layout
        if patterns is None or layout is None or not self._by_step:
            return None
        tables = {}
        for layer, steps in self._by_step.items():
            missing = torch.full_like(next(iter(steps.values())), torch.nan)
            tables[layer] = torch.stack([steps.get(step, missing) for step in range(max(total, max(steps) + 1))])
        return Calibration(self.grid.frames, self.grid.tokens_per_frame, layout.kv_block, patterns, tables)

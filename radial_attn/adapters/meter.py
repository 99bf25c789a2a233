"""`Meter`: the recall that one run has measured at one size."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from radial_attn.adapters.calibration import Calibration
from radial_attn.adapters.family import TokenGrid
from radial_attn.adapters.recall_map import RecallMap
from radial_attn.ladder import Ladder


@dataclass
class _Heads:
    """One layer's sparse calls so far. The tensors have a value for each head."""

    lowest: Tensor
    recall_sum: Tensor
    density_sum: Tensor
    calls: int = 1


@dataclass
class Meter:
    grid: TokenGrid
    ladder: Ladder | None
    _ran: dict[str, _Heads] = field(default_factory=dict)
    _by_step: defaultdict[str, dict[int, Tensor]] = field(default_factory=lambda: defaultdict(dict))

    def add_rungs(self, layer: str, step: int, recall: Tensor) -> None:
        """One call's recall on every rung. Of a step's calls, such as the two of guidance, the lowest counts."""
        steps = self._by_step[layer]
        steps[step] = torch.minimum(steps.get(step, recall), recall)

    def add_sparse_call(self, layer: str, recall: Tensor, density: Tensor) -> None:
        if (old := self._ran.get(layer)) is None:
            self._ran[layer] = _Heads(recall, recall, density)
        else:
            lowest = torch.minimum(old.lowest, recall)
            self._ran[layer] = _Heads(lowest, old.recall_sum + recall, old.density_sum + density, old.calls + 1)

    def recall_map(self) -> RecallMap | None:
        if not self._ran:
            return None
        layers = self._ran.values()
        return RecallMap(
            list(self._ran),
            [(heads.recall_sum / heads.calls).tolist() for heads in layers],
            [heads.lowest.tolist() for heads in layers],
            [(heads.density_sum / heads.calls).tolist() for heads in layers],
        )

    def calibration(self, total: int) -> Calibration | None:
        """For a run of `total` steps. None if no ladder was measured."""
        if self.ladder is None or not self._by_step:
            return None
        tables = {}
        for layer, steps in self._by_step.items():
            missing = torch.full_like(next(iter(steps.values())), torch.nan)
            tables[layer] = torch.stack([steps.get(step, missing) for step in range(max(total, max(steps) + 1))])
        block = self.ladder.layout.kv_block
        return Calibration(self.grid.frames, self.grid.tokens_per_frame, block, self.ladder.patterns, tables)

"""One batch item's attention under a tolerance, from the probes to the measured error."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from radial_attn.backends.base import Backend
from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import clamp_lengths
from radial_attn.masks.adaptive.arrangement import Arrangement
from radial_attn.masks.adaptive.kernels.method import BLOCK, LEVELS
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.tolerance.budget import choose
from radial_attn.masks.adaptive.tolerance.options import DENSE, sorted_levels
from radial_attn.masks.adaptive.tolerance.survey import PlainSurvey, Survey
from radial_attn.masks.checks import Kind
from radial_attn.parallel.peers import Peers

# The probes get this share of the tolerance. A few queries hold most of the error, so a sample tends to show too little
# of it, and the choice then favours the heads whose sample was lucky.
_MARGIN = 0.97
_ROUNDING = {torch.bfloat16: 0.002, torch.float16: 0.0003}  # the relative error of dense attention in these dtypes
_INT8_ROUNDING = 0.008


class CheckedItem:
    """Making one probes the item's heads and chooses what each runs. With `peers`, all ranks must make one."""

    def __init__(
        self,
        item: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        rule: AdaptiveRule,
        scale: float,
        backend: Backend[Any],
        peers: Peers | None = None,
    ) -> None:
        assert rule.tolerance is not None
        length = None if kv_lengths is None else clamp_lengths(kv_lengths[item], k.shape[1])
        if backend.gpu_kernels:
            from radial_attn.masks.adaptive.tolerance.kernel_survey import KernelSurvey

            self.survey: Survey = KernelSurvey(item, q, k, v, length, rule, scale, backend)
        else:
            self.survey = PlainSurvey(item, q, k, v, length, rule, scale)
        self.item, self.peers, self.blocks = item, peers, ceil_div(q.shape[1], BLOCK) * ceil_div(k.shape[1], BLOCK)

        (errors, gains), norms = self.survey.errors.min(2), self.survey.norms
        if peers is not None:
            shared = peers.gather(torch.cat([errors, norms[:, None]], 1))
            errors, norms = shared[:, :-1], shared[:, -1]
        rounding = _ROUNDING.get(q.dtype, 0.0) if backend.exact else _INT8_ROUNDING
        room = math.sqrt(max(0.0, (_MARGIN * rule.tolerance) ** 2 - rounding**2))
        chosen, self.is_capped = choose(errors, norms, self.survey.costs, room, sorted_levels(rule)[1])
        self.chosen = chosen if peers is None else chosen[peers.own]
        self.gains = gains.gather(1, self.chosen[:, None])[:, 0]

    def arrange(self) -> Iterator[Arrangement]:
        return self.survey.arrange(self.chosen, self.gains)

    def checks(self, out: Tensor) -> Tensor:
        """The fields of `HeadChecks` as `[heads, fields]`, once the arrangements have written the batch's `out`."""
        costs = self.survey.costs
        skipped = costs[DENSE] - costs[self.chosen]
        kind = (self.chosen // LEVELS).masked_fill_(skipped == 0, Kind.DENSE)
        fields = self.survey.misses(out[self.item]), self.survey.norms, 1 - skipped / self.blocks, kind
        checks = torch.stack([*(field.float() for field in fields), self.is_capped.float().expand(len(kind))], 1)
        return checks if self.peers is None else self.peers.gather(checks)


def stand_by(peers: Peers, checks: Tensor | None, device: torch.device) -> None:
    """Take part in one item's exchanges on a rank that has no head, and fill in its `checks` if they are wanted."""
    peers.gather(torch.zeros(0, 2 * LEVELS + 1, dtype=torch.float32, device=device))
    if checks is not None:
        checks.copy_(peers.gather(checks[:0]))

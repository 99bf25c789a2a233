"""One batch item's attention under a tolerance, from the probes to the measured error."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from radial_attn.backends.base import Backend
from radial_attn.kernels.common.launch import clamp_lengths
from radial_attn.masks.adaptive.arrangement import Arrangement
from radial_attn.masks.adaptive.kernels.method import LEVELS
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.tolerance.options import sorted_levels
from radial_attn.masks.adaptive.tolerance.plain_survey import PlainSurvey
from radial_attn.masks.adaptive.tolerance.survey import Survey
from radial_attn.masks.checks import ROUNDING, ROUNDING_IN_8_BITS
from radial_attn.parallel.peers import Peers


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
        table = self.survey.curves.table if peers is None else peers.gather(self.survey.curves.table)
        rounding = ROUNDING.get(str(q.dtype).removeprefix("torch."), 0.0) if backend.exact else ROUNDING_IN_8_BITS
        room = math.sqrt(max(0.0, rule.tolerance**2 - rounding**2))
        choice = self.survey.choose(table, room, sorted_levels(rule)[1])
        self.peers, self.choice = peers, choice if peers is None else choice._replace(options=choice.options[peers.own])

    def arrange(self) -> Iterator[Arrangement]:
        return self.survey.arrange(self.choice.options)

    def checks(self, out: Tensor) -> Tensor:
        """The fields of `HeadChecks` as `[heads, fields]`, once the arrangements have written the batch's `out`."""
        checks = self.survey.checks(out[self.survey.item], self.choice)
        return checks if self.peers is None else self.peers.gather(checks)


def stand_by(peers: Peers, checks: Tensor | None, device: torch.device) -> None:
    """Take part in one item's exchanges on a rank that has no head, and fill in its `checks` if they are wanted."""
    peers.gather(torch.zeros(0, 2 * LEVELS + 1, dtype=torch.float32, device=device))
    if checks is not None:
        checks.copy_(peers.gather(checks[:0]))

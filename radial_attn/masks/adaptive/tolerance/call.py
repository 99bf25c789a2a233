"""One batch item's attention under a tolerance, from the probes to the measured error."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from radial_attn.backends.base import Backend
from radial_attn.backends.machine import arch_of
from radial_attn.kernels.common.launch import clamp_lengths
from radial_attn.masks.adaptive.arrangement import Arrangement
from radial_attn.masks.adaptive.kernels.method import LEVELS
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.tolerance.options import sorted_levels
from radial_attn.masks.adaptive.tolerance.plain_survey import PlainSurvey
from radial_attn.masks.adaptive.tolerance.survey import Survey
from radial_attn.masks.checks import ROUNDING, int8_rounding
from radial_attn.parallel.peers import Peers

if TYPE_CHECKING:
    from radial_attn.masks.adaptive.tolerance.kernel_survey import KernelSurvey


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
        if backend.exact:
            rounding = ROUNDING.get(str(q.dtype).removeprefix("torch."), 0.0)
        else:
            rounding = int8_rounding(arch_of(q.device)).usual
        room = math.sqrt(max(0.0, rule.tolerance**2 - rounding**2))
        choice = self.survey.choose(table, room, sorted_levels(rule)[1])
        self._of_all_heads = table, choice.options
        self.peers, self.choice = peers, choice if peers is None else choice._replace(options=choice.options[peers.own])

    def arrange(self) -> Iterator[Arrangement]:
        return self.survey.arrange(self.choice.options)

    def mend(self, out: Tensor, exact: Backend[Any]) -> None:
        """Once `int8` has written the batch's `out`, let `exact` redo the heads whose rounding breaks the tolerance.

        Only the device knows which they are, so the kernel is always launched, and passes over the other heads.
        """
        survey, peers = cast("KernelSurvey", self.survey), self.peers
        excess = survey.excess(out[survey.item], self.choice)
        in_16_bits = survey.too_coarse(*self._of_all_heads, excess if peers is None else peers.gather(excess))
        survey.in_16_bits = in_16_bits if peers is None else in_16_bits[peers.own]
        for part in survey.arrange_for(exact, self.choice.options):
            part.attend(exact, survey.scale, out)
            del part  # free its memory before the next one is built

    def checks(self, out: Tensor) -> Tensor:
        """The fields of `HeadChecks` as `[heads, fields]`, once the arrangements have written the batch's `out`."""
        checks = self.survey.checks(out[self.survey.item], self.choice)
        return checks if self.peers is None else self.peers.gather(checks)


def stand_by(peers: Peers, mends: bool, checks: Tensor | None, device: torch.device) -> None:
    """Take part in one item's exchanges on a rank that has no head, and fill in its `checks` if they are wanted."""
    peers.gather(torch.zeros(0, 2 * LEVELS + 1, dtype=torch.float32, device=device))
    if mends:
        peers.gather(torch.zeros(0, dtype=torch.float32, device=device))
    if checks is not None:
        checks.copy_(peers.gather(checks[:0]))

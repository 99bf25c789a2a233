"""`Survey`: what the probes found of all the heads of one batch item, and the means to run what is then chosen."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from radial_attn.masks.adaptive import plain
from radial_attn.masks.adaptive.arrangement import Arrangement, head_of, of_plain_head
from radial_attn.masks.adaptive.kernels.method import LEVELS, LOG_GAINS
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.tolerance import options
from radial_attn.masks.adaptive.tolerance.plain import Probed, levels_by_importance, probe


class Survey(ABC):
    """Its tensors are on the device.

    Attributes:
        errors: `[heads, options, gains]`: the squared error on the probes, or infinity for an option that a head lacks.
        norms: `[heads]`: the squared norm of dense attention's output on the probes.
        costs: Integers `[options]`: how many pairs of whole video blocks a head keeps.
    """

    errors: Tensor
    norms: Tensor
    costs: Tensor

    @abstractmethod
    def arrange(self, chosen: Tensor, gains: Tensor) -> Iterator[Arrangement]:
        """The heads, each with its option and its index into `LOG_GAINS`."""

    @abstractmethod
    def misses(self, out: Tensor) -> Tensor:
        """Each head's squared error on the probes, from the item's output, `[tokens, heads, dim]`."""


class PlainSurvey(Survey):
    def __init__(
        self, item: int, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None, rule: AdaptiveRule, scale: float
    ) -> None:
        sizes = q.shape[1], k.shape[1], k.shape[1] if length is None else int(length)
        self.item, self.counts = item, (counts := rule.counts(*sizes))
        self.inputs = [head_of(q, k, v, item, index) for index in range(q.shape[2])]
        self.errors = q.new_full((q.shape[2], 2 * LEVELS, len(LOG_GAINS)), torch.inf, dtype=torch.float32)
        kept = q.new_tensor([level.counts(*sizes).kept for level in options.sorted_levels(rule)[0]], dtype=torch.int64)
        self.costs = (kept * counts.q_blocks).repeat(2)
        radial = options.radial_levels(rule, *sizes[:2])
        if radial is not None and radial.shape == counts[:2]:  # padding within the video leaves no grid
            radial = radial.to(q.device)
            self.costs[LEVELS:] = radial.flatten().bincount(minlength=LEVELS).cumsum(0)
        else:
            radial = None

        places = options.probe_places(counts.q_blocks, q.device)
        self.orders: list[list[tuple[plain.Head, Tensor]]] = []  # by head and order: the head, and its blocks' levels
        self.probed: list[Probed] = []
        for own, errors in zip(self.inputs, self.errors.unflatten(1, (2, LEVELS)), strict=True):
            head = plain.order_head(*own, counts, rule, scale)
            if head.importance is None:  # no whole block is valid, so every level is dense
                self.orders.append([(head, kept.new_zeros(counts[:2]))])
                self.probed.append(Probed(places[:0], head.key[:0], errors[:0]))
                errors[0] = 0
                continue
            self.orders.append([(head, levels_by_importance(head.importance, kept))])
            if radial is not None:
                self.orders[-1].append((plain.order_head(*own, counts, rule, scale, sorts=False), radial))
            probed = [probe(own, *order, places, counts, scale) for order in self.orders[-1]]
            errors[: len(probed)] = torch.stack([one.errors.sum(0) for one in probed])
            self.probed.append(probed[0]._replace(errors=errors[:0]))
        self.norms = torch.stack([one.dense[one.dense.isfinite().all(1)].square().sum() for one in self.probed]).float()

    def arrange(self, chosen: Tensor, gains: Tensor) -> Iterator[Arrangement]:
        for index, (option, gain) in enumerate(zip(chosen.tolist(), gains.tolist(), strict=True)):
            head, levels = self.orders[index][option // LEVELS]
            summaries = head.summaries(levels <= option % LEVELS, LOG_GAINS[gain])
            yield of_plain_head(self.item, index, self.inputs[index], head, self.counts, summaries)

    def misses(self, out: Tensor) -> Tensor:
        return torch.stack(
            [(out[one.tokens, h] - one.dense).square().sum() for h, one in enumerate(self.probed)]
        ).float()

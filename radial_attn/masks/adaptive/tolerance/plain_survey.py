"""The `Survey` in plain torch. It compares whole outputs where the kernels sketch them, and tries every head twice."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.masks.adaptive.arrangement import Arrangement, head_of, of_plain_head
from radial_attn.masks.adaptive.kernels.method import LEVELS, LOG_GAINS, PROBES, Choice
from radial_attn.masks.adaptive.plain import Head, order_head
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.tolerance import budget
from radial_attn.masks.adaptive.tolerance.options import DENSE, radial_levels, sorted_levels
from radial_attn.masks.adaptive.tolerance.plain_probes import draw_probes, levels_by_importance, probe
from radial_attn.masks.adaptive.tolerance.survey import Survey
from radial_attn.masks.checks import Kind


class PlainSurvey(Survey):
    def __init__(
        self, item: int, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None, rule: AdaptiveRule, scale: float
    ) -> None:
        super().__init__(item, q, k, v, rule, scale)
        sizes = q.shape[1], k.shape[1], k.shape[1] if length is None else int(length)
        counts = self.counts = rule.counts(*sizes)
        kept = q.new_tensor([level.counts(*sizes).kept for level in sorted_levels(rule)[0]], dtype=torch.int64)
        self.costs, radial = F.pad(kept * counts.q_blocks, (0, LEVELS)), radial_levels(rule, *sizes[:2])
        # Padding within the video leaves no grid.
        radial = radial.to(q.device) if radial is not None and radial.shape == counts[:2] else None
        if radial is not None:
            self.costs[LEVELS:] = radial.flatten().bincount(minlength=LEVELS).cumsum(0)
        shape = q.shape[2], PROBES, LEVELS if radial is None else 2 * LEVELS, len(LOG_GAINS)
        errors, norms = (q.new_zeros(size, dtype=torch.float32) for size in (shape, q.shape[2]))

        self.orders: list[list[tuple[Head, Tensor]]] = []  # by head and order: the head, and its blocks' levels
        self.probes: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # by head: their tokens, weights and dense outputs
        for index in range(q.shape[2]):
            own = head_of(q, k, v, item, index)
            head = order_head(*own, counts, rule, scale)
            if head.importance is None or head.misfits is None:  # no whole block is valid, so every level is dense
                self.orders.append([(head, kept.new_zeros(counts[:2]))])
                continue
            levels, (places, weights) = levels_by_importance(head.importance, kept), draw_probes(head.misfits)
            self.orders.append([(head, levels)])
            tokens, (dense, misses) = head.q_order[places], probe(own, head, levels, places, counts, scale)
            if radial is not None:
                self.orders[-1].append((unsorted := order_head(*own, counts, rule, scale, sorts=False), radial))
                misses = torch.cat([misses, probe(own, unsorted, radial, tokens - rule.leading, counts, scale)[1]], 1)
            errors[index], self.probes[index] = misses * weights[:, None, None], (tokens, weights, dense)
            norms[index] = dense.square().sum(1).where(dense.isfinite().all(1), 0) @ weights
        self.curves = budget.curves_of(errors, norms)

    def choose(self, table: Tensor, tolerance: float, ceiling: int) -> Choice:
        return budget.choose(table, self.costs, tolerance, ceiling)

    def arrange(self, options: Tensor) -> Iterator[Arrangement]:
        for index, option in enumerate(options.tolist()):
            (head, levels), own = (
                self.orders[index][option // LEVELS],
                head_of(self.q, self.k, self.v, self.item, index),
            )
            summaries = head.summaries(levels <= option % LEVELS, float(self.curves.log_gains[index, option]))
            yield of_plain_head(self.item, index, own, head, self.counts, summaries)

    def checks(self, out: Tensor, choice: Choice) -> Tensor:
        norms, skipped = self.curves.table[:, 0], self.costs[DENSE] - self.costs[choice.options]
        misses, kind = torch.zeros_like(norms), (choice.options // LEVELS).where(skipped > 0, Kind.DENSE)
        for index, (tokens, weights, dense) in self.probes.items():
            misses[index] = (out[tokens, index] - dense).square().sum(1) @ weights
        fields = misses, norms, (self.blocks - skipped).float() / self.blocks, kind, choice.is_capped.expand(len(kind))
        return torch.stack([field.float() for field in (*fields, torch.zeros_like(norms))], 1)

"""The `Survey` of a backend with GPU kernels. The host never waits for it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from radial_attn.backends.base import Backend
from radial_attn.backends.machine import arch_of
from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import Slope
from radial_attn.masks.adaptive.arrangement import Arrangement, groups_of_heads, of_runs, sort_tokens
from radial_attn.masks.adaptive.kernels import decision
from radial_attn.masks.adaptive.kernels.choice import importance_of
from radial_attn.masks.adaptive.kernels.errors import measure
from radial_attn.masks.adaptive.kernels.levels import pick_probes
from radial_attn.masks.adaptive.kernels.method import BLOCK, LEVELS, LOG_GAINS, PROBES, Choice, Decision, Ordering
from radial_attn.masks.adaptive.kernels.probes import attend_in_pieces
from radial_attn.masks.adaptive.kernels.screening import screen
from radial_attn.masks.adaptive.kernels.slope import fit_slope
from radial_attn.masks.adaptive.kernels.summaries import Runs, summarise
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.tolerance.options import DENSE
from radial_attn.masks.adaptive.tolerance.survey import Survey
from radial_attn.masks.adaptive.tolerance.tables import tables_of
from radial_attn.masks.checks import int8_rounding


class KernelSurvey(Survey):
    """No head can run before all are probed, so it holds the sorted K and V of all of them.

    A head that is `tried` in the video's own order has its K and V gathered anew, over the sorted ones.

    Attributes:
        in_16_bits: As in `Decision`.
    """

    def __init__(
        self,
        item: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        length: Tensor | None,
        rule: AdaptiveRule,
        scale: float,
        backend: Backend[Any],
    ) -> None:
        super().__init__(item, q, k, v, rule, scale)
        ordering = self.ordering = sort_tokens(q[item], k[item], length, rule, scale)
        runs = self.runs = self._gather(ordering)
        self.importance = importance_of(ordering, runs, ceil_div(q.shape[1], BLOCK), scale)
        self.slope, self.backend = fit_slope(runs, ordering.moments, ordering.counts, scale), backend

        tables = self.tables = tables_of(rule, q, k)
        probes = self.probes = pick_probes(q[item], ordering, self.importance, tables.densities, tables.radial_costs)
        errors = self.importance.new_empty((2 if rule.frames else 1, q.shape[2], PROBES, LEVELS, len(LOG_GAINS)))
        inputs = probes.queries, runs, self.slope, tables.sketch, ordering.counts, scale
        shared, self.tried, every_head = (probes, ordering.counts, tables.log_gains), tables.no_head, tables.every_head
        self.found = measure(attend_in_pieces(*inputs, every_head, True), *shared, every_head, errors[0])
        if rule.frames:
            radial = tables.radial_levels, rule.leading
            self.tried = screen(probes, self.found, k[item], *radial, ordering.counts, scale)
            self._gather(ordering._replace(keys=tables.own_orders[1].expand(q.shape[2], -1)), self.tried)
            measure(attend_in_pieces(*inputs, self.tried, False), *shared, self.tried, errors[1], *radial)
        self.curves, self.expected = decision.curves_of(errors, self.found.norms, self.tried, tables.log_gains)
        self.in_16_bits = every_head if backend.exact else tables.no_head

    def _gather(self, ordering: Ordering, wanted: Tensor | None = None) -> Runs:
        inputs = self.k[self.item], self.v[self.item], ordering, 0, self.q.shape[2] // self.k.shape[2], self.scale
        return summarise(*inputs) if wanted is None else summarise(*inputs, (self.runs, wanted))

    def choose(self, table: Tensor, tolerance: float, ceiling: int) -> Choice:
        return decision.choose(table, self.probes.costs, tolerance, ceiling)

    def arrange(self, options: Tensor) -> Iterator[Arrangement]:
        tables, ordering = self.tables, self.ordering
        if self.rule.frames:
            self._gather(ordering, decision.settle(options, self.tried, tables.own_orders, ordering, self.slope.size))
        if not self.backend.exact and (self.rule.tolerance or 0) < int8_rounding(arch_of(self.q.device)).on_noise:
            self.in_16_bits = (options == DENSE).int()  # rather than run twice
        yield from self.arrange_for(self.backend, options)

    def arrange_for(self, backend: Backend[Any], options: Tensor) -> Iterator[Arrangement]:
        """Within or after `arrange`: the same blocks in `backend`'s tiles, of which only its own heads will run."""
        shared = self.probes.costs, self.tables.radial_levels, self.tables.radial_starts
        for some in groups_of_heads(self.q, self.k, backend, gathers=False):
            own = self.ordering.of_heads(some), self.runs.of_heads(some), self.importance[some]
            slope = Slope._make(x[some] for x in self.slope)
            slope = slope._replace(size=slope.size.clone())  # an unaligned slice would compile the kernel again
            decided = Decision(options[some], self.curves.log_gains[some], *shared, self.in_16_bits[some])
            yield of_runs(self.item, some, self.q, self.k, self.rule, backend, *own, slope, decided)

    def checks(self, out: Tensor, choice: Choice) -> Tensor:
        return self._check(out, choice)[0]

    def excess(self, out: Tensor, choice: Choice) -> Tensor:
        """The squared error that 8-bit rounding has added to each head."""
        return self._check(out, choice)[1]

    def too_coarse(self, table: Tensor, options: Tensor, excess: Tensor) -> Tensor:
        """A new `in_16_bits`. Under Ulysses, it and the arguments have the other ranks' heads too."""
        return decision.too_coarse(table, self.probes.costs, options, excess, self.rule.tolerance or 0.0)

    def _check(self, out: Tensor, choice: Choice) -> tuple[Tensor, Tensor]:
        probed = self.probes, self.found, self.tables.sketch
        return decision.check(out, *probed, choice, self.in_16_bits, self.expected, self.blocks)

"""Our kernels in 8 bits: the Hopper one where it runs, otherwise the portable one.

Both round Q and K to int8. V and the softmax's weights are fp8 in the Hopper one, and int8 in the portable one.
"""

import warnings

import torch
from torch import Tensor

from radial_attn.backends.base import Backend, Feature, Problem, why_too_small
from radial_attn.backends.hopper import Hopper
from radial_attn.backends.portable import Portable
from radial_attn.backends.tiled import TiledBackend
from radial_attn.kernels.common.launch import Reordering, Summaries, Tiles
from radial_attn.layout import BlockLayout

_Plan = tuple[TiledBackend, Tiles]


class Int8(Backend[_Plan]):
    name = "int8"
    rank = 110
    # Keys are quantised together, so one causal chunk or packed sequence would change another's rounding.
    features = frozenset(Feature) - {Feature.GRADIENTS, Feature.CAUSAL, Feature.PACKED}
    exact = False
    runs_dense_steps = True

    def __init__(self) -> None:
        self.hopper, self.portable = Hopper(int8=True), Portable(int8=True)

    def why_not_here(self, problem: Problem) -> str | None:
        return self.portable.why_not(problem)

    def why_broken(self, problem: Problem) -> str | None:
        return self._kernel(problem).why_broken(problem)

    def why_no_gain(self, tokens: int, density: float, device: torch.device) -> str | None:
        return why_too_small(tokens, density, self.hopper.min_tokens, self.portable.max_density)

    def plan(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> _Plan:
        kernel = self._kernel(Problem.of(q, layout))
        return kernel, kernel.plan(layout, q, k, scale)

    def plan_on_device(self, mask: Tensor, problem: Problem, q: Tensor, k: Tensor) -> _Plan:
        kernel = self._kernel(problem)
        return kernel, kernel.plan_on_device(mask, problem, q, k)

    def with_head_choice(self, plan: _Plan, choice: Tensor) -> _Plan:
        return plan[0], plan[1].with_head_choice(choice)

    def tile_width(self, problem: Problem) -> int:
        return self._kernel(problem).tile_width(problem)

    def plan_from_tiles(self, tiles: Tiles, problem: Problem) -> _Plan:
        return self._kernel(problem), tiles

    def forward(
        self,
        plan: _Plan,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        summaries: Summaries | None = None,
        reordering: Reordering | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        kernel, tiles = plan
        return kernel.forward(tiles, q, k, v, kv_lengths, scale, summaries, reordering)

    def _kernel(self, problem: Problem) -> TiledBackend:
        if self.hopper.why_not(problem):
            return self.portable
        if reason := self.hopper.why_broken(problem):
            warnings.warn(f"radial_attn's int8 backend falls back to its portable kernel: {reason}", stacklevel=2)
            return self.portable
        return self.hopper


BACKEND = Int8()

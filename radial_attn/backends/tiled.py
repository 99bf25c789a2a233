"""What the backends that run our own kernels share."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from radial_attn.backends.base import DifferentiableBackend, Problem, why_too_small
from radial_attn.backends.machine import why_no_import, why_trial_fails
from radial_attn.backends.upload import upload
from radial_attn.kernels.launch import Tiles
from radial_attn.layout import BlockLayout


class TiledBackend(DifferentiableBackend):
    """Splits a layout's blocks exactly into the kernel's tiles, so the mask is the same on every backend."""

    smallest_tile: int
    largest_tile: tuple[int, int]  # queries, keys
    largest_backward_tiles: tuple[tuple[int, int], ...]  # for dQ (queries, keys), and for dK and dV (keys, queries)
    max_density: float  # above this, dense attention is as fast

    def __init__(self, int8: bool = False) -> None:
        self.int8 = int8

    @abstractmethod
    def why_not_device(self, problem: Problem) -> str | None:
        """The reason that the kernel does not run on the problem's device, or not with its dtype there."""

    def why_not(self, problem: Problem) -> str | None:
        if reason := self.why_not_device(problem):
            return reason
        if problem.head_dim > 128:
            return f"it takes head sizes up to 128, not {problem.head_dim}"
        if problem.q_block % self.smallest_tile or problem.kv_block % self.smallest_tile:
            return (
                f"it takes blocks that are multiples of {self.smallest_tile}, "
                f"not {problem.q_block} x {problem.kv_block}; layout.reblock converts them"
            )
        return None

    def why_broken(self, problem: Problem) -> str | None:
        if reason := why_no_import("triton", "run `pip install triton` (on Windows, `triton-windows`)"):
            return reason
        return why_trial_fails(self, problem) if problem.device.type == "cuda" else None

    def why_no_gain(self, layout: BlockLayout, device: torch.device) -> str | None:
        return why_too_small(layout, min_tokens=8192, max_density=self.max_density)

    def plan(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> Tiles:
        return _tiles(layout, self.largest_tile, q.device)

    def chosen(self, plan: Tiles, choice: Tensor) -> Tiles:
        return plan.chosen(choice)

    def plan_backward(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> tuple[Tiles, Tiles]:
        by_query, by_key = self.largest_backward_tiles
        return _tiles(layout, by_query, q.device), _tiles(layout.transpose(), by_key, q.device)


def _tiles(layout: BlockLayout, largest: tuple[int, int], device: torch.device) -> Tiles:
    height, width = math.gcd(layout.q_block, largest[0]), math.gcd(layout.kv_block, largest[1])
    layout = layout.reblock((height, width))
    # A spare entry gives a layout with no blocks an address too.
    arrays = layout.indptr, torch.nn.functional.pad(layout.indices, (0, 1)), _start_order(layout)
    indptr, indices, order = (upload(array, device) for array in arrays)
    return Tiles(indptr, indices, order, height, width, layout.heads is not None)


def _start_order(layout: BlockLayout) -> Tensor:
    """Unusually long rows (the text's) start first, so that none is left running alone at the end.

    The rest keep their order, because neighbouring rows read nearly the same keys and so share the cache.
    """
    lengths = layout.indptr.diff().view(-1, layout.rows)
    usual = lengths <= 1.5 * lengths.median(1, keepdim=True).values
    return usual.int().argsort(dim=1, stable=True).int().contiguous()

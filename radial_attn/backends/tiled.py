"""The base class of the backends that run our own Triton and Gluon kernels."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from radial_attn.backends.base import (
    Backend,
    Feature,
    Gradients,
    Outcome,
    Problem,
    SummaryGradients,
    VarlenPlan,
    why_too_small,
)
from radial_attn.backends.machine import arch_of, upload, why_no_import, why_trial_fails, why_triton_is_too_old
from radial_attn.backends.rehearsal import is_rehearsing
from radial_attn.backends.varlen import MAX_HEAD_DIM, MAX_PACKED_HEAD_DIM, TiledVarlenPlan
from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import Summaries, Tiles
from radial_attn.kernels.configs import TileConfig
from radial_attn.layout import BlockLayout
from radial_attn.layout.block_layout import check_kept_blocks, offsets
from radial_attn.layout.varlen import VarlenLayout


class TiledBackend(Backend[Tiles]):
    """Splits a layout's blocks exactly into the kernel's tiles, so the mask is the same on every backend."""

    features = frozenset(Feature)
    min_tokens: int  # below this, dense attention is as fast
    max_density: float  # above this, dense attention is as fast

    def __init__(self, int8: bool = False) -> None:
        self.int8 = int8

    @abstractmethod
    def why_not_device(self, problem: Problem) -> str | None:
        """The reason that the kernel does not run on the problem's device, or not with its dtype there."""

    @abstractmethod
    def config(self, device: torch.device) -> TileConfig:
        """The kernel's tile sizes on this device."""

    @abstractmethod
    def oldest_triton(self, problem: Problem) -> tuple[int, int]:
        """The first release of Triton that compiles the kernels for this problem."""

    @abstractmethod
    def backward_launcher(self, device: torch.device) -> Callable[..., Gradients]:
        """The `gradients` function of this backend's backward kernels."""

    def why_not_here(self, problem: Problem) -> str | None:
        if reason := self.why_not_device(problem):
            return reason
        if problem.head_dim > (most := MAX_PACKED_HEAD_DIM if Feature.PACKED in problem.needs else MAX_HEAD_DIM):
            return f"it takes head sizes up to {most}, not {problem.head_dim}"
        smallest = self.config(problem.device).smallest
        if problem.q_block % smallest or problem.kv_block % smallest:
            return (
                f"it takes blocks that are multiples of {smallest}, "
                f"not {problem.q_block} x {problem.kv_block}; layout.reblock converts them"
            )
        return None

    def why_broken(self, problem: Problem) -> str | None:
        if reason := why_no_import("triton", "run `pip install triton` (on Windows, `triton-windows`)"):
            return reason
        if reason := why_triton_is_too_old(self.oldest_triton(problem)):
            return reason
        tried = replace(problem, head_dim=min(problem.head_dim, MAX_HEAD_DIM), needs=self.tried_needs(problem))
        # A rehearsal only compiles the trial's kernel, so its answer must not be cached.
        trial = why_trial_fails.__wrapped__ if is_rehearsing() else why_trial_fails
        return trial(self, tried) if problem.device.type == "cuda" else None

    def tried_needs(self, problem: Problem) -> frozenset[Feature]:
        """Those of the trial. With none it builds the plain kernel, which dense layers and tuning need in any case."""
        return frozenset()

    def why_no_gain(self, tokens: int, density: float, device: torch.device) -> str | None:
        return why_too_small(tokens, density, self.min_tokens, self.max_density)

    def plan(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> Tiles:
        return tiles_of(layout, self.config(q.device).forward, q.device)

    def with_head_choice(self, plan: Tiles, choice: Tensor) -> Tiles:
        return plan.with_head_choice(choice)

    def tile_width(self, problem: Problem) -> int:
        return self.config(problem.device).forward[1]

    def plan_from_tiles(self, tiles: Tiles, problem: Problem) -> Tiles:
        return tiles

    def plan_varlen(self, layout: VarlenLayout, q: Tensor, v: Tensor, gradients: bool) -> VarlenPlan:
        return TiledVarlenPlan(self, layout, q, v, gradients, long=self.min_tokens)

    def plan_backward(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> tuple[Tiles, ...]:
        config = self.config(q.device)
        return tiles_of(layout, config.dq, q.device), tiles_of(layout.transpose(), config.dkv, q.device)

    def backward(
        self,
        plan: tuple[Tiles, ...],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        outcome: Outcome,
    ) -> Gradients:
        from radial_attn.kernels.portable import softmax_terms

        terms = softmax_terms.compute(*outcome, scale)
        return self.backward_launcher(q.device)(q, k, v, outcome.out_grad, terms, *plan, kv_lengths, scale)

    def backward_with_summaries(
        self,
        plan: tuple[Tiles, ...],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        outcome: Outcome,
        summaries: Summaries,
    ) -> tuple[Gradients, SummaryGradients]:
        """Given the terms of the whole softmax, the kept blocks and the summaries are independent."""
        from radial_attn.kernels.portable import softmax_terms, summary_backward

        terms = softmax_terms.compute(*outcome, scale)
        exact = self.backward_launcher(q.device)(q, k, v, outcome.out_grad, terms, *plan, kv_lengths, scale)
        own = summary_backward.gradients(q, summaries, outcome.out_grad, terms, exact[0], scale, arch_of(q.device))
        return exact, SummaryGradients(*own)

    def plan_on_device(self, mask: Tensor, problem: Problem, q: Tensor, k: Tensor) -> Tiles:
        block, tokens = (problem.q_block, problem.kv_block), (q.shape[1], k.shape[1])
        return _tiles_on_device(mask, block, tokens, self.config(q.device).forward)

    def plan_backward_on_device(self, mask: Tensor, problem: Problem, q: Tensor, k: Tensor) -> tuple[Tiles, ...]:
        block, tokens, config = (problem.q_block, problem.kv_block), (q.shape[1], k.shape[1]), self.config(q.device)
        by_key = _tiles_on_device(mask.mT, block[::-1], tokens[::-1], config.dkv)
        return _tiles_on_device(mask, block, tokens, config.dq), by_key


def _tiles_on_device(mask: Tensor, block: tuple[int, int], tokens: tuple[int, int], largest: tuple[int, int]) -> Tiles:
    """This needs no host sync: `indices` has room for all blocks, and the kept ones are packed at its start."""
    height, width = math.gcd(block[0], largest[0]), math.gcd(block[1], largest[1])
    mask = mask.repeat_interleave(block[0] // height, 1)[:, : ceil_div(tokens[0], height)]
    mask = mask.repeat_interleave(block[1] // width, 2)[..., : ceil_div(tokens[1], width)]
    check_kept_blocks(mask.numel())
    kept, spare = mask.flatten(), mask.numel()
    places = kept.cumsum(0).sub_(1).masked_fill_(~kept, spare)  # skipped blocks all go to a spare last entry
    columns = torch.arange(mask.shape[2], dtype=torch.int32, device=mask.device).expand(mask.shape).flatten()
    indices = columns.new_zeros(spare + 1).scatter_(0, places, columns)
    lengths = mask.sum(2)
    return Tiles(offsets(lengths.flatten()).int(), indices, _start_order(lengths), height, width, len(mask) > 1)


def tiles_of(layout: BlockLayout, largest: tuple[int, int], device: torch.device) -> Tiles:
    height, width = math.gcd(layout.q_block, largest[0]), math.gcd(layout.kv_block, largest[1])
    layout = layout.reblock((height, width))
    lengths = layout.indptr.diff().view(-1, layout.rows)
    # `indices` is padded by one entry, so that its pointer is valid even if no block is kept.
    arrays = layout.indptr, torch.nn.functional.pad(layout.indices, (0, 1)), _start_order(lengths)
    indptr, indices, order = (upload(array, device) for array in arrays)
    return Tiles(indptr, indices, order, height, width, layout.heads is not None)


def _start_order(lengths: Tensor) -> Tensor:
    """The launch order of the rows. Unusually long ones, such as the text's, go first so that none runs alone last.

    The rest keep their order, because neighbouring rows read nearly the same keys and so share the cache.
    """
    median = lengths.sort(1).values[:, (lengths.shape[1] - 1) // 2, None]
    usual = lengths <= 1.5 * median
    return usual.int().argsort(dim=1, stable=True).int().contiguous()

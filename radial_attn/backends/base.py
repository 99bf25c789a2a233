"""The backend interface: the description of a call, the optional features, and the methods to implement."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from radial_attn.kernels.common.launch import Reordering, Slope, Summaries, Tiles
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.layout.varlen import VarlenLayout

Plan = TypeVar("Plan")
Gradients = tuple[Tensor, Tensor, Tensor]


class Feature(Enum):
    """A capability beyond a plain forward pass. Each value is the error text for a backend that lacks it."""

    PER_HEAD = "it takes one layout for all heads, not one for each"
    LSE = "it returns no log-sum-exp"
    GRADIENTS = "it has no gradients"
    FAR_FIELD = "it does not take far_field"
    HEAD_CHOICE = "it does not take min_recall"
    DEVICE_LAYOUT = "it does not take a DeviceLayout"
    ADAPTIVE = "it does not take the adaptive pattern"
    CAUSAL = "it does not take a causal mask"
    PACKED = "it does not take packed sequences"


@dataclass(frozen=True)
class Problem:
    """The properties of a call that decide which backends can run it. Sequence lengths and strides never matter."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    q_block: int = 128
    kv_block: int = 128
    needs: frozenset[Feature] = frozenset()

    @classmethod
    def of(cls, q: Tensor, layout: BlockLayout) -> "Problem":
        problem = cls(q.device, q.dtype, q.shape[-1], layout.q_block, layout.kv_block)
        return problem.needing(Feature.PER_HEAD, (layout.heads or 1) > 1)

    def needing(self, feature: Feature, is_needed: bool = True) -> "Problem":
        return replace(self, needs=self.needs | {feature}) if is_needed else self


class Outcome(NamedTuple):
    """The output and log-sum-exp of a forward pass, and their incoming gradients."""

    out: Tensor
    lse: Tensor
    out_grad: Tensor
    lse_grad: Tensor

    def of_queries(self, queries: slice) -> "Outcome":
        """The same for a slice of the queries."""
        out, lse, out_grad, lse_grad = self
        return Outcome(out[:, queries], lse[..., queries], out_grad[:, queries], lse_grad[..., queries])


class SummaryGradients(NamedTuple):
    """The gradients of one batch item's `Summaries`, in float32 or wider and with no padded channels."""

    k: Tensor  # [heads, summaries, dim]
    v: Tensor
    log_weights: Tensor  # [heads, summaries]: with respect to the natural logarithm, and summed over the block rows
    slope: Slope


class VarlenPlan(ABC):
    """A backend's plan for a `VarlenLayout`. Its methods are like a `Backend`'s, but V may have its own head size.

    `kv_lengths` is given only when the layout holds a single sequence.
    """

    @abstractmethod
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    @abstractmethod
    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float, outcome: Outcome
    ) -> Gradients:
        """The gradients of `q`, `k` and `v`."""


class Backend(ABC, Generic[Plan]):
    """One way to compute attention over a layout. A module of this folder offers one as its `BACKEND`.

    A backend implements the methods of the features that it declares. Instances hold no state.

    Attributes:
        rank: `auto` tries backends in rising order of this.
        exact: False if it quantises. `auto` then never takes it.
        runs_dense_steps: Whether a model's dense steps should use it, with a full layout, in place of torch.
        gpu_kernels: False for plain torch, which is slow on a GPU. Recall and summaries then use plain torch too.
    """

    name: str
    rank: int
    features: frozenset[Feature] = frozenset()
    exact = True
    runs_dense_steps = False
    gpu_kernels = True

    def why_not(self, problem: Problem) -> str | None:
        """The reason that this backend does not cover `problem`, or None. It is cheap, and compiles nothing."""
        lacking = (feature.value for feature in Feature if feature in problem.needs - self.features)
        return next(lacking, None) or self.why_not_here(problem)

    @abstractmethod
    def why_not_here(self, problem: Problem) -> str | None:
        """The reason that it does not run on the problem's device, dtype, head size or blocks, or None."""

    def why_broken(self, problem: Problem) -> str | None:
        """The reason that it fails on this machine for a problem that it covers, or None. It may compile a kernel."""
        return None

    @abstractmethod
    def why_no_gain(self, tokens: int, density: float, device: torch.device) -> str | None:
        """The reason that dense attention would be as fast as this backend on such a layout, or None."""

    def plan_key(self, q: Tensor, k: Tensor, scale: float) -> Hashable:
        """What a plan depends on, besides the layout and the `Problem`."""
        return None

    @abstractmethod
    def plan(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> Plan:
        """The work that is done once for a layout. The result must not refer to `q` or `k`."""

    @abstractmethod
    def forward(
        self,
        plan: Plan,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        summaries: Summaries | None = None,
        reordering: Reordering | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return a contiguous output shaped like `q`, and with `LSE` the log-sum-exp `[batch, heads, tokens]`.

        `summaries` join the kept blocks in one softmax, and only a backend with `FAR_FIELD` or `ADAPTIVE` is given
        them. Only one with `ADAPTIVE` is given a `reordering`, and then writes to `reordering.out`. Any other
        backend may leave these two parameters out.
        """

    def plan_on_device(self, mask: Tensor, problem: Problem, q: Tensor, k: Tensor) -> Plan:
        """With `DEVICE_LAYOUT`: the plan for a boolean block mask `[heads or 1, rows, columns]` on the device."""
        raise NotImplementedError

    def with_head_choice(self, plan: Plan, choice: Tensor) -> Plan:
        """With `HEAD_CHOICE`: the plan in which head `h` runs the layout's head `choice[h]`, given on the device."""
        raise NotImplementedError

    def tile_width(self, problem: Problem) -> int:
        """With `ADAPTIVE` and `gpu_kernels`: the number of keys in a tile of the forward kernel."""
        raise NotImplementedError

    def plan_from_tiles(self, tiles: Tiles, problem: Problem) -> Plan:
        """With `ADAPTIVE` and `gpu_kernels`: the plan for tiles of that width, which a kernel has built."""
        raise NotImplementedError

    def plan_varlen(self, layout: VarlenLayout, q: Tensor, v: Tensor, gradients: bool) -> VarlenPlan:
        """With `CAUSAL` or `PACKED`: a plan that refers to no argument. Only with `gradients` can it run backward."""
        raise NotImplementedError

    def plan_backward(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> tuple[Plan, ...]:
        """With `GRADIENTS`: a plan for each backward kernel. Inference never calls this."""
        raise NotImplementedError

    def plan_backward_on_device(self, mask: Tensor, problem: Problem, q: Tensor, k: Tensor) -> tuple[Plan, ...]:
        """With `GRADIENTS`, and `DEVICE_LAYOUT` or `ADAPTIVE`: `plan_backward` for the mask of `plan_on_device`."""
        raise NotImplementedError

    def backward(
        self,
        plan: tuple[Plan, ...],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        outcome: Outcome,
    ) -> Gradients:
        """With `GRADIENTS`: the contiguous gradients of `q`, `k` and `v`, the same on every run."""
        raise NotImplementedError

    def backward_with_summaries(
        self,
        plan: tuple[Plan, ...],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        outcome: Outcome,
        summaries: Summaries,
    ) -> tuple[Gradients, SummaryGradients]:
        """With `GRADIENTS` and `ADAPTIVE`: `backward` for one batch item whose softmax also had these `summaries`.

        Each head has its own keys and summaries. The summaries have a slope, with no padded channels.
        """
        raise NotImplementedError


def no_keys_yet(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of queries that have seen no key."""
    batch, tokens, heads, _ = q.shape
    lse = q.new_full((batch, heads, tokens), -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_zeros((batch, tokens, heads, v.shape[3])), lse


def why_too_small(tokens: int, density: float, min_tokens: int, max_density: float) -> str | None:
    """`why_no_gain` for a backend that beats dense attention within these two limits."""
    if tokens < min_tokens:
        return f"the clip is too small to gain: {tokens:,} tokens, and sparse attention pays from {min_tokens:,}"
    if density > max_density:
        return (
            f"the clip is too small to gain: the mask keeps {density:.0%} of the blocks, "
            f"and sparse attention pays below {max_density:.0%}"
        )
    return None

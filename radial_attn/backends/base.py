"""What a backend is asked, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radial_attn.kernels.launch import Pools
from radial_attn.layout import BlockLayout


@dataclass(frozen=True)
class Problem:
    """What decides whether a backend can run a call. Lengths and strides never do."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    q_block: int = 128
    kv_block: int = 128
    per_head: bool = False
    return_lse: bool = False

    @classmethod
    def of(cls, q: Tensor, layout: BlockLayout, return_lse: bool = False) -> "Problem":
        per_head = layout.heads is not None and layout.heads > 1
        return cls(q.device, q.dtype, q.shape[-1], layout.q_block, layout.kv_block, per_head, return_lse)


class Outcome(NamedTuple):
    """A forward pass's two results, and the gradients that reach them."""

    out: Tensor
    lse: Tensor
    out_grad: Tensor
    lse_grad: Tensor


Gradients = tuple[Tensor, Tensor, Tensor]


class Backend(ABC):
    """One way to compute attention over a layout. Instances hold no state."""

    name: str
    exact = True  # False if it quantises; `auto` then never takes it
    runs_dense_steps = False  # whether a pipeline's dense steps should use it, with a full layout, in place of torch

    @abstractmethod
    def why_not(self, problem: Problem) -> str | None:
        """The reason that this backend does not cover `problem`, or None. Cheap: it compiles nothing."""

    def why_broken(self, problem: Problem) -> str | None:
        """The reason that it fails on this machine for a problem that it covers, or None. May compile a kernel."""
        return None

    @abstractmethod
    def why_no_gain(self, layout: BlockLayout, device: torch.device) -> str | None:
        """The reason that dense attention would be as fast as this backend on `layout`, or None."""

    def plan_key(self, q: Tensor, k: Tensor, scale: float) -> Hashable:
        """What a plan depends on, besides the layout and the `Problem`."""
        return None

    @abstractmethod
    def plan(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> Any:
        """The work that is done once for a layout. The result must not refer to `q` or `k`."""

    @abstractmethod
    def forward(
        self, plan: Any, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor | None]:
        """A contiguous output shaped like `q`, and the log-sum-exp `[batch, heads, tokens]` if the backend has one."""


class RefinableBackend(Backend):
    """One of our own. It takes the far field, and its heads can choose a layout."""

    @abstractmethod
    def chosen(self, plan: Any, choice: Tensor) -> Any:
        """The plan with which head `h` runs the head `choice[h]` of the planned layout. `choice` is on the device."""

    @abstractmethod
    def forward_with_pools(
        self, plan: Any, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float, pools: Pools
    ) -> tuple[Tensor, Tensor]:
        """`forward`, with the pools in the same softmax."""


class DifferentiableBackend(RefinableBackend):
    @abstractmethod
    def plan_backward(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> Any:
        """Like `plan`. It is apart so that generation does not pay for it."""

    @abstractmethod
    def backward(
        self, plan: Any, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float, outcome: Outcome
    ) -> Gradients:
        """The contiguous gradients of `q`, `k` and `v`, the same on every run."""


def why_too_small(layout: BlockLayout, min_tokens: int, max_density: float) -> str | None:
    """`why_no_gain` for a backend that beats dense attention within these two limits."""
    if layout.q_tokens < min_tokens:
        return (
            f"the clip is too small to gain: {layout.q_tokens:,} tokens, and sparse attention pays from {min_tokens:,}"
        )
    if layout.density > max_density:
        return (
            f"the clip is too small to gain: the mask keeps {layout.density:.0%} of the blocks, "
            f"and sparse attention pays below {max_density:.0%}"
        )
    return None

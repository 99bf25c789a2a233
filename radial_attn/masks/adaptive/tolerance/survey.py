"""`Survey`: what the probes found of all the heads of one batch item, and the means to run what is then chosen."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch import Tensor

from radial_attn.grid import ceil_div
from radial_attn.masks.adaptive.arrangement import Arrangement
from radial_attn.masks.adaptive.kernels.method import BLOCK, Choice, Curves
from radial_attn.masks.adaptive.rule import AdaptiveRule


class Survey(ABC):
    """A subclass probes the heads as it is made, and sets `curves`. `blocks` counts all pairs of blocks in a head."""

    curves: Curves

    def __init__(self, item: int, q: Tensor, k: Tensor, v: Tensor, rule: AdaptiveRule, scale: float) -> None:
        self.item, self.q, self.k, self.v, self.rule, self.scale = item, q, k, v, rule, scale
        self.blocks = ceil_div(q.shape[1], BLOCK) * ceil_div(k.shape[1], BLOCK)

    @abstractmethod
    def choose(self, table: Tensor, tolerance: float, ceiling: int) -> Choice:
        """As `budget.choose` does. Under Ulysses, `table` has the other ranks' heads too."""

    @abstractmethod
    def arrange(self, options: Tensor) -> Iterator[Arrangement]:
        """The heads, each with its option."""

    @abstractmethod
    def checks(self, out: Tensor, choice: Choice) -> Tensor:
        """The fields of `HeadChecks` as `[heads, fields]`, from the item's output, `[tokens, heads, dim]`."""

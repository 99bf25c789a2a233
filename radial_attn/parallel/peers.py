"""`Peers`: the ranks among which Ulysses has dealt a layer's heads, for a method that decides over all of them."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group


class Peers(NamedTuple):
    """It holds plain values, so that it can pass through an operator. Every rank must make the same calls.

    Attributes:
        group: The process group's `group_name`.
        heads: How many heads each rank has. A rank with none still takes part.
    """

    group: str
    heads: tuple[int, ...]

    @property
    def own(self) -> slice:
        """This rank's heads among all of them."""
        rank = dist.get_rank(self._group)
        return slice(sum(self.heads[:rank]), sum(self.heads[: rank + 1]))

    def gather(self, own: Tensor) -> Tensor:
        """From `[this rank's heads, ...]` to `[all heads, ...]`, on every rank."""
        whole = own.new_zeros((sum(self.heads), *own.shape[1:]))
        whole[self.own] = own
        dist.all_reduce(whole, group=self._group)  # adding zeros is exact, and the ranks' shares may be uneven
        return whole

    def all_agree(self, flags: tuple[bool, ...], device: torch.device) -> tuple[bool, ...]:
        """Whether each flag is true on every rank. The host waits for the answer."""
        least = torch.tensor(flags, dtype=torch.int32, device=device)
        dist.all_reduce(least, dist.ReduceOp.MIN, self._group)
        return tuple(map(bool, least.tolist()))

    @property
    def _group(self) -> "dist.ProcessGroup":
        return _resolve_process_group(self.group)  # type: ignore[arg-type]

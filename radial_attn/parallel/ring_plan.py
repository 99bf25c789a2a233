"""`RingPlan`: where ring attention cuts a layout, and which key blocks each segment needs from each other one."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from radial_attn.grid import ceil_div
from radial_attn.layout.block_layout import BlockLayout, offsets


class Hop(NamedTuple):
    """One step of the ring: a segment's queries, and the keys of another segment that they attend to.

    Attributes:
        keys: Those keys' positions in the whole sequence, in rising order.
        layout: Over those keys alone.
    """

    keys: Tensor
    layout: BlockLayout


@dataclass(frozen=True, eq=False)
class RingPlan:
    """Segments are whole blocks, but for the last, which ends with the text. One may be empty.

    Attributes:
        mask: Boolean `[heads or 1, rows, columns]`.
        ends: Where each segment starts, and where the last one ends, in tokens.
    """

    layout: BlockLayout
    mask: Tensor
    ends: tuple[int, ...]

    @classmethod
    def of(cls, layout: BlockLayout, video_tokens: int, degree: int) -> "RingPlan":
        """Cut within the video, so that each of `degree` segments keeps about as many blocks."""
        mask = layout.to_dense().view(-1, layout.rows, layout.columns)
        step = math.lcm(layout.q_block, layout.kv_block)
        work = offsets(layout.indptr.diff().view(-1, layout.rows).sum(0))
        before = work[: video_tokens // layout.q_block + 1 : step // layout.q_block]  # at each place that may be cut
        goals = work[-1] * torch.arange(1, degree, device="cpu") / degree
        cuts = (before - goals[:, None]).abs().argmin(1) * step
        return cls(layout, mask, (0, *cuts.tolist(), layout.tokens))

    def keys(self, receiver: int, sender: int) -> Tensor:
        """The positions of the sender's keys that some query of the receiver keeps."""
        block = self.layout.kv_block
        kept = self._part(receiver, sender).any(0).any(0).repeat_interleave(block)
        start, end = self.ends[sender : sender + 2]
        return start + kept[: end - start].nonzero()[:, 0]

    def hop(self, receiver: int, sender: int, heads: slice = slice(None)) -> Hop | None:
        """None if the receiver keeps none of the sender's keys. `heads` slices a per-head layout."""
        if not len(keys := self.keys(receiver, sender)):
            return None
        part, queries = self._part(receiver, sender), self.ends[receiver + 1] - self.ends[receiver]
        part = part[heads if len(part) > 1 else 0][..., part.any(0).any(0)]
        return Hop(keys, BlockLayout.from_dense(part, queries, self.layout.block_size, kv_tokens=len(keys)))

    def work(self) -> list[int]:
        """The blocks that each segment computes."""
        return [int(self.mask[:, self._blocks(ends, self.layout.q_block)].sum()) for ends in pairwise(self.ends)]

    def _part(self, receiver: int, sender: int) -> Tensor:
        rows = self._blocks(self.ends[receiver : receiver + 2], self.layout.q_block)
        return self.mask[:, rows, self._blocks(self.ends[sender : sender + 2], self.layout.kv_block)]

    @staticmethod
    def _blocks(ends: tuple[int, ...], block: int) -> slice:
        return slice(ends[0] // block, ceil_div(ends[1], block))

"""Ulysses sequence parallelism around any attention function (Jacobs et al., arXiv 2309.14509).

Between attention calls, each rank holds a slice of the video tokens and all of the text. For attention, an all-to-all
gives it all tokens of a slice of the heads. Slices may be uneven, so the ranks need not divide the tokens or heads.

The exchanges are differentiable, if every rank runs the backward pass. Each rank then gets the gradient of the sum of
all ranks' losses with respect to its own tensors, so that of a tensor which all ranks hold is spread over them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from radial_attn.errors import InputError
from radial_attn.ops.attention import needs_gradients
from radial_attn.parallel.peers import Peers

_Range = tuple[int, int]


@dataclass(frozen=True)
class Shards:
    """How the video tokens are sharded across the ranks of a process group. None is the default group."""

    sizes: tuple[int, ...]
    rank: int
    group: "dist.ProcessGroup | None" = None

    @classmethod
    def of(cls, video_tokens: int, group: "dist.ProcessGroup | None" = None) -> "Shards":
        return cls(tuple(deal(video_tokens, dist.get_world_size(group))), dist.get_rank(group), group)

    @property
    def start(self) -> int:
        return sum(self.sizes[: self.rank])

    @property
    def size(self) -> int:
        return self.sizes[self.rank]

    def peers(self, heads: int) -> Peers:
        """The ranks, each with the share of this many heads that `attend` deals it."""
        group = self.group or dist.group.WORLD
        assert group is not None
        return Peers(group.group_name, tuple(deal(heads, len(self.sizes))))

    def take(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """This rank's slice of a tensor that has all the video tokens along `dim`."""
        if tensor.shape[dim] != sum(self.sizes):
            raise InputError(f"expected {sum(self.sizes)} video tokens on axis {dim} of {list(tensor.shape)}")
        return tensor.narrow(dim, self.start, self.size)

    def gather(self, tensor: Tensor) -> Tensor:
        """`[batch, this rank's tokens, ...]` to `[batch, all video tokens, ...]`, on every rank."""
        mine = tensor.transpose(0, 1)
        joined = self._all_to_all([mine] * len(self.sizes), [size * mine[0].numel() for size in self.sizes])
        return joined.view(-1, *mine.shape[1:]).transpose(0, 1).contiguous()

    def attend(
        self,
        attention: Callable[[Tensor, Tensor, Tensor], Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cuts: Sequence[int] = (),
        on_every_rank: bool = False,
    ) -> Tensor:
        """Run `attention` as if on one device.

        All tensors are `[batch, tokens, heads, head_dim]`. Here the tokens are this rank's video tokens and then any
        text, which is the same on every rank. `attention` gets all video tokens, then the text, for some of the heads.

        With `cuts`, it gets only one of the segments into which they cut the video, and the text goes with the last.
        Each segment then has its own run of consecutive ranks, which share its heads.

        A rank that is dealt no head calls `attention` only with `on_every_rank`, as an exchange among `peers` needs.
        """
        if q.shape != k.shape or q.shape != v.shape or q.shape[1] < self.size:
            raise InputError(
                f"q, k and v must have one shape, with at least this rank's {self.size} tokens; "
                f"got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
            )
        if torch.compiler.is_dynamo_compiling() and needs_gradients(q, k, v):
            # Each rank's compiler would merge or move the exchanges of the backward pass in its own way.
            return _uncompiled(self.attend, attention, q, k, v, cuts, on_every_rank)
        segments, text = list(pairwise([0, *cuts, sum(self.sizes)])), q.shape[1] - self.size
        heads = deal(q.shape[2], len(self.sizes) // len(segments))
        q, k, v = (self._to_heads(tensor, heads, segments) for tensor in (q, k, v))
        # The sum of the empty tensors brings a rank with no head into the backward pass of all three exchanges.
        out = attention(q, k, v) if q.numel() or on_every_rank else q + k + v
        return self._to_tokens(out, heads, segments, text)

    def _to_heads(self, tensor: Tensor, heads: list[int], segments: list[_Range]) -> Tensor:
        batch, tokens, _, dim = tensor.shape
        segment, share = divmod(self.rank, len(heads))
        parts = tensor.transpose(0, 1).split(heads, dim=2)  # tokens first, so that the slices arrive already joined
        pieces = [self._overlaps(one)[self.rank] for one in segments]
        sent = [
            part[end - count : end] for count, end in zip(pieces, accumulate(pieces), strict=True) for part in parts
        ]
        arriving = self._overlaps(segments[segment])
        joined = self._all_to_all(sent, [count * batch * heads[share] * dim for count in arriving])
        joined = joined.view(sum(arriving), batch, heads[share], dim)
        if tokens > self.size and segment == len(segments) - 1:
            joined = torch.cat([joined, parts[share][self.size :]])
        return joined.transpose(0, 1)

    def _to_tokens(self, tensor: Tensor, heads: list[int], segments: list[_Range], text: int) -> Tensor:
        batch, tokens, _, dim = tensor.shape
        leaving = self._overlaps(segments[self.rank // len(heads)])
        *slices, own_text = tensor.split([*leaving, tokens - sum(leaving)], dim=1)
        sent = [torch.cat([part, own_text], dim=1) if own_text.shape[1] else part for part in slices]
        lengths = [self._overlaps(one)[self.rank] for one in segments]
        lengths[-1] += text
        shapes = [(batch, length, count, dim) for length in lengths for count in heads]
        counts = [batch * length * count * dim for _, length, count, _ in shapes]
        received = self._all_to_all(sent, counts).split(counts)
        parts = [part.view(shape) for part, shape in zip(received, shapes, strict=True)]
        rows = [torch.cat(parts[first : first + len(heads)], dim=2) for first in range(0, len(parts), len(heads))]
        return torch.cat(rows, dim=1) if len(rows) > 1 else rows[0]

    def _overlaps(self, segment: _Range) -> list[int]:
        """How many tokens of a segment each rank holds."""
        slices = pairwise([0, *accumulate(self.sizes)])
        return [max(0, min(end, segment[1]) - max(start, segment[0])) for start, end in slices]

    def _all_to_all(self, parts: list[Tensor], counts: list[int]) -> Tensor:
        """Send `parts[r]` to rank `r`, and return the `counts[r]` numbers from each rank `r`, end to end."""
        sizes = [part.numel() for part in parts]
        if needs_gradients(*parts):
            return _Exchange.apply(torch.cat([part.flatten() for part in parts]), sizes, counts, self.group)
        sent, start = parts[0].new_empty(sum(sizes)), 0
        for part in parts:
            sent[start : start + part.numel()].view(part.shape).copy_(part)
            start += part.numel()
        return _exchange(sent, sizes, counts, self.group)


@torch.compiler.disable
def _uncompiled(function: Callable[..., Tensor], *args: Any) -> Tensor:
    return function(*args)


def _exchange(sent: Tensor, sizes: list[int], counts: list[int], group: "dist.ProcessGroup | None") -> Tensor:
    received = sent.new_empty(sum(counts))
    dist.all_to_all_single(received, sent, counts, sizes, group=group)
    return received


class _Exchange(torch.autograd.Function):
    """`_exchange`, whose gradient is the same exchange in reverse."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, sizes: list[int], counts: list[int], group: Any) -> Tensor:
        ctx.reverse = counts, sizes, group
        return _exchange(sent, sizes, counts, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad.contiguous(), *ctx.reverse), None, None, None


def deal(count: int, ranks: int) -> list[int]:
    """Split `count` into one size for each rank, as evenly as possible."""
    return [count // ranks + (rank < count % ranks) for rank in range(ranks)]

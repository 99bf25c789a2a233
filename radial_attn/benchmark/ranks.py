"""What each rank of a parallel attention call does, timed in turn on one device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from radial_attn.backends.machine import default_device, default_dtype
from radial_attn.benchmark.timing import interleaved_medians
from radial_attn.layout import BlockLayout
from radial_attn.parallel.ring import Turn, attend_in_turns, check_ring_degree, schedule_of
from radial_attn.parallel.ulysses import Shards, deal

_HEAD_DIM = 128


@dataclass(frozen=True)
class RankCosts:
    """The costs of one attention call, with no time on a link.

    Attributes:
        attention_ms: For each segment, its kernels, its merges and the packing of the keys that it sends.
        trade_ms: Trading one rank's tokens for heads and back, through the process group to itself.
        traded_bytes: What a rank sends to others in that trade.
        ring_bytes: The most keys and values that a rank receives from other segments.
    """

    attention_ms: list[float]
    trade_ms: float
    traded_bytes: int
    ring_bytes: int


def time_ranks(
    layout: BlockLayout, video_tokens: int, heads: int, ranks: int, ring_degree: int, seconds: float = 0.2
) -> RankCosts:
    """Time the first rank of each segment, which has the most heads, for about `seconds` each.

    torch.distributed must be running, with a world size of one.

    Raises:
        InputError: `ring_degree` does not divide `ranks`.
    """
    device, width = default_device(), ranks // check_ring_degree(ring_degree, ranks)
    noise = partial(torch.randn, device=device, dtype=default_dtype(device))
    sizes, own_heads = tuple(deal(video_tokens, ranks)), deal(heads, width)[0]

    def median(call: Callable[[], object]) -> float:
        call()  # compiles and plans
        return interleaved_medians({"call": call}, device, seconds)["call"]

    times, received = [], []
    for segment in range(ring_degree):
        schedule = schedule_of(layout, sizes, segment * width, ring_degree, heads, device)
        start, end = (0, *schedule.cuts, layout.tokens)[segment : segment + 2]
        counts = [len(turn.hop.keys) for turn in schedule.turns[1:] if turn.hop is not None]
        arrivals = {count: noise(2, 1, count, own_heads, _HEAD_DIM) for count in counts}
        tensors = noise(3, 1, end - start, own_heads, _HEAD_DIM)
        turns = partial(attend_in_turns, schedule, partial(_pack_only, arrivals), None, _HEAD_DIM**-0.5, "auto")
        times.append(median(partial(turns, *tensors)))
        received.append(sum(arrivals[count].nbytes for count in counts))

    q, k, v = noise(3, 1, sizes[0], heads, _HEAD_DIM)
    trade_ms = median(partial(Shards.of(sizes[0]).attend, lambda q, k, v: q, q, k, v))
    return RankCosts(times, trade_ms, 4 * q.nbytes * (ranks - 1) // ranks, max(received))


def _pack_only(arrivals: dict[int, Tensor], turn: Turn, both: Tensor) -> tuple[Tensor, list[Any]]:
    """A turn's transfers without the link: what would leave is gathered, and noise stands for what would arrive."""
    leaving = both.index_select(2, turn.sent)
    return leaving if turn.hop is None else arrivals[len(turn.hop.keys)], []

"""Ring attention (Liu et al., arXiv 2310.01889) over a block layout, with Ulysses across the rings.

Each rank takes one segment of the sequence for some of the heads. In turn `t` it attends to the keys of the segment `t`
places before its own, while those of the next turn arrive. They come straight from the rank that holds them, and not
round the ring, so that no rank receives a block that its own rows skip.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from radial_attn.errors import InputError, whole_number
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.ops.attention import check_call, needs_gradients, sparse_attention
from radial_attn.parallel.ring_plan import Hop, RingPlan
from radial_attn.parallel.ulysses import Shards, deal


def check_ring_degree(degree: int, ranks: int) -> int:
    degree = whole_number("ring_degree", degree)
    if ranks % degree:
        raise InputError(
            f"a ring degree of {degree} does not divide the number of processes, which is {ranks}; choose one that "
            "does, or start more with torchrun --nproc-per-node"
        )
    return degree


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout,
    shards: Shards,
    degree: int,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """`sparse_attention` on a sequence that is sharded across several ranks, all of which must call it.

    Args:
        q: `[batch, tokens, heads, head_dim]`: this rank's video tokens and then any text, which all ranks have.
        k: Shaped like `q`, and likewise `v`.
        layout: That of the whole sequence.
        shards: How the video tokens are sharded.
        degree: The number of segments. It divides the ranks, and those of one segment share its heads.
        kv_lengths: As for `sparse_attention`, counted in the whole sequence; and likewise `scale` and `backend`.

    Returns:
        A tensor shaped like `q`.

    Raises:
        InputError: The tensors do not fit the layout or need gradients, or `degree` does not divide the ranks.
        BackendError: The named backend cannot run here, or gives no log-sum-exp.

    Example:
        >>> shards = Shards.of(layout.tokens)  # in a script that torchrun starts  # doctest: +SKIP
        >>> out = ring_attention(*map(shards.take, (q, k, v)), layout, shards, degree=2)  # doctest: +SKIP
    """
    scale, degree = check_call(q, k, v, kv_lengths, scale), check_ring_degree(degree, len(shards.sizes))
    if needs_gradients(q, k, v):
        raise InputError("ring_attention has no gradients; use Shards.attend, or call it under torch.no_grad()")
    tokens, heads = sum(shards.sizes) + q.shape[1] - shards.size, q.shape[2]
    if (layout.q_tokens, layout.kv_tokens) != (tokens, tokens) or layout.heads not in (None, 1, heads):
        raise InputError(f"the ranks hold {tokens} tokens of {heads} heads, and {layout!r} does not fit them")
    schedule = schedule_of(layout, shards.sizes, shards.rank, degree, heads, q.device)
    attend = partial(attend_in_turns, schedule, partial(_start, shards.group), kv_lengths, scale, backend)
    return shards.attend(attend, q, k, v, schedule.cuts)


class Turn(NamedTuple):
    """What one rank does in one turn. Ranks are numbered in their group, and `sent` counts within its segment."""

    hop: Hop | None
    source: int
    sent: Tensor
    target: int


@dataclass(frozen=True)
class Schedule:
    cuts: tuple[int, ...]
    turns: list[Turn]


@lru_cache(maxsize=4)  # the dense and the sparse layout of two sizes
def schedule_of(
    layout: BlockLayout, sizes: tuple[int, ...], rank: int, degree: int, heads: int, device: torch.device
) -> Schedule:
    plan, width = RingPlan.of(layout, sum(sizes), degree), len(sizes) // degree
    own, share = divmod(rank, width)
    counts, turns = deal(heads, width), []
    own_heads = slice(sum(counts[:share]), sum(counts[: share + 1]))
    for turn in range(degree if counts[share] else 0):
        sender, receiver = (own - turn) % degree, (own + turn) % degree
        hop, sent = plan.hop(own, sender, own_heads), plan.keys(receiver, own) - plan.ends[own]
        hop = hop and hop._replace(keys=hop.keys.to(device))
        turns.append(Turn(hop, sender * width + share, sent.to(device), receiver * width + share))
    return Schedule(plan.ends[1:-1], turns)


def attend_in_turns(
    schedule: Schedule,
    start: Callable[[Turn, Tensor], tuple[Tensor, list["dist.Work"]]],
    kv_lengths: Tensor | None,
    scale: float,
    backend: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> Tensor:
    """The tensors are one segment's. `start` begins a turn's transfers, as `_start` does."""
    out = torch.zeros(q.shape, dtype=torch.promote_types(q.dtype, torch.float32), device=q.device)
    lse, both = torch.full_like(out[..., :1], -torch.inf), torch.stack([k, v])
    arrived = both[:, :, schedule.turns[0].sent]
    for turn, following in zip(schedule.turns, [*schedule.turns[1:], None], strict=True):
        arriving, transfers = (arrived, []) if following is None else start(following, both)
        if turn.hop is not None:
            lengths = None if kv_lengths is None else torch.searchsorted(turn.hop.keys, kv_lengths.long())
            part, part_lse = sparse_attention(
                q, arrived[0], arrived[1], turn.hop.layout, lengths, scale, backend, return_lse=True
            )
            part_lse = part_lse.transpose(1, 2)[..., None]
            # The part's share of the weight so far. It is 0 for a query that has yet to see any key.
            out.lerp_(part.to(out.dtype), (part_lse - lse).sigmoid().masked_fill(part_lse.isneginf(), 0))
            lse = torch.logaddexp(lse, part_lse)
        for transfer in transfers:
            transfer.wait()
        arrived = arriving
    return out.to(q.dtype)


def _start(group: "dist.ProcessGroup | None", turn: Turn, both: Tensor) -> tuple[Tensor, list["dist.Work"]]:
    """Start a turn's transfers of `[2, batch, tokens, heads, head_dim]`, and return the buffer that they will fill."""
    count = 0 if turn.hop is None else len(turn.hop.keys)
    arriving, leaving = both.new_empty((*both.shape[:2], count, *both.shape[3:])), both.index_select(2, turn.sent)
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    wanted = (dist.irecv, arriving, turn.source), (dist.isend, leaving, turn.target)
    operations = [dist.P2POp(way, tensor, ranks[peer], group) for way, tensor, peer in wanted if tensor.numel()]
    return arriving, dist.batch_isend_irecv(operations) if operations else []

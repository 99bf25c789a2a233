"""Predict how an attention call scales over many GPUs, by timing each rank's work on one GPU.

Ulysses runs within a node, and ring attention across nodes. A call costs Ulysses' all-to-all ("trade"), plus the
longer of the busiest rank's attention and the ring's transfers. The default video is HunyuanVideo's at 720x1280x513.
This benchmark uses the package's internals.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import radial_attn
from radial_attn.backends.machine import default_device, default_dtype
from radial_attn.benchmark import time_call
from radial_attn.benchmark.timing import interleaved_medians
from radial_attn.parallel.ring import Turn, attend_in_turns, check_ring_degree, schedule_of
from radial_attn.parallel.ulysses import Shards, deal

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--frames", type=int, default=129, help="The number of latent frames.")
parser.add_argument("--tokens-per-frame", type=int, default=3600)
parser.add_argument("--text-tokens", type=int, default=256)
parser.add_argument("--heads", type=int, default=24)
parser.add_argument("--pattern", default="hunyuan")
parser.add_argument("--gpus", type=int, nargs="+", default=[8, 16, 32, 64])
parser.add_argument("--node", type=int, default=8, help="The number of GPUs in a node.")
parser.add_argument("--within", type=float, default=300, help="A GPU's link within its node, in GB/s.")
parser.add_argument("--across", type=float, default=50, help="A GPU's link to other nodes, in GB/s.")
given = parser.parse_args()

HEAD_DIM, device = 128, default_device()
noise = partial(torch.randn, device=device, dtype=default_dtype(device))
layout = radial_attn.radial_layout(given.frames, given.tokens_per_frame, given.text_tokens, given.pattern)


def median_ms(call: Callable[[], object]) -> float:
    call()  # compiles kernels and builds plans
    return interleaved_medians({"call": call}, device, 0.2)["call"]


def time_segment(sizes: tuple[int, ...], degree: int, segment: int) -> tuple[float, int]:
    """The milliseconds and the bytes received for one ring segment's first rank, which has the most heads."""
    width = len(sizes) // degree
    schedule = schedule_of(layout, sizes, segment * width, degree, given.heads, device)
    start, end = (0, *schedule.cuts, layout.tokens)[segment : segment + 2]
    heads, counts = deal(given.heads, width)[0], [len(turn.hop.keys) for turn in schedule.turns[1:] if turn.hop]
    arrivals = {count: noise(2, 1, count, heads, HEAD_DIM) for count in counts}

    def transfer(turn: Turn, keys_and_values: torch.Tensor) -> tuple[torch.Tensor, list[Any]]:
        """Gather what would be sent, and return noise in place of what would be received."""
        sent = keys_and_values.index_select(2, turn.sent)
        return sent if turn.hop is None else arrivals[len(turn.hop.keys)], []

    q, k, v = noise(3, 1, end - start, heads, HEAD_DIM)
    ms = median_ms(partial(attend_in_turns, schedule, transfer, None, HEAD_DIM**-0.5, "auto", q, k, v))
    return ms, sum(arrivals[count].nbytes for count in counts)


def time_all_to_all(tokens: int, gpus: int) -> float:
    """The milliseconds to pack and unpack one rank's Q, K, V and output, plus their calculated time on the link."""
    q, k, v = noise(3, 1, tokens, given.heads, HEAD_DIM)
    packing = median_ms(partial(Shards.of(tokens).attend, lambda q, k, v: q, q, k, v))
    return packing + 4 * q.nbytes * (gpus - 1) // gpus / given.within / 1e6


q, k, v = noise(3, 1, layout.tokens, given.heads, HEAD_DIM)
alone = [time_call(partial(radial_attn.sparse_attention, q, k, v, layout), device) for _ in range(3)][-1]

print("GPUs  ring  busiest ms  over mean  trade ms  ring MB  call ms  speed-up")
print(f"{1:4} {1:5} {alone:11.1f}")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
for gpus in given.gpus:
    degree = check_ring_degree(max(1, gpus // given.node), gpus)
    sizes = tuple(deal(given.frames * given.tokens_per_frame, gpus))
    times, received = zip(*(time_segment(sizes, degree, segment) for segment in range(degree)), strict=True)
    busiest, mean, ring_mb = max(times), sum(times) / degree, max(received) / 1e6
    trade = time_all_to_all(sizes[0], gpus)
    call = trade + max(busiest, ring_mb / given.across)
    print(
        f"{gpus:4} {degree:5} {busiest:11.1f} {busiest / mean:10.2f} {trade:9.1f} {ring_mb:8.1f} "
        f"{call:8.1f} {alone / call:8.1f}x"
    )
dist.destroy_process_group()

"""Calculate how an attention call would scale over many GPUs, from their shares timed on one.

Ulysses runs within a node, and ring attention across nodes. A call takes the trade of tokens for heads, and then the
longer of the busiest rank's attention and its ring's transfers. By default the video is HunyuanVideo's 720x1280x513.
"""

import argparse
from functools import partial

import torch
import torch.distributed as dist

import radial_attn
from radial_attn.benchmark import time_call, time_ranks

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

device, dtype = (torch.device("cuda"), torch.bfloat16) if torch.cuda.is_available() else (torch.device("cpu"), None)
layout = radial_attn.radial_layout(given.frames, given.tokens_per_frame, given.text_tokens, given.pattern)
q, k, v = torch.randn(3, 1, layout.tokens, given.heads, 128, device=device, dtype=dtype)
alone = [time_call(partial(radial_attn.sparse_attention, q, k, v, layout), device) for _ in range(3)][-1]

print("GPUs  ring  busiest ms  over mean  trade ms  ring MB  call ms  speed-up")
print(f"{1:4} {1:5} {alone:11.1f}")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
for gpus in given.gpus:
    degree = max(1, gpus // given.node)
    costs = time_ranks(layout, given.frames * given.tokens_per_frame, given.heads, gpus, degree)
    busiest, mean = max(costs.attention_ms), sum(costs.attention_ms) / degree
    trade = costs.trade_ms + costs.traded_bytes / given.within / 1e6
    call = trade + max(busiest, costs.ring_bytes / given.across / 1e6)
    print(
        f"{gpus:4} {degree:5} {busiest:11.1f} {busiest / mean:10.2f} {trade:9.1f} {costs.ring_bytes / 1e6:8.1f} "
        f"{call:8.1f} {alone / call:8.1f}x"
    )
dist.destroy_process_group()

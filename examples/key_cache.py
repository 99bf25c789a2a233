"""Time one autoregressive chunk as its KV cache grows: python examples/key_cache.py [FRAMES ...]

The newest frames' queries attend a cache of keys, which is read in place from a larger buffer. Each row gives the
share of blocks that the radial mask keeps, and the median milliseconds of dense and of radial attention.
"""

import argparse
import statistics
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import radial_attn
from radial_attn.benchmark import time_call

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("frames", nargs="*", type=int, default=[30, 60, 120, 240], help="Lengths of the history.")
parser.add_argument("--new-frames", type=int, default=3)
parser.add_argument("--tokens-per-frame", type=int, default=1560)
parser.add_argument("--heads", type=int, default=12)
parser.add_argument("--calls", type=int, default=50, help="How many calls a median is taken over.")
given = parser.parse_args()

device, dtype = (torch.device("cuda"), torch.bfloat16) if torch.cuda.is_available() else (torch.device("cpu"), None)
frame = given.tokens_per_frame
q = torch.randn(1, given.new_frames * frame, given.heads, 128, device=device, dtype=dtype)
cache = torch.randn(1, max(given.frames) * frame, 2, given.heads, 128, device=device, dtype=dtype)

print("frames  density  dense ms  radial ms  speed-up")
for frames in given.frames:
    layout = radial_attn.radial_layout(frames, frame, query_frames=given.new_frames)
    k, v = cache[:, : frames * frame].unbind(2)
    calls = (
        partial(scaled_dot_product_attention, *(t.transpose(1, 2) for t in (q, k, v))),
        partial(radial_attn.sparse_attention, q, k, v, layout),
    )
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        rounds = [[time_call(call, device) for call in calls] for _ in range(1 + given.calls)]
    dense, radial = map(statistics.median, zip(*rounds[1:], strict=True))  # the first round plans and compiles
    print(f"{frames:6} {layout.density:8.3f} {dense:9.2f} {radial:10.2f} {dense / radial:8.2f}x")

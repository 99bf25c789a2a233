"""`Tables`: what the probes' kernels read that depends on a call's sizes alone. It is made and uploaded once."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.backends.machine import upload
from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import pad_head_dim
from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.method import BLOCK, LEVELS
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.tolerance import options
from radial_attn.ops.plan_cache import cached_plan


class Tables(NamedTuple):
    """Without a grid, the radial ones are placeholders that no kernel follows."""

    no_head: Tensor  # int32 [heads] of zeros
    every_head: Tensor  # and of ones
    densities: Tensor  # int32 [levels], in fixed point
    log_gains: Tensor
    sketch: Tensor  # [padded dim, tiles of probes * SKETCH]
    own_orders: Tensor  # int32 [2, places]: the orders of the queries and the keys that leave the video as it is
    radial_levels: Tensor  # as in `Decision`, and likewise `radial_starts`
    radial_starts: Tensor
    radial_costs: Tensor  # int32 [levels]


def tables_of(rule: AdaptiveRule, q: Tensor, k: Tensor) -> Tables:
    on_host = _on_host(rule, q.shape[1], k.shape[1], q.shape[2], pad_head_dim(q.shape[3]), q.dtype)
    return cached_plan(
        on_host.densities, q.device, q.device, lambda: Tables(*(upload(x.clone(), q.device) for x in on_host))
    )


@functools.lru_cache(maxsize=64)
def _on_host(
    rule: AdaptiveRule, q_tokens: int, kv_tokens: int, heads: int, padded_dim: int, dtype: torch.dtype
) -> Tables:
    with torch.device("cpu"), torch.inference_mode(False):
        densities = torch.tensor([level.fixed_density for level in options.sorted_levels(rule)[0]], dtype=torch.int32)
        flags = torch.zeros(heads, dtype=torch.int32), torch.ones(heads, dtype=torch.int32)
        shared = *flags, densities, torch.tensor(method.LOG_GAINS, dtype=torch.float32), _sketch(padded_dim).to(dtype)
        levels = options.radial_levels(rule, q_tokens, kv_tokens)
        if levels is None:
            some_levels, some_numbers = torch.zeros(1, dtype=torch.int8), torch.zeros(LEVELS, dtype=torch.int32)
            return Tables(*shared, some_numbers, some_levels, some_numbers, some_numbers)
        place = torch.arange(ceil_div(max(q_tokens, kv_tokens), BLOCK) * BLOCK, dtype=torch.int32)
        ends = [rule.blocks(tokens) * BLOCK + rule.leading for tokens in (q_tokens, kv_tokens)]
        orders = torch.stack([torch.cat([place[:end].roll(-rule.leading), place[end:]]) for end in ends])
        kept = torch.stack([(levels <= level).sum(1) for level in range(LEVELS)])
        starts = F.pad(kept.cumsum(1), (1, 0)).int()
        return Tables(*shared, orders, levels, starts, starts[:, -1].contiguous())


def _sketch(padded_dim: int) -> Tensor:
    """Columns of a Hadamard matrix with random signs on its rows. They are orthogonal, and weigh all channels alike."""
    matrix, width = torch.ones(1, 1), method.PROBES // method.PROBE_TILE * method.SKETCH
    while len(matrix) < max(padded_dim, width):
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    signs = torch.randint(2, (padded_dim, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return matrix[:padded_dim, :width] * signs / method.SKETCH  # small enough that float16 does not overflow

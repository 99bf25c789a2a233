"""Our plain Triton kernel, for every NVIDIA GPU from sm80 on, and for the CPU under TRITON_INTERPRET=1."""

import os

import torch
from torch import Tensor

from radial_attn.backends.base import Gradients, Outcome, Problem
from radial_attn.backends.machine import arch_of, why_not_ampere, why_not_half
from radial_attn.backends.tiled import TiledBackend
from radial_attn.kernels.launch import Pools, Tiles


class Portable(TiledBackend):
    name = "triton"
    smallest_tile = 32
    largest_tile = (128, 64)
    largest_backward_tiles = ((64, 64), (64, 64))
    max_density = 0.7

    def why_not_device(self, problem: Problem) -> str | None:
        if problem.device.type != "cpu" or os.environ.get("TRITON_INTERPRET") != "1":
            return why_not_ampere(problem.device) or why_not_half(problem)
        if problem.dtype in (torch.float16, torch.float32):  # float32 takes bfloat16's path through the kernel
            return None
        return f"Triton's interpreter runs it in float16 and float32, not {problem.dtype}"

    def forward(
        self, plan: Tiles, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        from radial_attn.kernels import portable

        return portable.attention(q, k, v, plan, kv_lengths, scale, self.int8, arch_of(q.device))

    def forward_with_pools(
        self, plan: Tiles, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float, pools: Pools
    ) -> tuple[Tensor, Tensor]:
        from radial_attn.kernels import far_field

        result = self.forward(plan, q, k, v, kv_lengths, scale)
        far_field.extend(q, pools, *result, scale, arch_of(q.device))
        return result

    def backward(
        self,
        plan: tuple[Tiles, Tiles],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        outcome: Outcome,
    ) -> Gradients:
        from radial_attn.kernels import portable_backward, softmax_terms

        terms = softmax_terms.compute(*outcome, scale)
        return portable_backward.gradients(
            q, k, v, outcome.out_grad, terms, *plan, kv_lengths, scale, arch_of(q.device)
        )

"""Our plain Triton kernel, for every NVIDIA GPU from sm80 on, and for the CPU under TRITON_INTERPRET=1."""

import os

import torch
from torch import Tensor

from radial_attn.backends.base import Feature, Gradients, Outcome, Problem
from radial_attn.backends.machine import arch_of, why_not_ampere, why_not_half
from radial_attn.backends.tiled import TiledBackend
from radial_attn.backends.tuning import build_for
from radial_attn.kernels.common.launch import Pools, Reordering, Tiles
from radial_attn.kernels.configs import TileConfig, portable_config

# Older releases of Triton crash as they compile these for the matrix units of data-centre Blackwell.
_OLDEST_ON_SM100 = {Feature.GRADIENTS: (3, 5), Feature.ADAPTIVE: (3, 6)}


class Portable(TiledBackend):
    name = "triton"
    rank = 20
    min_tokens = 12_000  # at 9,360 it gains little or nothing
    max_density = 0.7

    def config(self, device: torch.device) -> TileConfig:
        return portable_config(arch_of(device))

    def oldest_triton(self, problem: Problem) -> tuple[int, int]:
        needs = problem.needs if 100 <= arch_of(problem.device) < 120 else frozenset()
        return max([(3, 4), *(release for feature, release in _OLDEST_ON_SM100.items() if feature in needs)])

    def why_not_device(self, problem: Problem) -> str | None:
        if problem.device.type != "cpu" or os.environ.get("TRITON_INTERPRET") != "1":
            return why_not_ampere(problem.device) or why_not_half(problem)
        if problem.dtype in (torch.float16, torch.float32):  # float32 takes bfloat16's path through the kernel
            return None
        return f"Triton's interpreter runs it in float16 and float32, not {problem.dtype}"

    def forward(
        self, plan: Tiles, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        return self._attend(plan, q, k, v, kv_lengths, scale)

    def _attend(
        self,
        tiles: Tiles,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        reordering: Reordering | None = None,
    ) -> tuple[Tensor, Tensor]:
        from radial_attn.kernels.portable.forward import attention

        arch = arch_of(q.device)
        build = build_for(q, tiles, self.int8, arch)
        return attention(q, k, v, tiles, kv_lengths, scale, self.int8, arch, build, reordering)

    def forward_with_pools(
        self, plan: Tiles, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float, pools: Pools
    ) -> tuple[Tensor, Tensor]:
        from radial_attn.kernels.portable import far_field

        result = self.forward(plan, q, k, v, kv_lengths, scale)
        far_field.extend(q, pools, *result, scale, arch_of(q.device))
        return result

    def forward_reordered(
        self,
        tiles: Tiles,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor,
        scale: float,
        pools: Pools,
        reordering: Reordering,
    ) -> None:
        from radial_attn.kernels.portable import far_field

        result = self._attend(tiles, q, k, v, kv_lengths, scale, reordering)
        far_field.extend(q, pools, *result, scale, arch_of(q.device), reordering)

    def backward(
        self,
        plan: tuple[Tiles, ...],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        outcome: Outcome,
    ) -> Gradients:
        from radial_attn.kernels.portable import softmax_terms
        from radial_attn.kernels.portable.backward import gradients

        terms = softmax_terms.compute(*outcome, scale)
        by_query, by_key = plan
        return gradients(q, k, v, outcome.out_grad, terms, by_query, by_key, kv_lengths, scale, arch_of(q.device))


BACKEND = Portable()

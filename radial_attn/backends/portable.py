"""Our plain Triton kernel, for every NVIDIA GPU from sm80 on, and for the CPU under TRITON_INTERPRET=1."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from radial_attn.backends.base import Feature, Gradients, Problem
from radial_attn.backends.machine import arch_of, why_not_ampere, why_not_half
from radial_attn.backends.tiled import TiledBackend
from radial_attn.backends.tuning import build_for
from radial_attn.kernels.common.launch import Reordering, Summaries, Tiles
from radial_attn.kernels.configs import INT8_TILE, TileConfig, portable_config

# Older releases of Triton crash as they compile these for the matrix units of data-centre Blackwell.
_OLDEST_ON_SM100 = {Feature.GRADIENTS: (3, 5), Feature.ADAPTIVE: (3, 6)}


class Portable(TiledBackend):
    name = "triton"
    rank = 20
    min_tokens = 12_000  # at 9,360 it gains little or nothing
    max_density = 0.7

    def config(self, device: torch.device) -> TileConfig:
        config = portable_config(arch_of(device))
        return config._replace(forward=INT8_TILE) if self.int8 else config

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
        self,
        plan: Tiles,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        summaries: Summaries | None = None,
        reordering: Reordering | None = None,
    ) -> tuple[Tensor, Tensor]:
        from radial_attn.kernels.portable.forward import attention

        arch = arch_of(q.device)
        build = build_for(q, plan, self.int8, arch)
        out, lse = attention(q, k, v, plan, kv_lengths, scale, self.int8, arch, build, reordering)
        if summaries is not None:
            from radial_attn.kernels.portable import summary_pass

            summary_pass.extend(q, summaries, out, lse, plan.order, scale, arch, reordering)
        return out, lse

    def backward_launcher(self, device: torch.device) -> Callable[..., Gradients]:
        from radial_attn.kernels.portable.backward import gradients

        return partial(gradients, arch=arch_of(device))


BACKEND = Portable()

"""Our warp-specialised kernel, for H100 and H200."""

from collections.abc import Callable

import torch
from torch import Tensor

from radial_attn.backends.base import Feature, Gradients, Problem
from radial_attn.backends.machine import arch_of, why_not_half
from radial_attn.backends.tiled import TiledBackend
from radial_attn.kernels.common.launch import Reordering, Summaries, Tiles
from radial_attn.kernels.configs import SM90, TileConfig


class Hopper(TiledBackend):
    name = "hopper"
    runs_dense_steps = True
    rank = 10
    min_tokens = 8192
    max_density = 0.9

    def config(self, device: torch.device) -> TileConfig:
        return SM90

    def oldest_triton(self, problem: Problem) -> tuple[int, int]:
        return 3, 6  # older ones lack parts of Gluon

    def tried_needs(self, problem: Problem) -> frozenset[Feature]:
        """Dense layers run in 16 bits, so adaptive attention would never launch the plain kernel in 8."""
        return problem.needs & {Feature.ADAPTIVE} if self.int8 else frozenset()

    def why_not_device(self, problem: Problem) -> str | None:
        arch = arch_of(problem.device)
        if arch == 90:
            return why_not_half(problem)
        return f"it needs an NVIDIA Hopper GPU (sm90), not {f'sm{arch}' if arch else f'{problem.device.type!r}'}"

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
        from radial_attn.kernels.sm90.forward import attention

        return attention(q, k, v, plan, kv_lengths, scale, self.int8, summaries, reordering)

    def backward_launcher(self, device: torch.device) -> Callable[..., Gradients]:
        from radial_attn.kernels.sm90.backward import gradients

        return gradients


BACKEND = Hopper()

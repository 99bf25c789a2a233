"""Our warp-specialised kernel, for H100 and H200."""

from torch import Tensor

from radial_attn.backends.base import Gradients, Outcome, Problem
from radial_attn.backends.machine import arch_of, why_not_half
from radial_attn.backends.tiled import TiledBackend
from radial_attn.kernels.launch import Pools, Tiles


class Hopper(TiledBackend):
    name = "hopper"
    runs_dense_steps = True
    smallest_tile = 64
    largest_tile = (128, 128)
    largest_backward_tiles = ((128, 128), (128, 64))
    max_density = 0.9

    def why_not_device(self, problem: Problem) -> str | None:
        arch = arch_of(problem.device)
        if arch == 90:
            return why_not_half(problem)
        return f"it needs an NVIDIA Hopper GPU (sm90), not {f'sm{arch}' if arch else f'{problem.device.type!r}'}"

    def forward(
        self, plan: Tiles, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        from radial_attn.kernels import hopper

        return hopper.attention(q, k, v, plan, kv_lengths, scale, self.int8)

    def forward_with_pools(
        self, plan: Tiles, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float, pools: Pools
    ) -> tuple[Tensor, Tensor]:
        from radial_attn.kernels import hopper

        return hopper.attention(q, k, v, plan, kv_lengths, scale, self.int8, pools)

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
        from radial_attn.kernels import hopper_backward, softmax_terms

        terms = softmax_terms.compute(*outcome, scale)
        return hopper_backward.gradients(q, k, v, outcome.out_grad, terms, *plan, kv_lengths, scale)

"""The baseline of the benchmarks."""

import functools

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def dense_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """torch's fastest dense attention: cuDNN where it runs."""
    _settle_default_order(q.device)
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(order, set_priority=True):
        out = torch.nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale=scale
        )
    return out.transpose(1, 2)


@functools.cache
def _settle_default_order(device: torch.device) -> None:
    """torch ranks its kernels at its first attention call. `sdpa_kernel` would undo that ranking if it came inside."""
    x = torch.zeros(1, 1, 8, 64, device=device, dtype=torch.float16)
    torch.nn.functional.scaled_dot_product_attention(x, x, x)

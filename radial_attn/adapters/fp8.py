"""fp8 linears, as `radial_attn.quantize_linears(model, "fp8")` gives them."""

import torch
from torch import nn

from radial_attn.adapters.linears import api


def quantize_linears(model: nn.Module, device: torch.device | None = None) -> None:
    api.quantize_linears(model, "fp8", device=device)

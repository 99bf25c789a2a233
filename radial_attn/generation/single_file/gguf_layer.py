"""A linear layer on GGUF's blocks, which diffusers' functions unpack for each forward. Importing it needs `gguf`.

diffusers' own layer holds a subclass of tensor. torch.compile cannot trace that under the patch's function mode, and
sequential offloading loses its type.
"""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.quantizers.gguf.utils import dequantize_functions
from gguf import GGML_QUANT_SIZES
from torch import Tensor, nn


class GGUFLinear(nn.Linear):
    def __init__(self, layer: nn.Linear, blocks: Any) -> None:
        """Takes the place of `layer`, with its bias still empty. `blocks` is diffusers' `GGUFParameter`."""
        super().__init__(layer.in_features, layer.out_features, layer.bias is not None, torch.device("meta"))
        self.weight = nn.Parameter(blocks.as_tensor(), requires_grad=False)
        self.unpack = dequantize_functions[blocks.quant_type]
        self.block_values, self.block_bytes = GGML_QUANT_SIZES[blocks.quant_type]

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.unpack(self.weight.reshape(-1, self.block_bytes), self.block_values, self.block_bytes)
        return F.linear(inputs, weight.reshape(self.out_features, self.in_features).to(inputs.dtype), self.bias)

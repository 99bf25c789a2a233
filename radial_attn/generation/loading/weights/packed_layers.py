"""Linear layers whose weights stay as a file has them: in one of ComfyUI's formats, or in GGUF's blocks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from radial_attn.adapters.linears.layer import QuantizedLinear
from radial_attn.generation.loading.weights.weight import Weight


class GGUFLinear(nn.Linear):
    """A GGUF layer with a plain tensor as its weight. diffusers' own layer uses a tensor subclass.

    torch.compile cannot trace that subclass under our `TorchFunctionMode`, and sequential offloading loses its type.
    """

    def __init__(self, layer: nn.Linear, weight: Weight) -> None:
        from diffusers.quantizers.gguf.utils import dequantize_functions
        from gguf import GGML_QUANT_SIZES

        super().__init__(layer.in_features, layer.out_features, layer.bias is not None, torch.device("meta"))
        self.weight = nn.Parameter(weight.stored, requires_grad=False)
        self.unpack = dequantize_functions[weight.gguf_type]
        self.block_values, self.block_bytes = GGML_QUANT_SIZES[weight.gguf_type]

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.unpack(self.weight.reshape(-1, self.block_bytes), self.block_values, self.block_bytes)
        return F.linear(inputs, weight.reshape(self.out_features, self.in_features).to(inputs.dtype), self.bias)


def packed_linear(layer: nn.Linear, weight: Weight) -> nn.Linear:
    """The quantised replacement for a layer, with that layer's bias."""
    weight = weight.gathered()
    if weight.packed is None:
        return GGUFLinear(layer, weight)
    return QuantizedLinear(weight.packed, layer.bias, weight.is_full_precision)

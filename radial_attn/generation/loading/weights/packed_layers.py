"""Linear layers whose weights stay in fp8 or in GGUF's blocks, and are unpacked for each forward."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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


def packed_linear(layer: nn.Linear, weight: Weight, dtype: torch.dtype) -> nn.Linear:
    """The quantised replacement for a layer on the meta device. The caller loads its bias."""
    weight = weight.gathered()
    if weight.packing == "GGUF":
        return GGUFLinear(layer, weight)
    from torchao.quantization import Float8Tensor

    scale = torch.ones(layer.out_features, 1) if weight.scale is None else weight.scale.contiguous()
    packed = Float8Tensor(weight.stored, scale, block_size=[1, layer.in_features], dtype=dtype)
    layer.weight = nn.Parameter(packed, requires_grad=False)
    return layer

"""`QuantizedLinear`: a linear layer with a `Packed` weight."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from radial_attn.adapters.linears.formats import Packed
from radial_attn.adapters.linears.products import has_product, product
from radial_attn.errors import InputError


class QuantizedLinear(nn.Linear):
    """Its tensors are plain integer parameters, so every kind of offloading moves them and `.to(dtype)` rounds none.

    `weight` is flat. Code that takes it for a matrix of numbers, as merging a LoRA does, then fails at once and
    does not silently compute with its bytes.

    Attributes:
        is_full_precision: Whether it is meant to be unpacked and multiplied in the inputs' dtype on every device.
        quantizes_inputs: Whether it multiplies in its own format. Otherwise it is unpacked for each call.
        compute_dtype: The dtype that PEFT gives a new LoRA. Without one, a LoRA may stay in float32, which is slow.
    """

    compute_dtype: torch.dtype | None = None

    def __init__(self, weight: Packed, bias: Any, is_full_precision: bool = False) -> None:
        rows, columns = weight.shape
        super().__init__(columns, rows, bias is not None, torch.device("meta"))
        self.format, self.group, self.bias = weight.format, weight.group, bias
        self.is_full_precision = is_full_precision or not has_product(weight.format, rows, columns)
        self.quantizes_inputs = False
        self.weight = nn.Parameter(weight.values.view(torch.int8).flatten(), requires_grad=False)
        self.scale_bits = _bits(weight.scale, torch.int32)
        self.block_scale_bits = _bits(weight.block_scales, torch.uint8)
        self.column_scale_bits = _bits(weight.column_scale, torch.int32)

    @property
    def packed(self) -> Packed:
        assert self.scale_bits is not None
        scale = self.scale_bits.view(torch.float32)
        column_scale = None if self.column_scale_bits is None else self.column_scale_bits.view(torch.float32)
        values = self.weight.view(self.out_features, -1)
        return Packed(self.format, values, scale, self.block_scale_bits, column_scale, self.group)

    def forward(self, inputs: Tensor, gelu: bool = False) -> Tensor:
        """With `gelu`, the inputs first pass through that function, in its tanh approximation."""
        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        if not self.quantizes_inputs or inputs.numel() == 0:
            inputs = F.gelu(inputs, approximate="tanh") if gelu else inputs
            return F.linear(inputs, self.packed.unpacked(inputs.dtype), bias)
        outputs = product(inputs.reshape(-1, self.in_features), self.packed, bias, gelu)
        if not torch.compiler.is_compiling() and outputs.requires_grad:
            outputs.register_hook(_refuse_gradients)
        return outputs.view(*inputs.shape[:-1], self.out_features)

    def unpacked(self, dtype: torch.dtype) -> nn.Linear:
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        layer.weight, layer.bias = nn.Parameter(self.packed.unpacked(dtype), requires_grad=False), self.bias
        return layer

    # A DoRA takes the norms of the weight's rows. PEFT calls `dequantize` for that if a layer has `W_q`, as HQQ's do.
    @property
    def W_q(self) -> Tensor:
        return self.weight

    def dequantize(self) -> Tensor:
        return self.packed.unpacked(self.compute_dtype or torch.float32)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}, quantizes_inputs={self.quantizes_inputs}"


def _refuse_gradients(gradient: Tensor) -> NoReturn:
    raise InputError("layers that round their inputs have no gradients; train without quantize_linears")


def _bits(scale: Tensor | None, dtype: torch.dtype) -> nn.Parameter | None:
    """A copy, since Q, K and V may come with one scale, and accelerate takes shared memory for tied weights."""
    if scale is None:
        return None
    return nn.Parameter(scale.clone(memory_format=torch.contiguous_format).view(dtype), requires_grad=False)

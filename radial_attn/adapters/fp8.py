"""Running the linear layers of a transformer's blocks in fp8, through torchao."""

from typing import Any

import torch
from torch import nn

from radial_attn.backends.machine import arch_of, why_no_import
from radial_attn.errors import InputError

_LEAST_ACTIVATION = 1e-12  # torchao divides a row by its largest value, so a row of zeros would become NaN
# Modulation is cheap and sensitive. LoRA matrices and SLA's projection are small.
_LEFT_ALONE = ("norm", "mod", "adaln", "lora_", "proj_l")


def check_fp8(device: torch.device) -> None:
    """Raise unless fp8 linears can run on this device."""
    if (arch := arch_of(device)) < 89:
        raise InputError(
            "fp8 linears need an NVIDIA GPU of sm89 (RTX 40 series, L40, H100) or later, "
            f"not {f'sm{arch}' if arch else repr(device.type)}; run without them"
        )
    if fault := why_no_import("torchao", "pip install torchao"):
        raise InputError(f"fp8 linears need torchao: {fault}")


def quantize_linears(model: nn.Module, device: torch.device | None = None) -> None:
    """Give the linear layers in a bfloat16 model's blocks fp8 weights and activations, with a scale for each row.

    Load any LoRA first; it stays in bfloat16. With a `device`, each layer is moved there, quantised and moved back,
    which is faster for a model that is offloaded to the CPU.
    """
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, Float8Tensor, PerRow, quantize_

    layers = [
        layer
        for name, layer in block_linears(model).items()
        if layer.weight.dtype == torch.bfloat16 and not any(word in name for word in _LEFT_ALONE)
    ]
    if not layers:
        raise InputError(f"fp8 linears need bfloat16 weights, and {type(model).__name__}'s blocks have none")
    # Left on, torchao's settings for Inductor make one block take minutes to compile.
    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), activation_value_lb=_LEAST_ACTIVATION, set_inductor_config=False
    )
    for layer in layers:
        home = layer.weight.device
        before: Any = layer.to(device or home).weight
        if isinstance(before, Float8Tensor):
            layer.weight = nn.Parameter(before.dequantize(), requires_grad=False)
        if layer.weight.any(1).all():  # skip a weight with an all-zero row, which torchao would turn into NaN
            quantize_(layer, config)
        after: Any = layer.weight
        if all(isinstance(w, Float8Tensor) and w.qdata.dtype == torch.float8_e4m3fn for w in (before, after)):
            after.qdata.copy_(before.qdata)  # keep weights that were already fp8, since requantising adds error
            after.scale.copy_(before.scale)
        layer.to(home)


def block_linears(model: nn.Module) -> dict[str, nn.Linear]:
    """By name, the linear layers of the repeated blocks, which hold nearly all of a transformer's weights."""
    return {
        name: layer
        for path, blocks in model.named_children()
        if isinstance(blocks, nn.ModuleList)
        for name, layer in blocks.named_modules(prefix=path)
        if isinstance(layer, nn.Linear)
    }

"""When a quantised model's modules run `fused_forwards`, and when their own code."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from radial_attn.adapters.diffusers.model_tree import find_modules
from radial_attn.adapters.diffusers.own_forward import set_forward
from radial_attn.adapters.diffusers.stock_code import is_changed, stock_name
from radial_attn.adapters.linears.products import has_kitchen_kernels
from radial_attn.backends.machine import working_on
from radial_attn.families import built_in_family

FUSED_FAMILIES = "Wan", "Wan VACE", "HunyuanVideo"
_MOST_ELEMENTS = 2 * 10**9  # the kernels have 32-bit offsets, and the text may be added to this


def fuse_blocks(model: nn.Module, device: torch.device) -> None:
    """Fuse the elementwise arithmetic of a model's blocks, if we know them and comfy-kitchen runs on this device."""
    family = built_in_family(model)
    if family is None or family.name not in FUSED_FAMILIES or not has_kitchen_kernels(device):
        return
    from radial_attn.adapters.linears.fused_forwards import FORWARDS

    changed: set[str] = set()
    for block in (block for path in family.block_paths for block in find_modules(model, path)):
        for module in block.modules():
            if stock_name(module) in FORWARDS:
                set_forward(module, partial(fused_or_stock, type(module).forward), is_block=module is block)
            parts = module, getattr(module, "processor", None)
            changed.update(part.__class__.__name__ for part in parts if part is not None and is_changed(part))
    if changed:
        warnings.warn(
            f"this diffusers has changed {' and '.join(sorted(changed))}, whose arithmetic therefore runs unfused and "
            "slower; upgrade radial-attn, or compile the model",
            stacklevel=3,
        )


def fused_or_stock(stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """All is decided anew in each call, since hooks, LoRAs and processors come and go."""
    if torch.compiler.is_dynamo_compiling():  # it fuses by itself, and cannot look `stock` up on a class of diffusers
        return stock(module, *args, **kwargs)
    if _suits(tokens := args[0] if args else kwargs.get("hidden_states")):
        from radial_attn.adapters.linears.fused_forwards import FORWARDS

        if fused := FORWARDS.get(stock_name(module)):
            with working_on(tokens.device):  # comfy-kitchen launches on the current GPU
                if (output := fused(module, *args, **kwargs)) is not None:
                    return output
    return type(module).forward(module, *args, **kwargs)


def _suits(tokens: Any) -> TypeGuard[Tensor]:
    return (
        type(tokens) is Tensor
        and 0 < tokens.numel() < _MOST_ELEMENTS
        and has_kitchen_kernels(tokens.device)
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled(tokens.device.type))
    )

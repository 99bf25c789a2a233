"""Choosing the arithmetic of a whole model's linear layers."""

import warnings
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from radial_attn.adapters.diffusers.internals import is_group_offloaded
from radial_attn.adapters.diffusers.model_tree import transformers_of
from radial_attn.adapters.linears.formats import Packed, why_no_library
from radial_attn.adapters.linears.fusing import fuse_blocks
from radial_attn.adapters.linears.layer import QuantizedLinear
from radial_attn.adapters.linears.products import has_product, why_not_fast, why_trial_fails
from radial_attn.adapters.upload import upload_weights
from radial_attn.backends.machine import default_device
from radial_attn.errors import InputError

FORMATS = ("int8", "fp8")
_CONVERTIBLE = ("fp8", "fp8 E5M2")  # rounding these again adds little to their error
# Modulation is cheap and sensitive. LoRA matrices and SLA's projection are small.
_LEFT_ALONE = ("norm", "mod", "adaln", "lora_", "proj_l")
# These take the weights for numbers. They would fail halfway, or replace a checkpoint with one that cannot load.
_CALL_FIRST = ("fuse_lora", "fuse_qkv_projections", "save_pretrained")


def quantize_linears(
    model: Any, format: str = "int8", *, device: torch.device | str | None = None, move: bool = False
) -> None:
    """Run the linear layers of a transformer's blocks in 8 bits, in place. It changes the video, and cannot be undone.

    Weights and activations each get a scale for each row. LoRAs are not quantised, and may be loaded before
    or after. Call it before you turn on offloading or a step cache. The model then refuses `fuse_lora`, `unfuse_lora`,
    `fuse_qkv_projections` and `save_pretrained`. In Wan and HunyuanVideo, the arithmetic between the layers is fused.

    Args:
        model: A transformer, or a pipeline, whose transformers are all changed.
        format: `"int8"`, which is rotated and needs sm80, or `"fp8"`, which needs sm89 and bfloat16 weights.
        device: The GPU that the model will run on. By default it is the model's, or else the current one. Each layer
            goes there to be quantised, and then back.
        move: Whether the quantised layers stay on `device`, which saves two copies if the model goes there next.

    Raises:
        InputError: The GPU has no fast product in this format, or the model cannot take it. Nothing is changed.

    Example:
        >>> radial_attn.quantize_linears(pipe, "int8")
        >>> pipe.transformer.blocks[0].attn1.to_q.format
        'int8'
    """
    if format not in FORMATS:
        raise InputError(f"the format of linear layers must be 'int8' or 'fp8', not {format!r}")
    if not (transformers := transformers_of(model)):
        raise InputError(f"quantize_linears takes a transformer or a pipeline that has one, not {type(model).__name__}")
    chosen = [(transformer, layers_to_quantize(transformer, format)) for transformer in transformers]
    home = next(iter(chosen[0][1].values())).weight.device
    device = torch.device(device or (default_device() if home.type == "cpu" else home))
    dtypes = {layer.weight.dtype for _, own in chosen for layer in own.values() if layer.weight.is_floating_point()}
    if format == "fp8" and dtypes - {torch.bfloat16}:
        raise InputError("fp8 linears need bfloat16 weights; load the model in bfloat16, or use int8")
    for dtype in dtypes or {torch.bfloat16}:
        check_device(format, device, dtype)
    if device.type == "cpu":
        warnings.warn(f"on a CPU, {format} linears show what they do to the result, and gain no speed", stacklevel=2)
    for transformer, own in chosen:
        _refuse_later_calls(transformer)
        for name in list(own):  # each 16-bit weight is freed as soon as it is replaced
            if move:
                upload_weights(own[name], device)
                own[name].to(device)
            transformer.set_submodule(name, quantized(own.pop(name), format, device))
        fuse_blocks(transformer, device)


def check_device(format: str, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless `quantize_linears` can run here. A CPU needs no fast product."""
    if device.type == "cpu":
        fault = why_no_library(format) or why_trial_fails(format, device, dtype, by_row=True)
    else:
        fault = why_not_fast(format, device, dtype)
    if fault:
        raise InputError(f"{fault}; run without {format} linears")


def check_packings(format: str, packings: Collection[str]) -> None:
    """Raise if weights that are quantised in one of these ways cannot be given this format."""
    if others := sorted(set(packings) - {format, *_CONVERTIBLE}):
        raise InputError(f"{format} linears would quantise {others[0]} weights again; start from fp8 or 16 bits")


def layers_to_quantize(model: nn.Module, format: str) -> dict[str, nn.Linear]:
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    layers = {
        name: layer
        for name, layer in block_linears(model).items()
        if not any(word in name.replace("_orig_mod", "") for word in _LEFT_ALONE)  # torch.compile adds that part
        and kept.isdisjoint(name.split("."))
        and has_product(format, layer.out_features, layer.in_features)
    }
    if not layers:
        raise InputError(f"{type(model).__name__} has no list of blocks with linear layers to quantise")
    if is_group_offloaded(model) or any(layer.weight.is_meta or "forward" in vars(layer) for layer in layers.values()):
        raise InputError("the linear layers are offloaded or hooked; call quantize_linears before you turn that on")
    check_packings(format, set(filter(None, map(_packing, layers.values()))))
    return layers


def quantized(layer: nn.Linear, format: str, device: torch.device) -> QuantizedLinear:
    """A layer that multiplies in this format, where `layer` is. Values that are already in the format are kept."""
    home = layer.weight.device
    if not isinstance(layer, QuantizedLinear):
        weight = Packed.of(layer.weight.detach().to(device), format)
    elif layer.format == format:
        weight = replace(layer.packed, scale=layer.packed.scale.expand(layer.out_features, 1))
    else:
        weight = Packed.of(layer.to(device).packed.unpacked(torch.float32), format)
    new = QuantizedLinear(weight, layer.bias).to(home).train(layer.training)
    new.quantizes_inputs, new.compute_dtype = True, getattr(layer, "compute_dtype", layer.weight.dtype)
    return new


def use_own_formats(models: Collection[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
    """Let a quantised file's layers multiply in their own format where that is fast, and warn where it is not."""
    if device.type == "cpu" or dtype == torch.float32:
        return
    faults = set()
    for layer in (layer for model in models for layer in model.modules()):
        if isinstance(layer, QuantizedLinear) and not layer.is_full_precision:
            fault = why_not_fast(layer.format, device, dtype, layer.packed.scale.dim() > 0)
            layer.quantizes_inputs = fault is None
            faults.add(fault)
    for model in models:
        if any(isinstance(layer, QuantizedLinear) for layer in model.modules()):
            fuse_blocks(model, device)
    for fault in sorted(filter(None, faults)):
        warnings.warn(f"{fault}; those weights are unpacked for each call, and save memory but no time", stacklevel=2)


def block_linears(model: nn.Module) -> dict[str, nn.Linear]:
    """By name, the linear layers of the repeated blocks, which hold nearly all of a transformer's weights."""
    return {
        name: layer
        for path, blocks in model.named_children()
        if isinstance(blocks, nn.ModuleList)
        for name, layer in blocks.named_modules(prefix=path)
        if isinstance(layer, nn.Linear)
    }


def _refuse_later_calls(model: nn.Module) -> None:
    for method in _CALL_FIRST:
        setattr(model, method, partial(_refuse, method))
    for layer in model.modules():
        if getattr(layer, "merged_adapters", None):  # PEFT would forget that it is fused, fail, and then add it twice
            vars(layer)["unmerge"] = partial(_refuse, "unfuse_lora")


def _refuse(method: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise InputError(f"{method} needs the 16-bit weights; call it before quantize_linears")


def _packing(layer: nn.Linear) -> str | None:
    """How a layer is already quantised, by us or by another library, or None."""
    if isinstance(layer, QuantizedLinear):
        return layer.format
    if type(layer).forward is not nn.Linear.forward:
        return type(layer).__name__
    if type(layer.weight) is not nn.Parameter:
        return type(layer.weight).__name__
    return None if layer.weight.element_size() > 1 else str(layer.weight.dtype)

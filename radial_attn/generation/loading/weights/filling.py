"""Loading the weights of a `Fit` into a model."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from radial_attn.adapters.linears.api import block_linears
from radial_attn.adapters.linears.layer import QuantizedLinear
from radial_attn.generation.loading.weights.finder import WeightFinder, is_unused
from radial_attn.generation.loading.weights.fit import Fit, misfit
from radial_attn.generation.loading.weights.packed_layers import packed_linear
from radial_attn.generation.loading.weights.weight import FileFault

_IN_A_BLOCK = re.compile(r"\.\d+\.")


def packed_weights(fit: Fit) -> dict[str, str]:
    """The weights that can stay quantised in memory, each with its format, such as `"fp8"` or `"GGUF"`.

    They are those of the blocks' linear layers. The few others are unpacked, and so is a text encoder in GGUF.
    """
    model = fit.finder.model
    if _is_from_transformers(model):
        names = [name for name in fit.finder.linears if _IN_A_BLOCK.search(name) and name in fit.weights]
        names = [name for name in names if fit.weights[name].packed]
    else:
        names = [f"{name}.weight" for name in block_linears(model) if not _stays_in_float32(name, model)]
    weights = {name: fit.weights[name] for name in names}
    return {name: weight.packing for name, weight in weights.items() if weight.packing and weight.columns is None}


def filled(fit: Fit, empty: Any, dtype: torch.dtype, packed: Collection[str] = ()) -> Any:
    """A model like `empty` with the weights, in the precisions that `from_pretrained` gives them.

    diffusers' `from_single_file` would unpack fp8 without its scales, and round what `from_pretrained` keeps in
    float32.
    """
    if _is_from_transformers(empty):
        return _through_transformers(fit, empty, dtype, packed)
    state = {}
    for name, blank in empty.state_dict().items():
        if name in packed:
            _pack(empty, name, fit)
        else:
            own = torch.float32 if _stays_in_float32(name, empty) else dtype
            state[name] = fit.weights[name].unpacked(own if blank.is_floating_point() else blank.dtype)
            state[name] = state[name].reshape(blank.shape)
    empty.load_state_dict(state, strict=False, assign=True)
    return empty.requires_grad_(False).eval()


def overwrite(model: Any, fit: Fit) -> None:
    """Replace those weights of a loaded model that the fit has."""
    for name, own in model.state_dict(keep_vars=True).items():
        if name in fit.weights:
            own.data = fit.weights[name].unpacked(own.dtype).reshape(own.shape)


def writable_weight(finder: WeightFinder, name: str) -> Tensor:
    """A weight into which a LoRA can be merged. If a text encoder has it packed, its layer is unpacked for good."""
    path, _, part = name.rpartition(".")
    if part == "weight" and isinstance(layer := finder.model.get_submodule(path), QuantizedLinear):
        finder.model.set_submodule(path, plain := layer.unpacked(finder.model.dtype))
        finder.weights[name] = plain.weight
    return finder.weights[name]


def _through_transformers(fit: Fit, empty: Any, dtype: torch.dtype, packed: Collection[str]) -> Any:
    """Load through transformers' `from_pretrained`, which ties weights and keeps some in float32."""
    state = {}
    for name, shape in fit.finder.shapes.items():
        if name in packed:
            state[name] = torch.empty(shape, dtype=dtype)  # it is never written, so it takes no memory
        elif weight := fit.weights.get(name):
            is_wide = weight.stored.element_size() > 1
            state[name] = weight.unpacked(weight.stored.dtype if is_wide else dtype).reshape(shape)
        elif is_unused(empty, name):
            state[name] = torch.zeros(shape, dtype=dtype)
    model, found = type(empty).from_pretrained(
        None, config=empty.config, state_dict=state, dtype=dtype, output_loading_info=True
    )
    if fault := misfit(found["missing_keys"], found["unexpected_keys"], "upgrade transformers"):
        raise FileFault(fault)
    for name in packed:
        if (blank := model.get_parameter(name)).dtype == dtype:
            _pack(model, name, fit)
        else:  # T5 keeps a layer in float32 whose outputs would overflow float16
            blank.data = fit.weights[name].unpacked(dtype).to(blank.dtype)
    return model


def _pack(model: Any, name: str, fit: Fit) -> None:
    path = name.removesuffix(".weight")
    model.set_submodule(path, packed_linear(model.get_submodule(path), fit.weights[name]))


def _is_from_transformers(model: Any) -> bool:
    return hasattr(model, "config_class")


def _stays_in_float32(name: str, model: Any) -> bool:
    return not set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or ())

"""Loading the weights of a `Fit` into a model."""

from collections.abc import Collection
from typing import Any

import torch

from radial_attn.adapters.fp8 import block_linears
from radial_attn.generation.loading.weights.finder import is_unused
from radial_attn.generation.loading.weights.fit import Fit, misfit
from radial_attn.generation.loading.weights.packed_layers import packed_linear
from radial_attn.generation.loading.weights.weight import FileFault


def packed_weights(fit: Fit) -> dict[str, str]:
    """The weights of a transformer that can stay quantised in memory, each with `"fp8"` or `"GGUF"`.

    They are those of the blocks' linear layers. The few others are unpacked.
    """
    model = fit.finder.model
    names = [f"{name}.weight" for name in block_linears(model) if not _stays_in_float32(name, model)]
    return {name: packing for name in names if (packing := fit.weights[name].packing)}


def filled(fit: Fit, empty: Any, dtype: torch.dtype, packed: Collection[str] = ()) -> Any:
    """A model like `empty` with the weights, in the precisions that `from_pretrained` gives them.

    diffusers' `from_single_file` would unpack fp8 without its scales, and round what `from_pretrained` keeps in
    float32.
    """
    if hasattr(empty, "config_class"):
        return _through_transformers(fit, empty, dtype)
    state = {}
    for name, blank in empty.state_dict().items():
        if name in packed:
            path = name.removesuffix(".weight")
            empty.set_submodule(path, packed_linear(empty.get_submodule(path), fit.weights[name], dtype))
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


def _through_transformers(fit: Fit, empty: Any, dtype: torch.dtype) -> Any:
    """Load through transformers' `from_pretrained`, which ties weights and keeps some in float32."""
    state = {}
    for name, shape in fit.finder.shapes.items():
        if weight := fit.weights.get(name):
            state[name] = weight.unpacked(dtype if weight.packing else weight.stored.dtype).reshape(shape)
        elif is_unused(empty, name):
            state[name] = torch.zeros(shape, dtype=dtype)
    model, found = type(empty).from_pretrained(
        None, config=empty.config, state_dict=state, dtype=dtype, output_loading_info=True
    )
    if fault := misfit(found["missing_keys"], found["unexpected_keys"], "upgrade transformers"):
        raise FileFault(fault)
    return model


def _stays_in_float32(name: str, model: Any) -> bool:
    return not set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or ())

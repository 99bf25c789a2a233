"""The layers that training with VSA or SLA adds to a transformer. diffusers has no place for them, and drops them."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from radial_attn.adapters.diffusers.model_tree import EXPERTS, find_modules
from radial_attn.adapters.diffusers.processor import Patched
from radial_attn.errors import InputError
from radial_attn.masks import TRAINED_MASKS
from radial_attn.masks.trained import TrainedMask
from radial_attn.runtime import Settings

TRAINED_CLASS = "WanTransformer3DModel"  # on other models, the authors run these methods in other ways
WEIGHT_FILES = re.compile(r"(diffusion_pytorch_)?model[\w.-]*\.safetensors(\.index(\.\w+)?\.json)?")
_ATTENTION = "blocks.*.attn1"


def method_among(names: Collection[str]) -> TrainedMask | None:
    """The method whose layer one of these tensors or modules belongs to."""
    parts = {part for name in names for part in name.split(".")}
    return next((mask for mask in TRAINED_MASKS if mask.layer in parts), None)


def method_of(model: nn.Module) -> TrainedMask | None:
    """The method whose layers a transformer holds."""
    return method_among([name for module in find_modules(model, _ATTENTION) for name, _ in module.named_children()])


def with_trained_layers(model: Any, names: Collection[str]) -> Any:
    """Give a transformer on the meta device the layers that a file with these tensors needs, if it can run them."""
    if type(model).__name__ == TRAINED_CLASS and (mask := method_among(names)):
        width = mask.layer_width(model.config.num_attention_heads, model.config.attention_head_dim)
        for attention in find_modules(model, _ATTENTION):
            attention.add_module(mask.layer, nn.Linear(width, width, device="meta"))
            attention.register_forward_pre_hook(_refuse_stock_attention)
    return model


def _refuse_stock_attention(attention: Any, _: object) -> None:
    if not issubclass(type(attention.processor), Patched):
        raise InputError(
            "this model was trained with a sparse attention of its own, which diffusers does not run; "
            "call radial_attn.apply(pipe) first, and leave the patch on"
        )


def settings_for(mask: TrainedMask, heads: int, given: Settings) -> Settings:
    """The settings that run a model which was trained with `mask`. Any that would run something else are refused."""
    if given.quality is not None or given.tolerance is not None:
        raise InputError(
            f"this model was trained with {mask.title}, and runs only that; leave out quality and tolerance"
        )
    if given.pattern is not None and given.mask != mask:
        raise InputError(f"this model was trained with {mask.title}, and runs only that; leave out the pattern")
    named = replace(given, pattern=mask.name)  # checked on its own, so that no error blames a density that is not given
    return replace(named, density=given.density or mask.published_density(heads))


def check_method(model: Any, mask: object) -> None:
    """Raise unless `mask` is the method that the transformer was trained with, or neither has trained layers."""
    own = method_of(model)
    if own is None and (dropped := _dropped_method(model)):
        raise InputError(
            f"{model.config['_name_or_path']!r} was trained with {dropped.title}, and diffusers has dropped its "
            f"{dropped.layer} weights; load it with radial_attn.load_trained"
        )
    if own is None:
        refuse_trained_pattern(mask)
    elif own != mask:
        raise InputError(f"this transformer was trained with {own.title}, and runs only that; call apply for it again")


def refuse_trained_pattern(mask: object) -> None:
    """For a transformer that has no trained layers."""
    if isinstance(mask, TrainedMask):
        raise InputError(
            f"{mask.title} needs weights that were trained with it, and this transformer has no {mask.layer}; "
            "use a checkpoint that has them, or another pattern"
        )


def names_in(folder: Path) -> set[str]:
    """The names of the tensors in a model's folder. Loading reports the files that cannot be read."""
    from safetensors import SafetensorError, safe_open

    names: set[str] = set()
    for path in (path for path in folder.glob("*") if WEIGHT_FILES.fullmatch(path.name)):
        with suppress(OSError, SafetensorError, ValueError, KeyError):
            if path.suffix == ".json":
                names.update(json.loads(path.read_bytes())["weight_map"])
                continue
            with safe_open(path, "pt") as file:
                names.update(file.keys())
    return names


def _dropped_method(model: Any) -> TrainedMask | None:
    """The method whose layers are in the files that `from_pretrained` read: a folder, or the Hub's cache."""
    if type(model).__name__ != TRAINED_CLASS or not (source := str(model.config.get("_name_or_path") or "")):
        return None
    from huggingface_hub import try_to_load_from_cache

    folders = [Path(source), Path(source, EXPERTS[0])]
    if not folders[0].is_dir():
        with suppress(ValueError):  # a folder that has gone, whose path is no name of a repository
            config = try_to_load_from_cache(source, f"{EXPERTS[0]}/config.json")
            folders = [Path(config).parent] if isinstance(config, str) else []
    return method_among({name for folder in folders for name in names_in(folder)})

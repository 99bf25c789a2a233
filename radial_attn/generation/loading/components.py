"""Loading a checkpoint's components, and refusing any whose weights are missing or unexpected."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from radial_attn.adapters.diffusers.model_tree import EXPERTS
from radial_attn.adapters.diffusers.trained_layers import with_trained_layers
from radial_attn.generation.loading.checkpoint import SAMPLER_CLASSES, Checkpoint
from radial_attn.generation.loading.download import fetch_component, safetensors_of
from radial_attn.generation.loading.empty_models import LIBRARIES, empty_model, model_class, refusing
from radial_attn.generation.loading.modular import assemble, is_modular
from radial_attn.generation.loading.tokenizing import QWEN_PROCESSORS, load_qwen_processor, true_to_its_file
from radial_attn.generation.loading.weights.bundles import Selection
from radial_attn.generation.loading.weights.filling import filled
from radial_attn.generation.loading.weights.finder import WeightFinder, is_unused
from radial_attn.generation.loading.weights.fit import Fit, misfit
from radial_attn.generation.loading.weights.model_file import ModelFile
from radial_attn.generation.loading.weights.stored import read_stored
from radial_attn.generation.loading.weights.weight import FileFault, naming_file


def load_components(
    checkpoint: Checkpoint,
    kind: Any,
    dtypes: Mapping[str, torch.dtype],
    left_out: Iterable[str] = (),
    loaded: Mapping[str, Any] | None = None,
    files: Iterable[ModelFile] = (),
) -> Any:
    """Build a pipeline of class `kind`. `dtypes` maps component names, and `"default"`, to a dtype.

    The components in `loaded` and those in `files` replace the checkpoint's own, which are not downloaded.
    """
    given: dict[str, Any] = {name: None for name in (*left_out, *checkpoint.absent_experts) if name in checkpoint.index}
    given |= loaded or {}
    in_files = {file.component: file for file in files}
    dtype_of = {name: dtypes.get(name, dtypes["default"]) for name in checkpoint.components}
    needed = [name for name in checkpoint.components if name not in given and name not in in_files]
    variants = {name: fetch_component(checkpoint, name, dtype_of[name]) for name in needed}
    folders = [_Folder.checked(checkpoint, name, variants[name]) for name in needed if model_class(checkpoint, name)]
    given |= {folder.name: folder.load(dtype_of[folder.name]) for folder in folders}
    given |= {name: file.load(checkpoint, dtype_of[name]) for name, file in in_files.items()}
    for file in in_files.values():
        file.load_connectors(given)
    # For LTX-2's components, `from_pretrained` would print every model that is passed to it, so it is bypassed.
    by_hand = is_modular(kind) or any(checkpoint.index[name][0] == "ltx2" for name in needed)
    by_hand |= checkpoint.class_of("scheduler") in SAMPLER_CLASSES.values()  # it would not find that class
    for name in needed:
        if name not in given and checkpoint.index[name][0] in LIBRARIES and (name.startswith("tokenizer") or by_hand):
            given[name] = _load_without_weights(checkpoint, name)
    with refusing(checkpoint, "scheduler or processor"):
        if is_modular(kind):
            return assemble(kind, checkpoint.index, given)
        if by_hand:
            given = {name: value for name, value in checkpoint.index.items() if not isinstance(value, list)} | given
        given = {name: given[name] for name in given.keys() & inspect.signature(kind).parameters}
        pipe = kind(**given) if by_hand else kind.from_pretrained(checkpoint.folder, **given)
    from radial_attn.generation.loading.samplers import scale_first_noise

    scale_first_noise(pipe)
    return pipe


def load_model(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Any:
    """Load one component that has weights."""
    return _Folder.checked(checkpoint, name, fetch_component(checkpoint, name, dtype)).load(dtype)


@dataclass(frozen=True)
class _Folder:
    """A component's folder. `from_pretrained` loads it, unless its tensors need renaming or have fp8 scales.

    Attributes:
        variant: The `variant` of `from_pretrained`, such as `"bf16"`.
        fit: Its weights, if they are in safetensors files and match the model exactly.
    """

    checkpoint: Checkpoint
    name: str
    variant: str | None
    fit: Fit | None

    @classmethod
    def checked(cls, checkpoint: Checkpoint, name: str, variant: str | None) -> "_Folder":
        paths = safetensors_of(checkpoint, name, variant)
        if not paths or checkpoint.config_of(name).get("quantization_config"):  # the library's own quantisation
            return cls(checkpoint, name, variant, None)
        with naming_file(f"cannot load the model: the {name} of {checkpoint.source!r} is unreadable"):
            weights = read_stored(paths, Selection("transformer" if name in EXPERTS else name)).weights
        with _naming(checkpoint, name):
            fit = Fit.of(weights, WeightFinder(with_trained_layers(empty_model(checkpoint, name), weights)))
            fault = fit.fault(_fix(checkpoint, name))
            # `from_pretrained` renames some legacy weights outside the transformers, so a mismatch there is left to it.
            if fault and (name in EXPERTS or not all(weight.is_plain for weight in weights.values())):
                raise FileFault(fault)
        return cls(checkpoint, name, variant, None if fault else fit)

    def load(self, dtype: torch.dtype) -> Any:
        checkpoint, name = self.checkpoint, self.name
        if self.fit is not None and self.fit.is_translated:
            with _naming(checkpoint, name):
                return filled(self.fit, self.fit.finder.model, dtype)
        precision = {"dtype" if checkpoint.index[name][0] == "transformers" else "torch_dtype": dtype}
        with refusing(checkpoint, name):
            model, found = model_class(checkpoint, name).from_pretrained(
                checkpoint.folder / name, variant=self.variant, output_loading_info=True, **precision
            )
        spare = [] if self.fit else [key for key in found["unexpected_keys"] if not is_unused(model, key)]
        with _naming(checkpoint, name):
            if fault := misfit(found["missing_keys"], spare, _fix(checkpoint, name)):
                raise FileFault(fault)
        return model


def _fix(checkpoint: Checkpoint, name: str) -> str:
    return f"check that its download is whole and matches its config.json, and upgrade {checkpoint.index[name][0]}"


def _naming(checkpoint: Checkpoint, name: str) -> AbstractContextManager[None]:
    return naming_file(f"the {name} of {checkpoint.source!r} cannot be used")


def _load_without_weights(checkpoint: Checkpoint, name: str) -> Any:
    (library, class_name), folder = checkpoint.index[name][:2], checkpoint.folder / name
    with refusing(checkpoint, name):
        if class_name in QWEN_PROCESSORS:
            return load_qwen_processor(class_name, folder, with_pictures=name == "processor")
        part = getattr(import_module(LIBRARIES[library]), class_name).from_pretrained(folder)
        return true_to_its_file(part) if name.startswith("tokenizer") else part

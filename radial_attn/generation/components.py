"""Loading a checkpoint's parts, so that no weight is left random and no tokenizer differs from its file."""

import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from radial_attn.errors import InputError, one_line
from radial_attn.generation.checkpoint import Checkpoint
from radial_attn.generation.download import fetch_component
from radial_attn.generation.failures import explain
from radial_attn.generation.modular import assemble, is_modular
from radial_attn.generation.tokenizing import QWEN_PROCESSORS, load_qwen_processor, true_to_its_file

# An index names the models that belong to one of diffusers' pipelines by that pipeline's folder.
_LIBRARIES = {"diffusers": "diffusers", "transformers": "transformers", "ltx2": "diffusers.pipelines.ltx2"}


def load_components(
    checkpoint: Checkpoint,
    kind: Any,
    dtypes: Mapping[str, torch.dtype],
    left_out: Iterable[str] = (),
    loaded: Mapping[str, Any] | None = None,
) -> Any:
    """The pipeline of class `kind`. `dtypes` is by component, with a `"default"`; `loaded` replaces components."""
    given: dict[str, Any] = {name: None for name in (*left_out, *checkpoint.absent_experts) if name in checkpoint.index}
    given |= loaded or {}
    needed = {name: dtypes.get(name, dtypes["default"]) for name in checkpoint.components if name not in given}
    variants = {name: fetch_component(checkpoint, name, dtype) for name, dtype in needed.items()}
    # `from_pretrained` would print the whole of each model that it is given from such a folder.
    by_hand = is_modular(kind) or any(checkpoint.index[name][0] == "ltx2" for name in needed)
    for name, dtype in needed.items():
        if _model_class(checkpoint, name) is not None:
            given[name] = _load(checkpoint, name, dtype, variants[name])
        elif checkpoint.index[name][0] in _LIBRARIES and (name.startswith("tokenizer") or by_hand):
            given[name] = _load_without_weights(checkpoint, name)
    with _refusing(checkpoint, "scheduler or processor"):
        if is_modular(kind):
            return assemble(kind, checkpoint.index, given)
        given = {name: given[name] for name in given.keys() & inspect.signature(kind).parameters}
        return kind(**given) if by_hand else kind.from_pretrained(checkpoint.folder, **given)


def load_model(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Any:
    """One component that has weights."""
    return _load(checkpoint, name, dtype, fetch_component(checkpoint, name, dtype))


def _load(checkpoint: Checkpoint, name: str, dtype: torch.dtype, variant: str | None) -> Any:
    kind = _model_class(checkpoint, name)
    precision = {"dtype" if checkpoint.index[name][0] == "transformers" else "torch_dtype": dtype}
    with _refusing(checkpoint, name):
        model, found = kind.from_pretrained(
            checkpoint.folder / name, variant=variant, output_loading_info=True, **precision
        )
    if missing := sorted(found["missing_keys"]):
        others = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise InputError(
            f"the {name} of {checkpoint.source!r} would run with random weights: nothing was loaded for "
            f"{missing[0]}{others}; check that its download is whole, and upgrade {checkpoint.index[name][0]}"
        )
    return model


def _load_without_weights(checkpoint: Checkpoint, name: str) -> Any:
    (library, class_name), folder = checkpoint.index[name][:2], checkpoint.folder / name
    with _refusing(checkpoint, name):
        if class_name in QWEN_PROCESSORS:
            return load_qwen_processor(class_name, folder, with_pictures=name == "processor")
        part = getattr(import_module(_LIBRARIES[library]), class_name).from_pretrained(folder)
        return true_to_its_file(part) if name.startswith("tokenizer") else part


def _model_class(checkpoint: Checkpoint, name: str) -> Any:
    """The class of a component, or None unless it is a model of diffusers or transformers."""
    library, class_name = checkpoint.index[name][:2]
    if library not in _LIBRARIES or name.startswith(("tokenizer", "image_processor", "processor")):
        return None
    with _refusing(checkpoint, name):
        kind = getattr(import_module(_LIBRARIES[library]), class_name)
    return kind if issubclass(kind, torch.nn.Module) else None


@contextmanager
def _refusing(checkpoint: Checkpoint, part: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # Newer releases of diffusers prefer `dtype`, which older ones would ignore.
            warnings.filterwarnings("ignore", message=".*torch_dtype", category=FutureWarning)
            warnings.filterwarnings("ignore", message=".*weight_norm", category=FutureWarning)  # in sound models
            warnings.filterwarnings("ignore", message=".*Importing `", category=FutureWarning)  # by the index's names
            yield
    except Exception as error:  # a missing or damaged file surfaces in many classes, from three libraries
        if explain(error):
            raise
        raise InputError(
            f"cannot load the model {checkpoint.source!r}: its {part} gives {one_line(error)}; "
            "check that its download is whole"
        ) from error

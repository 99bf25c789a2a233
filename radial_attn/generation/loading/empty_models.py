"""The classes of a checkpoint's components, and models of them that hold no weights."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from radial_attn.errors import InputError, one_line
from radial_attn.generation.failures import explain
from radial_attn.generation.loading.checkpoint import Checkpoint, without_weights

# The library names in `model_index.json`, and their modules. A pipeline's own models are listed under its subpackage.
LIBRARIES = {"diffusers": "diffusers", "transformers": "transformers", "ltx2": "diffusers.pipelines.ltx2"}


def model_class(checkpoint: Checkpoint, name: str) -> Any:
    """The class of a component, or None unless it is a model of diffusers or transformers."""
    library, class_name = checkpoint.index[name][:2]
    if library not in LIBRARIES or name.startswith(("tokenizer", "image_processor", "processor")):
        return None
    with refusing(checkpoint, name):
        kind = getattr(import_module(LIBRARIES[library]), class_name)
    return kind if issubclass(kind, torch.nn.Module) else None


def empty_model(checkpoint: Checkpoint, name: str) -> Any:
    """Build a component on the meta device. From the Hub, only its config is downloaded."""
    kind, config = model_class(checkpoint, name), checkpoint.config_of(name)
    with refusing(checkpoint, name):
        return without_weights(kind, config)


@contextmanager
def refusing(checkpoint: Checkpoint, part: str) -> Iterator[None]:
    """Turn what a library raises on a part of the checkpoint into an error that names the part."""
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

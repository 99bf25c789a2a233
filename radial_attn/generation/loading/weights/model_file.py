"""`ModelFile`: a single file of weights that replaces one of the checkpoint's components."""

import hashlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from radial_attn.adapters.diffusers.model_tree import EXPERTS
from radial_attn.adapters.diffusers.trained_layers import with_trained_layers
from radial_attn.generation.loading.checkpoint import Checkpoint
from radial_attn.generation.loading.empty_models import empty_model
from radial_attn.generation.loading.weights.bundles import Selection, check_settings
from radial_attn.generation.loading.weights.filling import filled, overwrite, packed_weights
from radial_attn.generation.loading.weights.finder import WeightFinder
from radial_attn.generation.loading.weights.fit import Fit
from radial_attn.generation.loading.weights.stored import read_stored
from radial_attn.generation.loading.weights.weight import FileFault, naming_file

_PIECES, _PIECE_BYTES = 1024, 2**14


@dataclass(frozen=True)
class ModelFile:
    """A file that has been checked against its component.

    Attributes:
        component: The name of the pipeline's component that it replaces.
        paths: The file. LLaVA's image encoder may come in a second one.
        others: The other components that the file holds.
        connectors: The part of LTX-2's text connectors that its transformer's file holds.
        packed: The weights that stay quantised in memory, each with its format, such as `"fp8"`.
    """

    component: str
    paths: tuple[Path, ...]
    fit: Fit = field(repr=False)
    others: set[str]
    connectors: Fit | None = field(repr=False)
    packed: dict[str, str]

    @classmethod
    def checked(cls, component: str, paths: tuple[Path, ...], checkpoint: Checkpoint) -> "ModelFile":
        is_transformer, connectors = component in EXPERTS, None
        model = _empty(checkpoint, component)
        with _refusing(component, paths):
            selection = Selection("transformer" if is_transformer else component)
            stored = read_stored(paths, selection)
            if not stored.weights:
                held = " and ".join(sorted(selection.others)) or "notes"
                raise FileFault(f"it holds no {component}, but only {held}; give another file")
            fit = Fit.of(stored.weights, WeightFinder(with_trained_layers(model, stored.weights)))
            if is_transformer and fit.spare and "connectors" in checkpoint.components:
                spare = {name: stored.weights[name] for name in fit.spare}
                connectors = Fit.of(spare, WeightFinder(empty_model(checkpoint, "connectors")))
                fit.spare, fit.clashes = connectors.spare, fit.clashes + connectors.clashes
            if fault := fit.fault(_fix(fit, component, paths, checkpoint)):
                raise FileFault(fault)
            if is_transformer and "config" in stored.metadata:
                check_settings(stored.metadata, "transformer", model.config)
                check_settings(stored.metadata, "vae", empty_model(checkpoint, "vae").config)
            packed = packed_weights(fit) if is_transformer or component.startswith("text_encoder") else {}
        return cls(component, paths, fit, selection.others, connectors, packed)

    def load(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        with _refusing(self.component, self.paths):
            model = with_trained_layers(_empty(checkpoint, self.component), self.fit.weights)
            return filled(self.fit, model, dtype, self.packed)

    def load_connectors(self, components: Mapping[str, Any]) -> None:
        if self.connectors is not None:
            overwrite(components["connectors"], self.connectors)

    def records(self) -> list[dict[str, Any]]:
        """Each file's entry in a batch's JSON record."""
        role = "expert" if self.component in EXPERTS else "component"
        return [{"file": path.name, "fingerprint": _fingerprint(path), role: self.component} for path in self.paths]


def _empty(checkpoint: Checkpoint, component: str) -> Any:
    """An expert that comes as a file need not have a config of its own in the checkpoint."""
    return checkpoint.empty_transformer() if component in EXPERTS else empty_model(checkpoint, component)


def _fix(fit: Fit, component: str, paths: tuple[Path, ...], checkpoint: Checkpoint) -> str:
    if "-of-0" in paths[0].name:
        return "it is one shard of several, so join them into one file"
    if fit.missing and all("vision_tower" in name or "multi_modal" in name for name in fit.missing):
        return "give LLaVA's image encoder, which ComfyUI keeps in llava_llama3_vision.safetensors, as --image-encoder"
    if component in EXPERTS:
        return f"give the --model that it was made from, in place of this {checkpoint.preset.name}"
    return f"give the file of this model's {checkpoint.class_of(component)}"


def _refusing(component: str, paths: tuple[Path, ...]) -> AbstractContextManager[None]:
    part = "transformer" if component in EXPERTS else component.replace("_", " ")
    return naming_file(f"cannot use the {part} {' with '.join(repr(str(path)) for path in paths)}")


def _fingerprint(path: Path) -> str:
    """A hash of evenly spaced samples, because reading tens of gigabytes would be slow."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
            file.seek(start)
            digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()[:16]

"""Mapping the layers of a LoRA file onto a pipeline's weights."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.generation.loading.lora.file import Update
from radial_attn.generation.loading.weights.finder import Rows, WeightFinder, is_unused
from radial_attn.generation.loading.weights.head_by_head import stacked_rows
from radial_attn.generation.loading.weights.weight import FileFault, take_rows

# Wan 2.1's image cross-attention layers, under the original names and under diffusers' names.
_IMAGE_LAYERS = re.compile(r"[kv]_img|img_emb|image_embedder|attn2[._](add_[kv]_proj|norm_added_k)")
_WAN_PATCHES = "patch_embedding.weight"


@dataclass(frozen=True)
class Change:
    """What a LoRA does to one weight.

    Attributes:
        parts: As in `Update`, but with this weight's rows alone.
        is_adapter: Whether its low-rank part runs beside the layer. Otherwise it is merged into the weight.
    """

    component: str
    weight: str
    parts: dict[str, Tensor]
    scale: float
    is_adapter: bool

    def differences(self) -> dict[str, Tensor]:
        """The flattened delta to add to each parameter, at a strength of 1."""
        of_weight = [self.parts["weight_diff"].float().flatten()] if "weight_diff" in self.parts else []
        if "down" in self.parts and not self.is_adapter:
            product = self.parts["up"].float().flatten(1) @ self.parts["down"].float().flatten(1)
            of_weight.append(self.scale * product.flatten())
        factors = {"bias_diff": 1.0, "up_bias": self.scale}
        of_bias = [factor * self.parts[part].float() for part, factor in factors.items() if part in self.parts]
        terms = {self.weight: of_weight, _bias_of(self.weight): of_bias}
        return {name: torch.stack(own).sum(0) for name, own in terms.items() if own}


@dataclass
class Changes:
    """A LoRA's layers, matched to the weights of a pipeline's models.

    Attributes:
        found: The changes.
        for_images: The file's layers that only an image-to-video model has, and that this one lacks.
        unknown: Its other layers that no model has.
    """

    found: list[Change] = field(default_factory=list)
    for_images: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, updates: Iterable[Update], finders: Mapping[str, WeightFinder]) -> "Changes":
        """`finders` is by component, with the transformer first."""
        changes = cls()
        for update in updates:
            own = {name: one for name, one in finders.items() if name.startswith("text_encoder") == update.is_for_text}
            changes._add(update, own)
        return changes

    def _add(self, update: Update, finders: Mapping[str, WeightFinder]) -> None:
        for component, finder in finders.items():
            if targets := finder.find_layer(update.layer):
                return self._add_layer(update, component, finder, targets)
        if any(_WAN_PATCHES in finder.weights for finder in finders.values()) and _IMAGE_LAYERS.search(update.layer):
            self.for_images.append(update.layer)
        elif not any(is_unused(finder.model, f"{update.layer}.weight") for finder in finders.values()):
            self.unknown.append(update.layer)

    def _add_layer(self, update: Update, component: str, finder: WeightFinder, targets: Rows) -> None:
        parts, first = dict(update.parts), next(iter(targets))
        height, width = sum(map(len, targets.values())), finder.shapes[first][1:].numel()
        inputs = {part: parts[part].shape[1:].numel() for part in ("down", "weight_diff") if part in parts}
        if first == _WAN_PATCHES:  # an image-to-video model has the image's channels after the video's
            if max(inputs.values(), default=0) > width:
                self.for_images.append(update.layer)
                parts = {part: parts[part] for part in parts.keys() & {"bias_diff"}}
            parts |= {part: F.pad(parts[part].flatten(1), (0, width - inputs[part])) for part in inputs.keys() & parts}
        elif set(inputs.values()) - {width}:
            raise _other_sizes(update)
        if not all(tensor.dim() and len(tensor) == height for part, tensor in parts.items() if part != "down"):
            raise _other_sizes(update)
        if parts.keys() & {"bias_diff", "up_bias"} and any(_bias_of(name) not in finder.weights for name in targets):
            raise FileFault(f"it changes the bias of {update.layer}, which has none here; give one made for this model")
        is_adapter = "down" in parts and component.startswith("transformer") and first in finder.linears
        if "magnitude" in parts and not is_adapter:
            raise FileFault(f"it is a DoRA of {update.layer}; DoRA is supported in a transformer's linear layers alone")

        order = stacked_rows(finder.model.config) if update.is_head_by_head else torch.arange(height)
        for name, rows in targets.items() if parts else ():
            own = {part: tensor if part == "down" else take_rows(tensor, order[rows]) for part, tensor in parts.items()}
            self.found.append(Change(component, name, own, update.scale, is_adapter))


def _other_sizes(update: Update) -> FileFault:
    return FileFault(f"its layers, such as {update.layer}, have other sizes; give one made for this model")


def _bias_of(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"

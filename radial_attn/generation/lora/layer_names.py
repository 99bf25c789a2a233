"""Finding a LoRA's layers in a diffusers model.

Most trainers use the layer names of the model's authors. diffusers' converter of whole checkpoints knows those, so it
is asked where each layer goes. Its converters of LoRAs are not used: they drop some tensors with no word, such as the
norms' differences, and take only some sets of layers.
"""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

# From ComfyUI's names for HunyuanVideo's layers to its authors'.
_COMFY_NAMES = (
    (r"_attn\.(qkv|proj)$", r"_attn_\1"),
    (r"_attn\.norm\.(q|k)(?:uery|ey)_norm(?:\.scale)?$", r"_attn_\1_norm"),
    (r"\.norm\.(q|k)(?:uery|ey)_norm(?:\.scale)?$", r".\1_norm"),
    (r"\.lin$", ".linear"),
    (r"(_mlp|\d\.mlp)\.0$", r"\1.fc1"),
    (r"(_mlp|\d\.mlp)\.2$", r"\1.fc2"),
    (r"(t_embedder|time_in|guidance_in)\.in_layer$", r"\1.mlp.0"),
    (r"(t_embedder|time_in|guidance_in)\.out_layer$", r"\1.mlp.2"),
    (r"c_embedder\.in_layer$", "c_embedder.linear_1"),
    (r"c_embedder\.out_layer$", "c_embedder.linear_2"),
)
_PROBE_ROWS = 7 * 3072  # those of HunyuanVideo's `linear1`, which the converter cuts at fixed places
_MOST_JOINTS = 8


class LayerFinder:
    """Maps layer names onto one transformer, which may hold no weights."""

    def __init__(self, model: Any) -> None:
        from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

        # PEFT moves a layer that has an adapter to `base_layer`.
        self.weights = {name.replace(".base_layer", ""): weight for name, weight in model.named_parameters()}
        self.shapes = {name: weight.shape for name, weight in self.weights.items()} | {
            f"{name.replace('.base_layer', '')}.weight": torch.Size((layer.out_features, layer.in_features))
            for name, layer in model.named_modules()
            if isinstance(layer, torch.nn.Linear)  # GGUF's weights have the shape of their bytes
        }
        self._convert = SINGLE_FILE_LOADABLE_CLASSES.get(type(model).__name__, {}).get("checkpoint_mapping_fn")
        self._config = model.config

    def find(self, layer: str) -> dict[str, Tensor]:
        """The names of the weights that a layer became, each with the layer's rows that it holds. Empty if unknown."""
        for name in _spellings(layer):
            for probes in self._conversions(name):
                if probes and probes.keys() <= self.weights.keys():
                    return self._rows(probes)
        return {}

    def _conversions(self, layer: str) -> Iterator[dict[str, Tensor]]:
        """A probe holds its own row numbers, so that what comes back shows any split or swap."""
        probe, keys = torch.arange(_PROBE_ROWS), (f"{layer}.weight", layer)  # a modulation table is a bare parameter
        yield from ({key: probe} for key in keys)
        for key in keys if self._convert else ():
            with suppress(KeyError):  # some converters need a whole checkpoint
                yield self._convert(checkpoint={key: probe}, config=self._config)

    def _rows(self, probes: dict[str, Tensor]) -> dict[str, Tensor]:
        names = sorted(probes, key=lambda name: int(probes[name][0]))
        sizes = [len(self.weights[name]) for name in names]
        rows = torch.arange(sum(sizes))
        if probes[names[0]][0] != 0:  # a shift and a scale, which diffusers keeps in the other order
            rows = rows.roll(len(rows) // 2)
        return dict(zip(names, rows.split(sizes), strict=True))


def _spellings(layer: str) -> Iterator[str]:
    for name in [layer] if "." in layer else _dotted(layer):
        yield name
        original = name
        for pattern, replacement in _COMFY_NAMES:
            original = re.sub(pattern, replacement, original)
        if original != name:
            yield original


def _dotted(layer: str) -> Iterator[str]:
    """musubi writes dots as underscores, so any underscore may have been one. Those beside a block's number were."""
    words = re.sub(r"blocks_(\d+)_", r"blocks.\1.", layer).split("_")
    for joints in itertools.product("_.", repeat=len(words) - 1) if len(words) <= _MOST_JOINTS + 1 else ():
        yield "".join(word + joint for word, joint in zip(words, (*joints, ""), strict=True))

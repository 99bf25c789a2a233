"""`WeightFinder`: maps a tensor's name, in any project's naming scheme, to a model's weights.

Whole files and LoRAs go through the same finder, so the two cannot drift apart. diffusers' converters are asked about
one name at a time, because on a whole file they silently drop some tensors.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from radial_attn.generation.loading.weights.dialects import dialect_of

Rows = dict[str, Tensor]  # by the name of a model's weight, the rows of the file's tensor that it takes

# What trainers and wrappers put before a name, or inside it.
_PREFIX = re.compile(r"(?:base_model|model|diffusion_model|transformer|unet|pipe|dit2?|vace|module|net)\.")
_INFIX = re.compile(r"\b(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_ALTERNATIVES = re.compile(r"\{(.*)\}")
_PROBE_ROWS = 7 * 3072  # those of HunyuanVideo's `linear1`, which diffusers' converter cuts at fixed places
_MOST_JOINTS = 8


class WeightFinder:
    """Finds weights in one model, which may be on the meta device.

    Attributes:
        weights: Its parameters and saved buffers, by name.
        shapes: Their shapes, which for a layer in GGUF's blocks is not that of its bytes.
        linears: The names of the weights of its linear layers.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.dialect = dialect_of(model)
        # PEFT moves a layer that has an adapter to `base_layer`.
        self.weights = {name.replace(".base_layer", ""): t for name, t in model.state_dict(keep_vars=True).items()}
        linears = {
            f"{name.replace('.base_layer', '')}.weight": torch.Size((layer.out_features, layer.in_features))
            for name, layer in model.named_modules()
            if isinstance(layer, torch.nn.Linear)
        }
        self.shapes = {name: linears.get(name, weight.shape) for name, weight in self.weights.items()}
        self.linears = linears.keys()
        self._by_spelling = {self._spelling(name): name for name in self.weights}

    def is_own_name(self, name: str) -> bool:
        """Whether the model's own library would find the weight under this name."""
        return self._spelling(name) in self._by_spelling

    def find(self, name: str) -> Rows:
        """The weights that the tensor of this name becomes. It is empty if the model has none."""
        return self._find(list(_unwrapped(name)))

    def find_layer(self, layer: str) -> Rows:
        """The same for a LoRA's layer, which names a weight without its ending, or a bare parameter."""
        layers = list(_unwrapped(layer)) if "." in layer else _dotted(layer)
        return self._find([f"{name}{ending}" for name in layers for ending in (".weight", "")])

    def _find(self, names: list[str]) -> Rows:
        translations: tuple[Callable[[str], Rows], ...] = (
            lambda name: self._rows([name]), self._by_renaming, self._by_converter, self._by_lora_loader
        )  # fmt: skip
        return next(filter(None, (translate(name) for translate in translations for name in names)), {})

    def _by_renaming(self, name: str) -> Rows:
        order = next((order for pattern, order in self.dialect.row_orders.items() if re.search(pattern, name)), (0,))
        before, *rest = _ALTERNATIVES.split(self._renamed(name))
        return self._rows([before + part + rest[-1] for part in rest[0].split(",")] if rest else [before], order)

    def _by_converter(self, name: str) -> Rows:
        from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

        if entry := SINGLE_FILE_LOADABLE_CLASSES.get(self.dialect.converter):
            with suppress(ValueError):  # a tensor that diffusers knows and refuses
                probe = {self._renamed(name): torch.arange(_PROBE_ROWS)}
                return self._probed(entry["checkpoint_mapping_fn"](checkpoint=probe, config=self.model.config))
        return {}

    def _by_lora_loader(self, name: str) -> Rows:
        import diffusers.loaders

        layer, _, ending = name.rpartition(".")
        if layer and (loader := getattr(diffusers.loaders, self.dialect.lora_loader or "", None)):
            halves = {"A": torch.zeros(1, 1), "B": torch.arange(_PROBE_ROWS)[:, None]}
            with suppress(ValueError):  # a layer that it does not know
                lora = loader.lora_state_dict({f"diffusion_model.{layer}.lora_{x}.weight": halves[x] for x in "AB"})
                ups = {key.removeprefix("transformer."): up for key, up in lora.items() if ".lora_B." in key}
                return self._probed({key.replace("lora_B.weight", ending): up for key, up in ups.items()})
        return {}

    def _probed(self, probes: dict[str, Tensor]) -> Rows:
        """A probe tensor holds its row numbers, so the converter's output reveals any split or swap of halves."""
        names = sorted(probes, key=lambda name: int(probes[name][0]))
        return self._rows(names, (1, 0) if names and probes[names[0]][0] != 0 else (0,))

    def _rows(self, names: list[str], order: tuple[int, ...] = (0,)) -> Rows:
        """Reorder the tensor's equal chunks by `order`, then split its rows among the named weights."""
        own = [self._by_spelling[key] for key in map(self._spelling, names) if key in self._by_spelling]
        if not own or len(own) < len(names):
            return {}
        sizes = [(*self.shapes[name], 1)[0] for name in own]
        rows = torch.arange(sum(sizes)).view(len(order), -1)[list(order)].flatten()
        return dict(zip(own, rows.split(sizes), strict=True))

    def _renamed(self, name: str) -> str:
        for pattern, replacement in self.dialect.renames:
            if isinstance(replacement, str):
                name = re.sub(pattern, replacement, name)
            elif found := re.match(pattern, name):
                name = replacement(found, self.model.config) + name[found.end() :]
        return name

    def _spelling(self, name: str) -> str:
        """Normalise a name: dots become underscores, and wrapper modules that vary between releases are dropped."""
        flat = name.replace(".", "_")
        return re.sub(f"(?<![^_])({self.dialect.wrappers})_", "", flat) if self.dialect.wrappers else flat


def is_unused(model: Any, name: str) -> bool:
    """Whether a tensor of this name cannot change the video that the model makes."""
    patterns = (dialect_of(model).unused, *(model._keys_to_ignore_on_load_unexpected or ()))
    return any(re.search(pattern, bare) for pattern in filter(None, patterns) for bare in _unwrapped(name))


def _unwrapped(name: str) -> Iterator[str]:
    """The name, and then what is left of it after each prefix."""
    yield (name := _INFIX.sub("", name))
    while prefix := _PREFIX.match(name):
        yield (name := name[prefix.end() :])


def _dotted(layer: str) -> list[str]:
    """Every dotted name that musubi, which writes dots as underscores, could have turned into `layer`."""
    words = re.sub(r"blocks_(\d+)_", r"blocks.\1.", layer).split("_")
    if len(words) > _MOST_JOINTS + 1:
        return [layer]
    return [
        "".join(word + joint for word, joint in zip(words, (*joints, ""), strict=True))
        for joints in itertools.product("_.", repeat=len(words) - 1)
    ]

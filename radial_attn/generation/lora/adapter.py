"""`Lora`: a file with its strength and expert, checked against an empty model and then loaded into the real one."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radial_attn.errors import InputError
from radial_attn.generation.lora.file import LoraFile, Update
from radial_attn.generation.lora.layer_names import LayerFinder
from radial_attn.io.files import file_sha256

_PEFT_NAMES = {"down": "lora_A.weight", "up": "lora_B.weight", "magnitude": "lora_magnitude_vector"}


@dataclass
class _Fitted:
    """A LoRA under one model's names.

    Attributes:
        adapters: By linear layer, the tensors that PEFT takes, and their scale.
        differences: By parameter, what is added to it at a strength of 1.
        left_out: The file's layers that the model lacks.
    """

    adapters: dict[str, Update] = field(default_factory=dict)
    differences: list[tuple[str, Tensor]] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Lora:
    """`expert` is the name of the pipeline's component that takes it."""

    file: Path
    scale: float
    expert: str = "transformer"

    @cached_property
    def content(self) -> LoraFile:
        return LoraFile.read(self.file)

    @property
    def is_dora(self) -> bool:
        return any("magnitude" in update.parts for _, update in self.content.updates)

    def check(self, model: Any, packed: Mapping[str, str] | None = None) -> None:
        """Raise unless it fits the model, which may hold no weights, and warn of any part that will have no effect.

        `packed` names the weights that will be quantised, and says how.
        """
        fitted, name = self._fit(LayerFinder(model)), repr(str(self.file))
        if not fitted.adapters and not fitted.differences:
            example = f", such as {fitted.left_out[0]!r}," if fitted.left_out else ""
            raise InputError(
                f"the LoRA {name} names none of the model's layers: its names{example} are in an unknown layout, or "
                f"belong to another architecture than {type(model).__name__}"
            )
        if packed and (touched := next((weight for weight, _ in fitted.differences if weight in packed), None)):
            raise InputError(
                f"the LoRA {name} adds a full difference to {touched}, which is stored in {packed[touched]}; "
                "use it with a 16-bit transformer"
            )
        if fitted.left_out:
            warnings.warn(
                f"{len(fitted.left_out)} layers of the LoRA {name}, such as {fitted.left_out[0]}, are not in this "
                "model and are left out; it was probably made for another variant",
                stacklevel=2,
            )
        if self.content.text_keys:
            warnings.warn(f"the LoRA {name} also changes a text encoder, and that part is left out", stacklevel=2)

    @torch.no_grad()
    def load(self, model: Any, adapter_name: str) -> bool:
        """Add the differences at this strength, and the low-rank part as an adapter. False if there is no such part."""
        finder = LayerFinder(model)
        fitted = self._fit(finder)
        for name, difference in fitted.differences:
            weight = finder.weights[name]
            weight.data = (weight.float() + self.scale * difference).to(weight.dtype)
        if not fitted.adapters:
            return False
        state: dict[str, Tensor] = {}
        ranks, alphas = {}, {}
        for layer, update in fitted.adapters.items():
            dtype, pattern = finder.weights[f"{layer}.weight"].dtype, f"^{re.escape(layer)}"
            dtype = dtype if dtype.is_floating_point else model.dtype  # GGUF's blocks are bytes
            state |= {f"{layer}.{_PEFT_NAMES[part]}": t.to(dtype, copy=True) for part, t in update.parts.items()}
            ranks[pattern] = len(update.parts["down"])
            alphas[pattern] = update.scale * ranks[pattern]
        config = {
            "target_modules": list(fitted.adapters),
            "rank_pattern": ranks,
            "alpha_pattern": alphas,
            "use_dora": any("magnitude" in update.parts for update in fitted.adapters.values()),
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Already found a `peft_config`")
            warnings.filterwarnings("ignore", message="TorchaoLoraLinear was instantiated")  # it is never merged
            model.load_lora_adapter(state, None, adapter_name=adapter_name, metadata=config, low_cpu_mem_usage=True)
        return True

    def to_dict(self) -> dict[str, Any]:
        record = {"file": self.file.name, "sha256": self._sha256, "scale": self.scale, "expert": self.expert}
        config = self.content.config_file
        return record if config is None else {**record, "config_sha256": file_sha256(config)}

    @cached_property
    def _sha256(self) -> str:
        return file_sha256(self.file)

    def _fit(self, finder: LayerFinder) -> _Fitted:
        fitted = _Fitted()
        for layer, update in self.content.updates:
            if update.expert in (None, self.expert) and not self._fit_layer(finder, layer, update, fitted):
                fitted.left_out.append(layer)
        return fitted

    def _fit_layer(self, finder: LayerFinder, layer: str, update: Update, fitted: _Fitted) -> bool:
        """Add one of the file's layers to `fitted`, unless the model lacks it."""
        if not (targets := finder.find(layer)):
            return False
        parts, height = dict(update.parts), sum(map(len, targets.values()))
        shape = finder.shapes[next(iter(targets))][1:]
        if "down" in parts and (len(shape) != 1 or parts["down"].dim() != 2):  # a convolution, which is small
            product = parts.pop("up").float().flatten(1) @ parts.pop("down").float().flatten(1)
            parts["weight_diff"] = parts.get("weight_diff", product * 0).float().flatten(1) + update.scale * product
        if "up_bias" in parts:
            parts["bias_diff"] = parts.get("bias_diff", 0) + update.scale * parts.pop("up_bias").float()

        rows_fit = all(tensor.dim() and len(tensor) == height for part, tensor in parts.items() if part != "down")
        if not rows_fit or ("down" in parts and parts["down"].shape[1:] != shape):
            raise InputError(
                f"the LoRA {str(self.file)!r} does not fit: its layers, such as {layer}, have other sizes; "
                "give one made for this model"
            )
        if "weight_diff" in parts and parts["weight_diff"][0].numel() != shape.numel():
            return False  # the patch embeddings of text-to-video and image-to-video models differ in their inputs
        if "bias_diff" in parts and any(_bias_of(name) not in finder.weights for name in targets):
            return False

        for name, rows in targets.items():
            is_whole = len(rows) == height and rows[0] == 0
            own = {part: tensor if is_whole or part == "down" else tensor[rows] for part, tensor in parts.items()}
            if "weight_diff" in own:
                fitted.differences.append((name, own.pop("weight_diff").float().reshape(len(rows), *shape)))
            if "bias_diff" in own:
                fitted.differences.append((_bias_of(name), own.pop("bias_diff").float()))
            if own:
                fitted.adapters[name.removesuffix(".weight")] = Update(own, update.scale)
        return True


def load_loras(pipe: Any, loras: tuple[Lora, ...]) -> None:
    for expert in dict.fromkeys(lora.expert for lora in loras):
        model, scales = getattr(pipe, expert), {}
        for number, lora in enumerate(loras):
            if lora.expert == expert and lora.load(model, f"adapter{number}"):
                scales[f"adapter{number}"] = lora.scale
        if scales:
            model.set_adapters(list(scales), list(scales.values()))


def _bias_of(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"

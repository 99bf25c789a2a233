"""`Lora`: a LoRA file with its strength and expert. It is checked before the model's weights load."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radial_attn.generation.loading.lora.changes import Change, Changes
from radial_attn.generation.loading.lora.file import LoraFile
from radial_attn.generation.loading.lora.record import LoraRecord
from radial_attn.generation.loading.weights.filling import writable_weight
from radial_attn.generation.loading.weights.finder import WeightFinder
from radial_attn.generation.loading.weights.fit import known_cause
from radial_attn.generation.loading.weights.weight import FileFault, naming_file
from radial_attn.io.files import file_sha256

_PEFT_NAMES = {"down": "lora_A.weight", "up": "lora_B.weight", "magnitude": "lora_magnitude_vector"}


@dataclass(frozen=True)
class Lora:
    """A LoRA file applied to one expert.

    Attributes:
        expert: The name of the transformer that takes it.
        is_second_half: Whether the file is also applied to the first expert, which then loads its text encoder layers.
    """

    file: Path
    scale: float
    expert: str = "transformer"
    is_second_half: bool = False

    @cached_property
    def content(self) -> LoraFile:
        return LoraFile.read(self.file)

    @property
    def is_dora(self) -> bool:
        return any("magnitude" in update.parts for update in self.content.updates)

    @property
    def other_components(self) -> tuple[str, ...]:
        """The components other than the transformer that it may change, if a pipeline has them."""
        has_text = any(update.is_for_text for update in self.content.updates)
        return ("connectors", "text_encoder", "text_encoder_2") if has_text else ("connectors",)

    def check(
        self, model: Any, packed: Mapping[str, str] | None = None, others: Mapping[str, Any] | None = None
    ) -> None:
        """Raise unless every one of its layers fits.

        Args:
            model: The transformer, which may hold no weights.
            packed: The names of the weights that will be quantised, and how.
            others: By name, those of `other_components` that the pipeline has.
        """
        with naming_file(f"cannot use the LoRA {str(self.file)!r}"):
            changes = self._changes(self._finders(model, others or {}))
            _check(changes, type(model).__name__, packed or {})
        if changes.for_images:
            warnings.warn(
                f"{len(changes.for_images)} layers of the LoRA {str(self.file)!r}, such as {changes.for_images[0]}, "
                "are for an image-to-video model's input image; this model has no such layers, so they are left out",
                stacklevel=2,
            )

    @torch.no_grad()
    def load(self, pipe: Any, adapter_name: str) -> bool:
        """Merge the full weight deltas, and add the low-rank part as a PEFT adapter. Returns whether it has one."""
        model = getattr(pipe, self.expert)
        others = {name: part for name in self.other_components if (part := getattr(pipe, name, None)) is not None}
        finders = self._finders(model, others)
        changes = self._changes(finders).found
        for change in changes:
            for name, difference in change.differences().items():
                weight = writable_weight(finders[change.component], name)
                weight.data = (weight.float() + self.scale * difference.reshape(weight.shape)).to(weight.dtype)
        if adapters := [change for change in changes if change.is_adapter]:
            _add_adapter(finders[self.expert], adapters, adapter_name)
        return bool(adapters)

    def to_dict(self) -> dict[str, Any]:
        record = {"file": self.file.name, "sha256": self._sha256, "scale": self.scale, "expert": self.expert}
        config = self.content.config_file
        return record if config is None else {**record, "config_sha256": file_sha256(config)}

    @cached_property
    def _sha256(self) -> str:
        return file_sha256(self.file)

    def _finders(self, model: Any, others: Mapping[str, Any]) -> dict[str, WeightFinder]:
        return {name: WeightFinder(part) for name, part in {self.expert: model, **others}.items()}

    def _changes(self, finders: Mapping[str, WeightFinder]) -> Changes:
        own = (update for update in self.content.updates if update.expert in (None, self.expert))
        return Changes.of((update for update in own if not (self.is_second_half and update.is_for_text)), finders)


def load_loras(pipe: Any, loras: tuple[Lora, ...]) -> None:
    for expert in dict.fromkeys(lora.expert for lora in loras):
        scales = {}
        for number, lora in enumerate(loras):
            if lora.expert == expert and lora.load(pipe, f"adapter{number}"):
                scales[f"adapter{number}"] = lora.scale
        if scales:
            getattr(pipe, expert).set_adapters(list(scales), list(scales.values()))


def remove_distilled_loras(pipe: Any, loras: tuple[Lora, ...]) -> None:
    """Undo `load_loras` for those from `distill`. With dense attention they would only add an error of their own."""
    for number, lora in enumerate(loras):
        if (record := LoraRecord.read(lora.file)) and record.distilled:
            getattr(pipe, lora.expert).delete_adapters(f"adapter{number}")


def _check(changes: Changes, model_name: str, packed: Mapping[str, str]) -> None:
    if cause := known_cause(changes.unknown):
        raise FileFault(cause)
    if not changes.found:
        example = "".join(f", such as {layer!r}," for layer in (*changes.unknown, *changes.for_images)[:1])
        raise FileFault(
            f"it names none of the model's layers: its names{example} are in an unknown layout, or belong to another "
            f"architecture than {model_name}"
        )
    if changes.unknown:
        raise FileFault(
            f"{len(changes.unknown)} of its layers, such as {changes.unknown[0]}, are not in this model, and the rest "
            "alone would not do what it was trained to; give the --model that it was made for"
        )
    adapters = [change for change in changes.found if change.is_adapter]
    if twice := [name for name, count in Counter(change.weight for change in adapters).items() if count > 1]:
        raise FileFault(f"it holds several adapters for {twice[0]}; save each in a file of its own")
    if len({"magnitude" in change.parts for change in adapters}) > 1:
        plain = next(change.weight for change in adapters if "magnitude" not in change.parts)
        raise FileFault(f"it is a DoRA, and lacks the magnitudes of {plain}; save or download the file again")
    for change in changes.found:
        if change.component.startswith("transformer") and "weight_diff" in change.parts and change.weight in packed:
            raise FileFault(
                f"it adds a full difference to {change.weight}, which is stored in {packed[change.weight]}; "
                "use it with a 16-bit transformer"
            )


def _add_adapter(finder: WeightFinder, changes: list[Change], adapter_name: str) -> None:
    state: dict[str, Tensor] = {}
    ranks, alphas = {}, {}
    for change in changes:
        layer, dtype = change.weight.removesuffix(".weight"), finder.weights[change.weight].dtype
        dtype = dtype if dtype.is_floating_point else finder.model.dtype  # a quantised layer holds bytes
        for part in _PEFT_NAMES.keys() & change.parts.keys():
            state[f"{layer}.{_PEFT_NAMES[part]}"] = change.parts[part].to(dtype, copy=True)
        pattern = f"^{re.escape(layer)}"
        ranks[pattern] = len(change.parts["down"])
        alphas[pattern] = change.scale * ranks[pattern]
    config = {
        # A list of names would also match every layer whose name ends in one of them, such as a block's `proj_out`.
        "target_modules": "|".join(re.escape(change.weight.removesuffix(".weight")) for change in changes),
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "use_dora": "magnitude" in changes[0].parts,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Already found a `peft_config`")
        finder.model.load_lora_adapter(state, None, adapter_name=adapter_name, metadata=config, low_cpu_mem_usage=True)

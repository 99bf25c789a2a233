"""Parsing a LoRA file from any common trainer into one `Update` for each layer, under the file's own layer names."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from radial_attn.errors import one_line
from radial_attn.generation.loading.lora.scales import config_beside, configured_scale, read_config
from radial_attn.generation.loading.weights.fit import known_cause
from radial_attn.generation.loading.weights.head_by_head import JOINED_LAYER
from radial_attn.generation.loading.weights.stored import Stored, read_stored
from radial_attn.generation.loading.weights.weight import FileFault, naming_file

_PREFIX = re.compile(
    r"(?:(?:base_model\.model|model|diffusion_model|transformer|unet|pipe|dit2?|vace|_orig_mod|module)\.|lora_unet_+"
    r"|lora_transformer_|transformer_(?P<expert>[12])\.|(?P<connectors>connectors)\."
    r"|(?P<text>text_encoder(?:_\d)?\.|text_encoders\.(?:\w+\.(?=transformer\.))?|lora_te\d?_+))*"
)
_ADAPTER = r"(?:\.(?!weight$|bias$)\w+)?"  # PEFT's name for the adapter, such as `default`
_PARTS = {
    "down": rf"[._]lora[._](?:A|down){_ADAPTER}(?:\.weight)?",
    "up": rf"[._]lora[._](?:B|up){_ADAPTER}(?:\.weight)?",
    "up_bias": rf"\.lora_(?:B|up){_ADAPTER}\.bias",
    "magnitude": rf"\.lora_magnitude_vector{_ADAPTER}(?:\.weight)?",
    "alpha": r"\.alpha",
    "weight_diff": r"\.diff|\.w_norm",
    "bias_diff": r"\.diff_b|\.b_norm",
    "modulation_diff": r"\.diff_m",
}
_KEY = re.compile(f"(?P<layer>.+?)(?:{'|'.join(f'(?P<{part}>{ending})' for part, ending in _PARTS.items())})")
_OTHER_KINDS = {
    ".lokr_": "LoKr",
    ".hada_": "LoHa",
    ".dora_scale": "ComfyUI's form of DoRA",
    ".set_weight": "a patch that replaces whole layers",
}


@dataclass
class Update:
    """One layer's change: `scale * up @ down`, and differences that are added as they are.

    Attributes:
        layer: The file's name for the layer.
        component: The component that the file's keys name, as diffusers' configs of LoRAs spell it.
        expert: The transformer that the keys name, if the file holds those of both.
        parts: The tensors, under the names in `_PARTS`.
        is_head_by_head: Whether it is MiniMax-H3's fused QKV with rows interleaved by head, as DiffSynth saves it.
    """

    layer: str
    component: str
    expert: str | None
    parts: dict[str, Tensor] = field(default_factory=dict)
    scale: float = 1.0
    is_head_by_head: bool = False

    @property
    def is_for_text(self) -> bool:
        return self.component.startswith("text_encoder")


@dataclass(frozen=True)
class LoraFile:
    """`config_file` is the JSON config in the LoRA's folder, if that changes the scale of any layer."""

    updates: list[Update]
    config_file: Path | None

    @classmethod
    def read(cls, path: Path) -> "LoraFile":
        with naming_file(f"cannot read the LoRA {str(path)!r}"):
            stored = read_stored([path])
        with naming_file(f"cannot use the LoRA {str(path)!r}"):
            if "reference_downscale_factor" in stored.metadata:
                raise FileFault(
                    "its metadata has reference_downscale_factor, so it is an IC-LoRA, which needs a reference video; "
                    "run it in diffusers' pipeline for those, with radial_attn.apply"
                )
            updates = _by_layer(stored)
            return cls(updates, _set_scales(updates, path, stored.metadata))


def _by_layer(stored: Stored) -> list[Update]:
    updates: dict[tuple[str, str], Update] = {}
    for key, weight in stored.weights.items():
        prefix = _PREFIX.match(key)
        assert prefix is not None
        if not (found := _KEY.fullmatch(key, prefix.end())):
            raise FileFault(_why_unknown(key))
        layer, part = found["layer"], str(found.lastgroup)
        if part == "modulation_diff":
            layer, part = f"{layer}.modulation", "weight_diff"
        expert = {"1": "transformer", "2": "transformer_2"}.get(prefix["expert"])
        text = prefix["text"] and ("text_encoder_2" if "2" in prefix["text"] else "text_encoder")
        component = text or prefix["connectors"] or expert or "transformer"
        update = updates.setdefault((component, layer), Update(layer, component, expert))
        if part in update.parts:
            raise FileFault(f"it holds several adapters for {layer}; save each in a file of its own")
        update.parts[part] = weight.stored if weight.is_plain else weight.unpacked(torch.float32)
        # diffusers also recognises DiffSynth's files by `.default.` in their keys.
        update.is_head_by_head |= layer.endswith(JOINED_LAYER) and ".default." in key
    for update in updates.values():
        _check_halves(update)
    return list(updates.values())


def _why_unknown(key: str) -> str:
    if kind := next((kind for mark, kind in _OTHER_KINDS.items() if mark in key), None):
        return f"by its {key!r} it is {kind}, which is not supported; give a plain LoRA"
    return known_cause([key]) or (
        f"its keys, such as {key!r}, are in an unknown layout, or it is a whole model; give a LoRA as diffusers, "
        "ComfyUI, Kijai, LightX2V, diffusion-pipe, DiffSynth or musubi writes it"
    )


def _check_halves(update: Update) -> None:
    down, up = update.parts.get("down"), update.parts.get("up")
    if (down is None or up is None) and not update.parts.keys() <= {"weight_diff", "bias_diff"}:
        half = "B (up)" if up is None else "A (down)"
        raise FileFault(f"{update.layer} lacks its {half} tensor; save or download the file again")
    if down is not None and up is not None and not (min(down.dim(), up.dim()) > 1 and len(down) == up.shape[1] > 0):
        raise FileFault(f"the two halves of {update.layer} differ in rank; save or download the file again")


def _set_scales(updates: list[Update], path: Path, metadata: dict[str, str]) -> Path | None:
    """Take alpha from each layer's own tensor, or else from the config. Returns the config file if it had an effect."""
    low_rank, beside = [update for update in updates if "down" in update.parts], config_beside(path)
    try:
        config, beside = read_config(path, metadata, ["alpha" in update.parts for update in low_rank])
        for update in low_rank:
            rank, alpha = len(update.parts["down"]), update.parts.pop("alpha", None)
            update.scale = (
                configured_scale(config, update.component, update.layer, rank) if alpha is None else float(alpha) / rank
            )
            if not math.isfinite(update.scale):
                raise ValueError(f"that of {update.layer} is not finite")
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError, re.error) as error:
        where = f"{beside.name!r} beside it; correct or move that file" if beside else "the file itself; save it again"
        raise FileFault(f"its alpha cannot be read ({one_line(error)}) from {where}") from error
    return beside if any(update.scale != 1 for update in low_rank) else None

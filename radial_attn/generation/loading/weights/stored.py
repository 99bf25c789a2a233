"""Reading a file's tensors and metadata, with each quantised weight joined to its scale."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from radial_attn.errors import one_line
from radial_attn.generation.loading.weights.gguf_file import read_gguf
from radial_attn.generation.loading.weights.weight import FileFault, Weight

_SCALE = re.compile(r"(.+)\.(scale_weight|weight_scale)")  # ComfyUI's older name, and its newer one
_SCALE_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_OTHER_QUANTIZATION = re.compile(
    r".+\.(weight_scale_2|weight_scale_inv|weight_zero_point|pre_quant_scale|qweight|qzeros|absmax|SCB)"
)
# ComfyUI's notes on how to compute: a marker of fp8, the scales for multiplying in fp8, and a choice of attention.
_NOTES = re.compile(r"(.*\.)?(scaled_fp8|scale_input|input_scale|comfy_attention\.config)")
_FP8_FORMAT = re.compile(r"(float8_e4m3fn|float8_e5m2)(_rowwise)?")
_HARMLESS_FORMAT_ENTRIES = {"format", "full_precision_matrix_mult", "orig_dtype", "orig_shape"}
_OTHER_WAY = "is quantised in another way than fp8 with a scale for a tensor or a row; give a 16-bit, fp8 or GGUF file"
_NEAR_THE_TOP = 240  # scaling takes a layer's largest value to the top of fp8's range, and training seldom does


@dataclass(frozen=True)
class Stored:
    """`weights` is by the names in the file. `metadata` is that of a safetensors header."""

    weights: dict[str, Weight]
    metadata: dict[str, str]


def read_stored(paths: Iterable[Path], select: Callable[[str], str | None] = lambda name: name) -> Stored:
    """Read one file, or several that belong together.

    Args:
        paths: Files in the safetensors or the GGUF format.
        select: Maps a tensor's name to the name to use, or to None if the tensor belongs to another component.

    Raises:
        FileFault: A file is damaged, or is quantised in a way that cannot be unpacked.
    """
    weights: dict[str, Weight] = {}
    metadata: dict[str, str] = {}
    for path in paths:
        try:
            own, header = (read_gguf(path), {}) if path.suffix.lower() == ".gguf" else _read_safetensors(path)
        except (OSError, SafetensorError, ValueError, IndexError, KeyError) as error:
            raise FileFault(f"it gives {one_line(error)}; check that its download is whole") from error
        metadata |= header
        for key, weight in own.items():
            name = None if _NOTES.fullmatch(key) else select(key)
            if name is not None and weights.setdefault(name, weight) is not weight:
                raise FileFault(f"it holds {name} twice; save one model in each file")
    _check_formats(weights, metadata, select)
    _attach_scales(weights)
    _check_values(weights)
    return Stored(weights, metadata)


def _read_safetensors(path: Path) -> tuple[dict[str, Weight], dict[str, str]]:
    with safe_open(path, "pt") as file:
        header = file.metadata() or {}
    return {name: Weight(tensor) for name, tensor in load_file(path).items()}, header


def _check_formats(weights: dict[str, Weight], metadata: dict[str, str], select: Callable[[str], str | None]) -> None:
    """Refuse formats other than fp8. ComfyUI states them in the header, or in JSON tensors, which this removes."""
    try:
        in_header = json.loads(metadata.get("_quantization_metadata", "{}")).get("layers", {})
        formats: dict[str | None, Any] = {select(layer): entry for layer, entry in in_header.items()}
        for name in [name for name in weights if name.endswith(".comfy_quant")]:
            formats[name.removesuffix(".comfy_quant")] = json.loads(weights.pop(name).stored.numpy().tobytes())
        entries = {layer: {"format": one} if isinstance(one, str) else dict(one) for layer, one in formats.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise FileFault(f"its quantisation notes give {one_line(error)}; save or download it again") from error
    for layer, entry in entries.items():
        if layer is None:
            continue
        fp8 = _FP8_FORMAT.fullmatch(str(entry.get("format")))
        options = [name for name, value in entry.items() if value and name not in _HARMLESS_FORMAT_ENTRIES]
        if not fp8 or options:
            described = " with ".join([str(entry.get("format")), *options[:1]])
            raise FileFault(f"its {layer}, in {described}, {_OTHER_WAY}")
        weight = weights.get(f"{layer}.weight")
        if weight is not None and weight.stored.dtype == torch.uint8:  # some writers keep fp8 as bytes
            weights[f"{layer}.weight"] = Weight(weight.stored.view(getattr(torch, fp8[1])))


def _attach_scales(weights: dict[str, Weight]) -> None:
    """Move each scale into its weight. The loaders of diffusers and transformers would drop the scales."""
    if other := next(filter(_OTHER_QUANTIZATION.fullmatch, weights), None):
        raise FileFault(f"it has tensors such as {other}, and so {_OTHER_WAY}")
    for found in filter(None, map(_SCALE.fullmatch, list(weights))):
        scale, weight = weights.pop(found[0]).stored, weights.get(name := f"{found[1]}.weight")
        if weight is None:
            raise FileFault(f"it has {found[0]} and no {name}; check that its download is whole")
        values = weight.stored
        is_by_row = scale.dim() > 0 and scale.numel() == len(scale) == len(values)
        if not (values.is_floating_point() and scale.dtype in _SCALE_TYPES and (scale.numel() == 1 or is_by_row)):
            raise FileFault(f"its {found[1]} {_OTHER_WAY}")
        weights[name] = Weight(values, _for_each_row(scale, values))


def _for_each_row(scale: Tensor, values: Tensor) -> Tensor:
    return scale.float().reshape(-1).expand(len(values)).reshape(-1, *[1] * (values.dim() - 1))


def _check_values(weights: dict[str, Weight]) -> None:
    """Refuse weights that are quantised, and whose scales are not in the file."""
    plain = {name: weight.stored for name, weight in weights.items() if weight.is_plain and name.endswith(".weight")}
    for name, values in plain.items():
        if not values.is_floating_point():
            raise FileFault(f"its {name}, of {values.dtype}, {_OTHER_WAY}")
    unscaled = [name for name in plain if weights[name].packing and plain[name].dim() == 2]
    sampled = unscaled[:: max(1, len(unscaled) // 8)]  # reading every weight of a large file would take long
    full = [name for name in sampled if plain[name].bfloat16().abs().max() >= _NEAR_THE_TOP]
    has_scales = any(weight.scale is not None for weight in weights.values())
    if len(full) > (0 if has_scales else len(sampled) / 2):
        raise FileFault(
            f"its {full[0]} fills the range of fp8, so it was scaled, and its scale is not in the file; "
            "give a file that holds its scales, as ComfyUI's do"
        )

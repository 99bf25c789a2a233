"""Joining each quantised weight to its scales, by the notes in which ComfyUI's files state each layer's format."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from radial_attn.adapters.linears.formats import BLOCK_SIZES, SCALE_TILE, VALUE_TYPES, Packed, why_no_library
from radial_attn.errors import one_line
from radial_attn.generation.loading.weights.weight import FileFault, Weight

_FORMATS = {
    "float8_e4m3fn": "fp8",
    "float8_e4m3fn_rowwise": "fp8",
    "float8_e5m2": "fp8 E5M2",
    "float8_e5m2_rowwise": "fp8 E5M2",
    "int8_tensorwise": "int8",
    "mxfp8": "MXFP8",
    "nvfp4": "NVFP4",
}
_WITHOUT_A_NOTE = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8 E5M2"}
_ENTRIES = {"format", "full_precision_matrix_mult", "orig_dtype", "orig_shape"}
_OWN_ENTRIES = {"int8": {"convrot", "convrot_groupsize", "per_row"}, **{name: {"group_size"} for name in BLOCK_SIZES}}
_BLOCK_SCALE_TYPES = {"MXFP8": torch.float8_e8m0fnu, "NVFP4": torch.float8_e4m3fn}
_SCALE_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_SCALE = re.compile(r"(.+)\.(scale_weight|weight_scale|weight_scale_2|pre_quant_scale)")  # the first is the older name
_OTHER_QUANTIZATION = re.compile(r".+\.(weight_scale_inv|weight_zero_point|qweight|qzeros|absmax|SCB)")
_USUAL_GROUP = 256
OTHER_WAY = (
    "is quantised in another way than ComfyUI's int8, fp8, MXFP8 and NVFP4; give a file in one of those, "
    "in 16 bits or in GGUF"
)


def join_scales(weights: dict[str, Weight], metadata: Mapping[str, str], select: Callable[[str], str | None]) -> None:
    """Move each scale and note into its weight. The loaders of diffusers and transformers would drop them."""
    notes = _pop_notes(weights, metadata, select)
    formats = {layer: _format(layer, note) for layer, note in notes.items()}
    if other := next(filter(_OTHER_QUANTIZATION.fullmatch, weights), None):
        raise FileFault(f"it has tensors such as {other}, and so {OTHER_WAY}")
    markers = [weights.pop(name).stored for name in list(weights) if is_old_marker(name)]
    unstated = {"full_precision_matrix_mult": not markers or markers[0].numel() == 2}
    scales: dict[str, dict[str, Tensor]] = {}
    for found in filter(None, map(_SCALE.fullmatch, list(weights))):
        if f"{found[1]}.weight" not in weights:
            raise FileFault(f"it has {found[0]} and no {found[1]}.weight; check that its download is whole")
        scales.setdefault(found[1], {})[found[2].replace("scale_weight", "weight_scale")] = weights.pop(found[0]).stored
    for name, weight in weights.items():
        layer, values = name.removesuffix(".weight"), weight.stored
        format = formats.get(layer) or _WITHOUT_A_NOTE.get(values.dtype, "scaled")
        if layer == name or weight.gguf_type is not None or (format == "scaled" and layer not in scales):
            continue
        own, note = scales.get(layer, {}), notes.get(layer, unstated)
        if not own and values.dtype in _SCALE_TYPES:  # a merge has unpacked the weight, and left its note behind
            continue
        packed = _packed(layer, format, values, own, note)
        # ComfyUI multiplies in fp8 only with one scale for the whole weight.
        is_unusual = packed.format == "fp8" and (not own or packed.scale.dim() > 0)
        is_full_precision = is_unusual or bool(note.get("full_precision_matrix_mult"))
        is_plain = not own and values.is_floating_point()
        weights[name] = Weight(values, packed, is_full_precision=is_full_precision, has_scale=not is_plain)


def is_old_marker(name: str) -> bool:
    """Scaled fp8 files from before the notes have this tensor. If it has two elements, they ask for full precision."""
    return name.rpartition(".")[2] == "scaled_fp8"


def _pop_notes(
    weights: dict[str, Weight], metadata: Mapping[str, str], select: Callable[[str], str | None]
) -> dict[str, dict[str, Any]]:
    """Each layer's note, from the header or from a tensor of JSON. Its entries may be nested under `params`."""
    try:
        in_header = json.loads(metadata.get("_quantization_metadata", "{}")).get("layers", {})
        found: dict[str | None, Any] = {select(layer): entry for layer, entry in in_header.items()}
        for name in [name for name in weights if name.endswith(".comfy_quant")]:
            found[name.removesuffix(".comfy_quant")] = json.loads(weights.pop(name).stored.numpy().tobytes())
        notes: dict[str, Any] = {}
        for layer in filter(None, found):
            note: Any = {"format": found[layer]} if isinstance(found[layer], str) else dict(found[layer])
            notes[layer] = (note.pop("params", None) or {}) | note
        return notes
    except (ValueError, TypeError, AttributeError) as error:
        raise FileFault(f"its quantisation notes give {one_line(error)}; save or download it again") from error


def _format(layer: str, note: Mapping[str, Any]) -> str:
    format = _FORMATS.get(stated := str(note.get("format", "a format with no name")), "")
    options = [name for name, value in note.items() if value and name not in {*_ENTRIES, *_OWN_ENTRIES.get(format, ())}]
    if not format or options:
        raise FileFault(f"its {layer}, in {' with '.join([stated, *options[:1]]) if format else stated}, {OTHER_WAY}")
    if fault := why_no_library(format):
        raise FileFault(fault)
    return format


def _packed(layer: str, format: str, values: Tensor, scales: dict[str, Tensor], note: Mapping[str, Any]) -> Packed:
    """Check a layer's tensors against its format. A wrong guess would run, and give noise."""

    def require(holds: bool, cause: str) -> None:
        if not holds and "format" not in note:  # int8 and 4-bit values do not show how they are rotated or ordered
            raise FileFault(f"its {layer} {OTHER_WAY}")
        if not holds:
            raise FileFault(f"its {layer}, in {note['format']}, {cause}; save or download it again")

    if format.startswith("fp8") and values.is_floating_point():  # older writers call E5M2 by the name of E4M3
        format = _WITHOUT_A_NOTE.get(values.dtype, "scaled")
    types = _SCALE_TYPES if format == "scaled" else (VALUE_TYPES[format], *[torch.uint8] * (format != "int8"))
    require(values.dtype in types, f"has values of {values.dtype}")
    require(values.dim() == 2 or format not in _OWN_ENTRIES, "is no matrix")
    wanted = {"weight_scale", "weight_scale_2"} if format == "NVFP4" else {"weight_scale"}
    require(wanted <= scales.keys() or format not in _OWN_ENTRIES, f"lacks its {' or '.join(sorted(wanted))}")
    require(scales.keys() <= {*wanted, "pre_quant_scale"}, "has a weight_scale_2")

    blocks = scales["weight_scale"] if format in BLOCK_SIZES else None
    scale = scales.get("weight_scale" if blocks is None else "weight_scale_2", torch.ones(()))
    if scale.shape == (1, len(values)) and scale.numel() != values[0].numel():  # if square, it may be for the columns
        scale = scale.t()
    is_by_row = blocks is None and scale.dim() > 0 and scale.numel() == len(scale) == len(values)
    require(scale.dtype in _SCALE_TYPES and (scale.numel() == 1 or is_by_row), "has no scale for a tensor or a row")
    scale = scale.float().reshape(() if scale.numel() == 1 else (-1, *[1] * (values.dim() - 1)))
    shape = Packed(format, values, scale).shape
    if blocks is not None:
        size, (high, wide) = BLOCK_SIZES[format], SCALE_TILE
        tiled = -(-shape[0] // high) * high, -(-shape[1] // (size * wide)) * wide
        fits = blocks.dtype in (torch.uint8, _BLOCK_SCALE_TYPES[format]) and blocks.numel() == tiled[0] * tiled[1]
        require(fits and shape[1] % size == 0 and note.get("group_size", size) == size, "has other block scales")
        blocks = blocks.view(torch.uint8).reshape(tiled)
    if (smoothing := scales.get("pre_quant_scale")) is not None:
        require("format" in note and smoothing.numel() == shape[-1], "has a pre_quant_scale of another size")
        smoothing = smoothing.float().flatten()
    group = note.get("convrot_groupsize", _USUAL_GROUP) if note.get("convrot") else 0
    if note.get("convrot"):
        is_group = type(group) is int and group in [4**power for power in range(1, 8)] and shape[1] % group == 0
        require(is_group, f"is rotated in groups of {group!r}, which is no power of 4 that divides {shape[1]}")
    return Packed(format, values, scale, blocks, smoothing, group)

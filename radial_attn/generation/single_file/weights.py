"""A file's tensors under diffusers' names. They are mapped and not read, so a file can be checked in a moment."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from radial_attn.backends.machine import why_no_import
from radial_attn.errors import InputError, one_line

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_PREFIX = re.compile(r"(model\.)?diffusion_model\.")  # in a file that may hold a VAE and a text encoder too
_SCALE = re.compile(r"(.+)\.(scale_weight|weight_scale)")  # ComfyUI's older name, and its newer one
_NOTES = re.compile(r"(.*\.)?(scaled_fp8|comfy_quant|scale_input|input_scale)|model_sampling\..*")


@dataclass(frozen=True)
class Weight:
    """A tensor as it is stored: plain, in fp8, or as GGUF's blocks. `scale` has a factor for each of its rows."""

    stored: Tensor
    scale: Tensor | None = None

    @property
    def packing(self) -> str | None:
        """`"fp8"`, `"GGUF"`, or None for 16 bits and more."""
        if hasattr(self.stored, "quant_type"):
            return "GGUF"
        return "fp8" if self.stored.dtype in _FP8 else None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.stored, "quant_shape", self.stored.shape))

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        if self.packing == "GGUF":
            from diffusers.quantizers.gguf.utils import dequantize_gguf_tensor

            return dequantize_gguf_tensor(self.stored).to(dtype)
        return (self.stored if self.scale is None else self.stored.float() * self.scale).to(dtype)


def read_weights(path: Path, model: Any) -> dict[str, Weight]:
    """The transformer's part of a file, converted for `model` unless it has that model's names already."""
    tensors = _read_gguf(path) if path.suffix.lower() == ".gguf" else _read_safetensors(path)
    prefixed = {name[found.end() :]: tensor for name, tensor in tensors.items() if (found := _PREFIX.match(name))}
    tensors = {name: tensor for name, tensor in (prefixed or tensors).items() if not _NOTES.fullmatch(name)}
    scales = _take_scales(tensors, path)
    if not tensors.keys() >= model.state_dict().keys():
        # The scales take their weights' places, so that they are renamed and split in the same way.
        stand_ins = {name: scales.get(name, tensor.to("meta")) for name, tensor in tensors.items()} if scales else {}
        tensors, scales = _converted(tensors, model, path), stand_ins and _converted(stand_ins, model, path)
    scales = {name: scale for name, scale in scales.items() if not scale.is_meta}
    return {name: Weight(tensor, scales.get(name)) for name, tensor in tensors.items()}


def refusal(path: Path, cause: str) -> InputError:
    return InputError(f"cannot use the transformer {str(path)!r}: {cause}")


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise refusal(path, f"it gives {one_line(error)}; check that its download is whole") from error


def _read_gguf(path: Path) -> dict[str, Tensor]:
    if fault := why_no_import("gguf", "pip install gguf"):
        raise refusal(path, fault)
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter
    from gguf import GGUFReader

    try:
        stored = GGUFReader(path, "c").tensors
    except (OSError, ValueError, IndexError, KeyError) as error:
        raise refusal(path, f"it gives {one_line(error)}; check that its download is whole") from error
    tensors = {}
    for entry in stored:
        kind, data = entry.tensor_type, torch.from_numpy(entry.data)
        if kind.name in ("F32", "F16", "BF16"):
            tensors[entry.name] = data.view(torch.bfloat16) if kind.name == "BF16" else data
        elif kind in SUPPORTED_GGUF_QUANT_TYPES:
            tensors[entry.name] = GGUFParameter(data, quant_type=kind)
        else:
            raise refusal(path, f"diffusers cannot run its {kind.name} weights; give one such as Q4_K_M or Q8_0")
    return tensors


def _take_scales(tensors: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Remove the scales, and return them under their weights' names. diffusers' own loader would drop them."""
    scales = {}
    for found in filter(None, map(_SCALE.fullmatch, list(tensors))):
        scale, weight = tensors.pop(found[0]), tensors.get(name := f"{found[1]}.weight")
        if weight is None or not weight.is_floating_point() or scale.numel() not in (1, len(weight)):
            raise refusal(
                path,
                f"{found[1]} is quantised in another way than fp8 with a scale for a tensor or a row; "
                "give a 16-bit, fp8 or GGUF file",
            )
        scales[name] = scale.float().reshape(-1).expand(len(weight)).reshape(-1, *[1] * (weight.dim() - 1))
    return scales


def _converted(tensors: dict[str, Tensor], model: Any, path: Path) -> dict[str, Tensor]:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    kind = type(model).__name__
    if any("lora" in name.lower() for name in tensors):
        raise refusal(path, "it is a LoRA; give it as --lora")
    if kind not in SINGLE_FILE_LOADABLE_CLASSES:
        raise refusal(path, f"it lacks diffusers' names for the weights of {kind}, and diffusers converts no others")
    try:
        return SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"](checkpoint=tensors, config=model.config)
    except (KeyError, ValueError, RuntimeError) as error:
        raise refusal(path, f"it is no {kind} that diffusers can convert ({one_line(error)})") from error

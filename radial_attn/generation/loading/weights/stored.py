"""Reading a file's tensors and metadata, with each quantised weight joined to its scale."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from radial_attn.errors import one_line
from radial_attn.generation.loading.weights.gguf_file import read_gguf
from radial_attn.generation.loading.weights.pth_file import read_pth
from radial_attn.generation.loading.weights.quantization_notes import OTHER_WAY, is_old_marker, join_scales
from radial_attn.generation.loading.weights.weight import FileFault, Weight

# ComfyUI's notes on how to compute: fixed scales for the inputs (we take each call's own), and a choice of attention.
_NOTES = re.compile(r"(.*\.)?(scale_input|input_scale|comfy_attention\.config)")
_NEAR_THE_TOP = 240  # scaling takes a layer's largest value to the top of fp8's range, and training seldom does


@dataclass(frozen=True)
class Stored:
    """`weights` is by the names in the file. `metadata` is that of a safetensors header."""

    weights: dict[str, Weight]
    metadata: dict[str, str]


def read_stored(paths: Iterable[Path], select: Callable[[str], str | None] = lambda name: name) -> Stored:
    """Read one file, or several that belong together.

    Args:
        paths: Files in the safetensors, GGUF or PyTorch format.
        select: Maps a tensor's name to the name to use, or to None if the tensor belongs to another component.

    Raises:
        FileFault: A file is damaged, or is quantised in a way that cannot be unpacked.
    """
    weights: dict[str, Weight] = {}
    metadata: dict[str, str] = {}
    for path in paths:
        try:
            read = {".gguf": read_gguf, ".pth": read_pth}.get(path.suffix.lower())
            own, header = (read(path), {}) if read else _read_safetensors(path)
        except (OSError, SafetensorError, ValueError, IndexError, KeyError) as error:
            raise FileFault(f"it gives {one_line(error)}; check that its download is whole") from error
        metadata |= header
        for key, weight in own.items():
            name = None if _NOTES.fullmatch(key) else select(key)
            if name is not None and weights.setdefault(name, weight) is not weight and not is_old_marker(name):
                raise FileFault(f"it holds {name} twice; save one model in each file")
    join_scales(weights, metadata, select)
    _check_values(weights)
    return Stored(weights, metadata)


def _read_safetensors(path: Path) -> tuple[dict[str, Weight], dict[str, str]]:
    with safe_open(path, "pt") as file:
        header = file.metadata() or {}
    return {name: Weight(tensor) for name, tensor in load_file(path).items()}, header


def _check_values(weights: dict[str, Weight]) -> None:
    """Refuse weights that are quantised, and whose scales are not in the file."""
    plain = {name: weight.stored for name, weight in weights.items() if weight.is_plain and name.endswith(".weight")}
    for name, values in plain.items():
        if not values.is_floating_point():
            raise FileFault(f"its {name}, of {values.dtype}, {OTHER_WAY}")
    unscaled = [name for name in plain if weights[name].packing and plain[name].dim() == 2]
    sampled = unscaled[:: max(1, len(unscaled) // 8)]  # reading every weight of a large file would take long
    full = [name for name in sampled if plain[name].bfloat16().abs().max() >= _NEAR_THE_TOP]
    has_scales = any(weight.has_scale for weight in weights.values())
    if len(full) > (0 if has_scales else len(sampled) / 2):
        raise FileFault(
            f"its {full[0]} fills the range of fp8, so it was scaled, and its scale is not in the file; "
            "give a file that holds its scales, as ComfyUI's do"
        )

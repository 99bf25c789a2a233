"""Reading a GGUF file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radial_attn.backends.machine import why_no_import
from radial_attn.generation.loading.weights.weight import FileFault, Weight

_HEAD_COUNTS = {".attn_q.": "llama.attention.head_count", ".attn_k.": "llama.attention.head_count_kv"}


def read_gguf(path: Path) -> dict[str, Weight]:
    if fault := why_no_import("gguf", "pip install gguf"):
        raise FileFault(fault)
    from gguf import GGUFReader

    reader, weights = GGUFReader(path, "c"), {}
    for entry in reader.tensors:
        weight = _weight(entry)
        # ComfyUI's converter reshapes a tensor whose rows are shorter than a block, and notes the shape that it had.
        if shape := _field(reader, f"comfy.gguf.orig_shape.{entry.name}"):
            weight = weight if weight.shape == tuple(shape) else Weight(weight.unpacked(torch.float32).reshape(shape))
        for layer, count in _HEAD_COUNTS.items() if _field(reader, "general.architecture") == "llama" else ():
            if layer in entry.name:
                heads = _field(reader, count) or _field(reader, _HEAD_COUNTS[".attn_q."])
                weight = weight.take(_rotary_halves(weight.shape[0], heads))
        weights[entry.name] = weight
    return weights


def _field(reader: Any, name: str) -> Any:
    field = reader.get_field(name)
    return field and field.contents()


def _weight(entry: Any) -> Weight:
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

    kind, data = entry.tensor_type, torch.from_numpy(entry.data)
    if kind in SUPPORTED_GGUF_QUANT_TYPES:
        return Weight(data.view(torch.bfloat16)) if kind.name == "BF16" else Weight(data, gguf_type=kind)
    if data.dtype == torch.uint8:  # the reader gives blocks as bytes, and plain numbers in their own type
        raise FileFault(f"diffusers cannot run its {kind.name} weights; give one such as Q4_K_M or Q8_0")
    return Weight(data)


def _rotary_halves(rows: int, heads: int | None) -> Tensor:
    """llama.cpp puts the two rows of a rotary pair side by side. transformers has them in the two halves of a head."""
    if not heads:
        raise FileFault("its metadata lacks Llama's number of heads; convert it again with llama.cpp")
    return torch.arange(rows).view(heads, -1, 2).transpose(1, 2).flatten()

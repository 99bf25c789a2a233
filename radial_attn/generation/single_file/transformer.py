"""`TransformerFile`: a file that is checked against the checkpoint's empty transformer, and then fills it."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from radial_attn.adapters.fp8 import block_linears
from radial_attn.backends.machine import why_no_import
from radial_attn.generation.checkpoint import Checkpoint
from radial_attn.generation.single_file.weights import Weight, read_weights, refusal

_PIECES, _PIECE_BYTES = 1024, 2**14


@dataclass(frozen=True)
class TransformerFile:
    """A file that fits the model.

    Attributes:
        expert: The name of the pipeline's component that it replaces.
        packed: The weights that stay quantised in memory, each with `"fp8"` or `"GGUF"`. They are those of the blocks'
            linear layers; the few others are unpacked.
    """

    file: Path
    expert: str
    packed: dict[str, str]

    @classmethod
    def checked(cls, file: Path, expert: str, checkpoint: Checkpoint) -> "TransformerFile":
        model = checkpoint.empty_transformer()
        weights = read_weights(file, model)
        if fault := _misfit(weights, model):
            raise refusal(
                file,
                f"{fault}, so it is not the whole transformer of this {checkpoint.preset.name}; "
                "give the --model that it was made from",
            )
        names = [f"{name}.weight" for name in block_linears(model) if not _stays_in_float32(name, model)]
        packed = {name: packing for name in names if (packing := weights[name].packing)}
        if "fp8" in packed.values() and (fault := why_no_import("torchao", "pip install torchao")):
            raise refusal(file, f"fp8 weights need torchao: {fault}")
        return cls(file, expert, packed)

    def load(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        """diffusers' `from_single_file` would unpack fp8, and round what `from_pretrained` keeps in float32."""
        model = checkpoint.empty_transformer()
        weights, state = read_weights(self.file, model), {}
        for name, empty in model.state_dict().items():
            if name not in self.packed:
                own = torch.float32 if _stays_in_float32(name, model) else dtype
                state[name] = weights[name].unpacked(own).reshape(empty.shape)
        for name in self.packed:
            path = name.removesuffix(".weight")
            model.set_submodule(path, _packed_linear(model.get_submodule(path), weights[name], dtype))
        model.load_state_dict(state, strict=False, assign=True)
        return model.requires_grad_(False).eval()

    def to_dict(self) -> dict[str, Any]:
        """Its digest is of evenly spread pieces, since these files hold tens of gigabytes."""
        size = self.file.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        with self.file.open("rb") as file:
            for start in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
                file.seek(start)
                digest.update(file.read(_PIECE_BYTES))
        return {"file": self.file.name, "fingerprint": digest.hexdigest()[:16], "expert": self.expert}


def _stays_in_float32(name: str, model: Any) -> bool:
    return not set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or ())


def _misfit(weights: dict[str, Weight], model: Any) -> str | None:
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if missing := [name for name in shapes if name not in weights]:
        return f"it lacks {len(missing)} of the model's {len(shapes)} weights, such as {missing[0]}"
    for name, shape in shapes.items():
        weight = weights[name]
        if not weight.packing and not weight.stored.is_floating_point():
            return f"its {name} is of {weight.stored.dtype}, which is neither a float nor GGUF"
        if [n for n in weight.shape if n != 1] != [n for n in shape if n != 1]:  # GGUF may drop an axis of one
            return f"its {name} is {list(weight.shape)}, where the model's is {list(shape)}"
    unused = model._keys_to_ignore_on_load_unexpected or ()
    if others := [name for name in weights if name not in shapes and not any(re.search(p, name) for p in unused)]:
        return f"the model has no place for {len(others)} of its tensors, such as {others[0]}"
    return None


def _packed_linear(layer: nn.Linear, weight: Weight, dtype: torch.dtype) -> nn.Linear:
    """The layer with a weight that diffusers or torchao unpacks for each forward."""
    if weight.packing == "GGUF":
        from radial_attn.generation.single_file.gguf_layer import GGUFLinear

        return GGUFLinear(layer, weight.stored)
    from torchao.quantization import Float8Tensor

    scale = torch.ones(layer.out_features, 1) if weight.scale is None else weight.scale.contiguous()
    packed = Float8Tensor(weight.stored, scale, block_size=[1, layer.in_features], dtype=dtype)
    layer.weight = nn.Parameter(packed, requires_grad=False)
    return layer

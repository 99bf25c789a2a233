"""`Savings`: speed and memory options outside attention, such as 8-bit linears, and their conflicts."""

from dataclasses import dataclass
from typing import Any

import torch

from radial_attn.adapters.diffusers.model_tree import EXPERTS, transformers_of
from radial_attn.adapters.linears.api import check_device, check_packings, quantize_linears, use_own_formats
from radial_attn.errors import InputError
from radial_attn.generation.loading.weights.model_file import ModelFile
from radial_attn.generation.options import Offload, Options
from radial_attn.generation.request.placement import Placement
from radial_attn.generation.request.step_cache import enable_step_cache


@dataclass(frozen=True)
class Savings:
    """The options of the same names. `files` are the single files that replace the model's components."""

    files: tuple[ModelFile, ...] = ()
    fp8_linears: bool = False
    step_cache: float | None = None
    vae_dtype: torch.dtype | None = None
    int8_linears: bool = False
    dequantize: bool = False

    @classmethod
    def of(cls, options: Options, files: tuple[ModelFile, ...]) -> "Savings":
        vae_dtype = getattr(torch, options.vae_dtype.value) if options.vae_dtype else None
        return cls(files, options.fp8_linears, options.step_cache, vae_dtype, options.int8_linears, options.dequantize)

    @property
    def linears(self) -> str | None:
        """The format that the transformer's linear layers are to be given."""
        return "int8" if self.int8_linears else "fp8" if self.fp8_linears else None

    def check(self, placement: Placement) -> None:
        """Refuse what would fail once the weights are loaded."""
        if not self.linears:
            return
        for file in self.files:
            check_packings(self.linears, file.packed.values() if file.component in EXPERTS else ())
        if self.fp8_linears and placement.dtype != torch.bfloat16:
            raise InputError(f"--fp8-linears runs in bfloat16, not {placement.dtype}; give --dtype bfloat16")
        check_device(self.linears, placement.device, placement.dtype)

    def apply(self, pipe: Any, placement: Placement) -> None:
        """Change a pipeline that has its LoRAs, and is not yet offloaded."""
        if self.linears:
            quantize_linears(pipe, self.linears, device=placement.device, move=placement.offload is Offload.none)
        elif not self.dequantize:
            use_own_formats(transformers_of(pipe), placement.device, placement.dtype)
        if self.step_cache is not None:
            for transformer in transformers_of(pipe):
                enable_step_cache(transformer, self.step_cache)
        if self.vae_dtype not in (None, torch.float32) and type(pipe.vae).__name__ == "AutoencoderKLWan":
            for layer in pipe.vae.modules():
                if isinstance(layer, torch.nn.Conv3d):  # cuDNN's 16-bit convolutions would transpose in every call
                    layer.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def to_dict(self) -> dict[str, Any]:
        """Only the options that are set, so that adding an option never changes a batch's file names."""
        files = [record for file in self.files for record in file.records()]
        record = {
            "transformers": [record for record in files if "expert" in record],
            "components": [record for record in files if "expert" not in record],
            "fp8_linears": self.fp8_linears,
            "int8_linears": self.int8_linears,
            "dequantize": self.dequantize,
            "step_cache": self.step_cache,
            "vae_dtype": self.vae_dtype and str(self.vae_dtype).removeprefix("torch."),
        }
        return {name: value for name, value in record.items() if value}

"""`Savings`: speed and memory options outside attention, such as fp8 and step caching, and their conflicts."""

from dataclasses import dataclass
from typing import Any

import torch

from radial_attn.adapters.diffusers.model_tree import transformers_of
from radial_attn.adapters.fp8 import check_fp8, quantize_linears
from radial_attn.backends.machine import arch_of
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

    @classmethod
    def of(cls, options: Options, files: tuple[ModelFile, ...]) -> "Savings":
        vae_dtype = getattr(torch, options.vae_dtype.value) if options.vae_dtype else None
        return cls(files, options.fp8_linears, options.step_cache, vae_dtype)

    def check(self, placement: Placement, compile: bool) -> None:
        """Refuse what would fail once the weights are loaded."""
        from diffusers.hooks import group_offloading

        moves_fp8 = hasattr(group_offloading, "_is_torchao_tensor")
        packings = {packing for file in self.files for packing in file.packed.values()}
        if self.fp8_linears:
            if "GGUF" in packings:
                raise InputError("--fp8-linears would quantise GGUF weights again; give an fp8 or a 16-bit file")
            if placement.dtype != torch.bfloat16:
                raise InputError(f"--fp8-linears runs in bfloat16, not {placement.dtype}; give --dtype bfloat16")
            check_fp8(placement.device)
            packings.add("fp8")
        if "fp8" in packings and placement.offload is Offload.group and not moves_fp8:
            raise InputError("--offload group moves fp8 weights from diffusers 0.38; upgrade, or use --offload model")
        if "fp8" in packings and compile and 0 < arch_of(placement.device) < 89:
            raise InputError("Triton compiles fp8 weights only for sm89 and later; leave out --compile, or use GGUF")

    def apply(self, pipe: Any, placement: Placement) -> None:
        """Change a pipeline that has its LoRAs, and is not yet offloaded."""
        for transformer in transformers_of(pipe):
            if self.fp8_linears:
                quantize_linears(transformer, placement.device)
            if self.step_cache is not None:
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
            "step_cache": self.step_cache,
            "vae_dtype": self.vae_dtype and str(self.vae_dtype).removeprefix("torch."),
        }
        return {name: value for name, value in record.items() if value}

"""Where a pipeline runs: its device, precision and offloading."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from radial_attn.adapters.upload import upload_weights
from radial_attn.backends import Problem, choose_backend
from radial_attn.backends.machine import default_dtype
from radial_attn.errors import InputError, one_line
from radial_attn.families import Preset
from radial_attn.generation.loading.modular import is_modular, offload_models
from radial_attn.generation.options import Dtype, Offload
from radial_attn.generation.ranks import Ranks
from radial_attn.runtime import Settings

_MOST_CPU_WEIGHTS = 5e8  # a transformer block has about 12 * width**2 parameters


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    offload: Offload

    def move(self, pipe: Any) -> None:
        if self.offload is Offload.model and is_modular(type(pipe)):
            offload_models(pipe, self.device)
        elif self.offload is Offload.model:
            pipe.enable_model_cpu_offload(device=self.device)
        elif self.offload is Offload.sequential:
            pipe.enable_sequential_cpu_offload(device=self.device)
        elif self.offload is Offload.group:
            self._offload_blocks(pipe)
        else:
            for part in pipe.components.values():
                if isinstance(part, torch.nn.Module):
                    upload_weights(part, self.device)
            pipe.to(self.device)

    def check_model(self, settings: Settings, preset: Preset) -> None:
        """Refuse now a backend that cannot run this model here, and warn of a large model on a CPU."""
        config = preset.config
        width = config["num_attention_heads"] * config["attention_head_dim"]
        if self.device.type == "cpu" and 12 * config["num_layers"] * width**2 > _MOST_CPU_WEIGHTS:
            cause = "" if torch.cuda.is_available() else f", as torch {torch.__version__} sees no CUDA GPU"
            warnings.warn(
                f"{preset.name} will run on the CPU{cause}. That needs tens of gigabytes of memory, and hours or days "
                "for a video; `radial-attn doctor` checks the GPU",
                stacklevel=2,
            )
        if settings.backend != "auto":  # which always finds one, and would wait here for its trial's kernel
            block = settings.block_size
            choose_backend(
                settings.backend, Problem(self.device, self.dtype, config["attention_head_dim"], block, block)
            )

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize()

    def _offload_blocks(self, pipe: Any) -> None:
        from diffusers.hooks import apply_group_offloading

        for name, part in pipe.components.items():
            if name == "text_encoder" and is_modular(type(pipe)):  # the pipeline calls the model inside it
                apply_group_offloading(part.model, self.device, offload_type="leaf_level")
            elif isinstance(part, torch.nn.Module) and name.startswith(("transformer", "text_encoder")):
                prefetch = self.device.type == "cuda" and name.startswith("transformer")
                # diffusers finds blocks only among a model's own children, and would move all 11 GB of a T5 at once.
                stack = part.encoder if type(part).__name__.endswith("T5EncoderModel") else part
                apply_group_offloading(
                    stack, self.device, offload_type="block_level", num_blocks_per_group=1, use_stream=prefetch
                )
            elif isinstance(part, torch.nn.Module):
                part.to(self.device)


def choose_placement(name: str | None, dtype: Dtype | None, offload: Offload, ranks: Ranks) -> Placement:
    """Check the options against this machine, and make the chosen GPU the current one."""
    device = _device(name, ranks)
    if offload is not Offload.none and device.type == "cpu":
        raise InputError("offloading moves weights between a GPU and the CPU, and this run has no GPU; leave it out")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return Placement(device, getattr(torch, dtype.value) if dtype else default_dtype(device), offload)


def _device(name: str | None, ranks: Ranks) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InputError(f"unknown device {name!r}; use cpu, cuda or a numbered GPU such as cuda:1") from None
    if device.type == "cuda":
        if ranks.count > 1 and device.index is not None:
            raise InputError("under torchrun each process takes its own GPU; choose them with CUDA_VISIBLE_DEVICES")
        device, count = torch.device("cuda", device.index or ranks.local_rank), torch.cuda.device_count()
        if device.index >= count:
            fix = "lower --nproc-per-node" if ranks.count > 1 else "choose another --device"
            raise InputError(f"there is no {device}: torch sees {count} CUDA GPUs; {fix}")
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use {device} ({one_line(error)}); choose another --device") from error
    return device

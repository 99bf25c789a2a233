"""What 8-bit linear layers cost: how far they move the output of a pretrained video transformer."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radial_attn.adapters.linears.api import FORMATS, check_device, layers_to_quantize, quantized
from radial_attn.backends import choose_backend
from radial_attn.benchmark.dense import dense_attention
from radial_attn.benchmark.vjepa import Encoder, check_clips, read_clip
from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid
from radial_attn.runtime import Runtime

_DENSITY = 0.15


@dataclass(frozen=True)
class LinearsResult:
    """`errors` has, for each change to the model, the relative L2 error of its output on each clip."""

    grid: TokenGrid
    errors: dict[str, list[float]]
    skipped: dict[str, str]


def measure_linears(
    videos: Sequence[Path],
    model: str,
    size: tuple[int, int, int],
    device: torch.device,
    progress: Callable[[str], None],
) -> LinearsResult:
    """Compare with the unchanged model, in the device's usual precision. Sparse attention is there for scale."""
    check_clips(videos, size[2])
    encoder = Encoder(model, size, device)
    clips, plain, dtype = [read_clip(path, size) for path in videos], encoder.module, encoder.problem.dtype

    def outputs(name: str, attention: Callable[..., Tensor] = dense_attention) -> list[Tensor]:
        def attend(layer: int, *tensors: Tensor) -> Tensor:
            return attention(*encoder.kernel_inputs(*tensors), scale=encoder.head_dim**-0.5)[..., : encoder.head_dim]

        progress(name)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return [encoder.run(clip, attend).float() for clip in clips]

    def errors_of(name: str, *attention: Any) -> dict[str, list[float]]:
        pairs = zip(outputs(name, *attention), exact, strict=True)
        return {name: [float((found - want).norm() / want.norm()) for found, want in pairs]}

    exact, skipped = outputs("the unchanged model"), {}
    errors: dict[str, list[float]] = {}
    for format in FORMATS:
        try:
            check_device(format, device, dtype)
        except InputError as error:
            skipped[format] = str(error)
            continue
        encoder.module = copy.deepcopy(plain)
        for name, layer in layers_to_quantize(encoder.module, format).items():
            encoder.module.set_submodule(name, quantized(layer, format, device))
        errors |= errors_of(f"{format} linears")
    encoder.module, backend = plain, choose_backend("auto", encoder.problem).name  # `auto` itself may run dense
    runtime = Runtime(pattern="adaptive", density=_DENSITY, dense_steps=0, dense_layers=0, backend=backend)
    errors |= errors_of(f"adaptive at {_DENSITY}", partial(runtime.attention, layer=0, grid=encoder.grid))
    return LinearsResult(encoder.grid, errors, skipped)

"""Limits, loading and offloading for MiniMax-H3, which diffusers runs as a `ModularPipeline`."""

from collections.abc import Mapping
from typing import Any

import torch

from radial_attn.errors import InputError
from radial_attn.families import Preset
from radial_attn.generation.options import Offload

MODULAR_PIPELINES = ("MiniMaxH3ModularPipeline",)


def is_modular(pipeline_class: Any) -> bool:
    return pipeline_class.__name__ in MODULAR_PIPELINES


def check_limits(pipeline_class: Any, preset: Preset, frames: int, fps: float, offload: Offload) -> None:
    pipe = pipeline_class()  # it holds no component yet
    if fps != pipe.fps:
        raise InputError(f"{preset.name} makes its sound for {pipe.fps} frames a second, not {fps:g}; leave out --fps")
    lengths = range(int(pipe.min_duration * fps), int(pipe.max_duration * fps) + 1)
    counts = [count for count in lengths if preset.whole_frames(count) == count]
    if frames not in counts:
        raise InputError(f"{preset.name} makes {counts[0]} to {counts[-1]} frames, not {frames}; change --frames")
    if offload is Offload.sequential:
        raise InputError("diffusers has no sequential offloading for a modular pipeline; use --offload group")


def assemble(pipeline_class: Any, index: Mapping[str, Any], components: Mapping[str, Any]) -> Any:
    """Build the pipeline from loaded components. diffusers' loader would download those that the index names."""
    pipe = pipeline_class()
    settings = {name: index[name] for name in pipe.config if name in index and not isinstance(index[name], list)}
    given = {name: value for name, value in {**settings, **components}.items() if value is not None}
    pipe.update_components(**{name: value for name, value in given.items() if not name.startswith("_")})
    return pipe


def offload_models(pipe: Any, device: torch.device) -> None:
    """Keep one model at a time on the device. diffusers' manager would keep all that fit, with no room to run."""
    from diffusers.modular_pipelines.components_manager import custom_offload_with_hook

    models = {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    hooks = [custom_offload_with_hook(name, model, device) for name, model in models.items()]
    for hook in hooks:
        for other in hooks:
            if other is not hook:
                hook.add_other_hook(other)

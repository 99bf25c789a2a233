"""Choosing a checkpoint's pipeline class for text-to-video, image-to-video or video-to-video."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from radial_attn.backends.machine import why_no_import
from radial_attn.errors import InputError
from radial_attn.generation.loading.checkpoint import Checkpoint
from radial_attn.generation.loading.modular import is_modular
from radial_attn.generation.options import Options

_FOR_WRITING_PROMPTS = {"processor", "prompt_enhancer", "duration_head"}  # LTX-2's optional components


@dataclass(frozen=True)
class Task:
    pipeline_class: Any

    @cached_property
    def parameters(self) -> Mapping[str, Any]:
        """The keywords of its call, each with its default."""
        if is_modular(self.pipeline_class):
            return self.pipeline_class().default_call_parameters
        return {name: p.default for name, p in inspect.signature(self.pipeline_class.__call__).parameters.items()}

    @property
    def makes_sound(self) -> bool:
        return self.takes("audio_latents")

    def takes(self, keyword: str) -> bool:
        return keyword in self.parameters

    def unused(self, checkpoint: Checkpoint) -> list[str]:
        """The checkpoint's components that would be downloaded and loaded for nothing."""
        if is_modular(self.pipeline_class):
            return ["transformer_ref"]
        used = inspect.signature(self.pipeline_class).parameters.keys() - _FOR_WRITING_PROMPTS
        return [name for name in checkpoint.components if name not in used]


def choose_task(checkpoint: Checkpoint, options: Options) -> Task:
    """The pipeline for the given inputs. An input that it would ignore is refused, as is a missing one."""
    import diffusers

    loading, source = checkpoint.family.loading, "image" if options.image else "video" if options.video else "text"
    # Some checkpoints serve several pipelines, and name only one of them.
    index = {**checkpoint.index, "_class_name": checkpoint.stock_pipeline}
    name = (loading.pipeline and loading.pipeline(index, source)) or checkpoint.stock_pipeline
    if not name.endswith("Pipeline") or not hasattr(diffusers, name):
        raise InputError(f"diffusers {diffusers.__version__} has no {name}{_why_unknown(checkpoint)}")
    task = Task(getattr(diffusers, name))
    if "Modular" in name and not is_modular(task.pipeline_class):
        raise InputError(f"generate does not run {name}; give the standard checkpoint, or use radial_attn.apply")

    needs = {key for key, default in task.parameters.items() if default is inspect.Parameter.empty}
    needs = needs - {"self", "prompt"} | ({"control_video"} & task.parameters.keys())
    if others := needs - {"image"}:
        raise InputError(
            f"{name} needs {', '.join(sorted(others))}, which generate cannot give it; use radial_attn.apply in Python"
        )
    last = loading.last_image(checkpoint.preset.config, checkpoint.index) if loading.last_image else "optional"
    takes_last, needs_last = task.takes("last_image") and last is not None, last == "needed"
    needs_image = "ImageToVideo" in name or "image" in needs
    for flag, given, taken, needed in (
        ("--image", options.image, task.takes("image") or task.takes("reference_images"), needs_image),
        ("--last-image", options.last_image, takes_last, needs_last),
        ("--video", options.video, "VideoToVideo" in name or task.takes("reference_images"), "VideoToVideo" in name),
        ("--strength", options.strength, "VideoToVideo" in name, False),
        ("--guidance", options.guidance, task.takes("guidance_scale") or "guider" in checkpoint.index, False),
        ("--negative-prompt", options.negative_prompt or None, task.takes("negative_prompt"), False),
        ("--guidance-2", options.guidance_2, checkpoint.index.get("boundary_ratio") is not None, False),
        ("--true-cfg", options.true_cfg, task.takes("true_cfg_scale"), False),
        ("--height", options.height, task.takes("height"), False),
        ("--width", options.width, task.takes("width"), False),
    ):
        if given is not None and not taken:
            raise InputError(f"this model's {name} takes no {flag}; leave it out, or choose another model")
        if given is None and needed:
            raise InputError(f"this model's {name} needs {flag}")
    if task.takes("image_crf") and (fault := why_no_import("av", "pip install av")):
        raise InputError(f"{name} compresses --image as its training clips were, with PyAV: {fault}")
    return task


def _why_unknown(checkpoint: Checkpoint) -> str:
    import diffusers

    def release(version: object) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", str(version))[:2]]

    saved_with = checkpoint.index.get("_diffusers_version")
    if release(saved_with) > release(diffusers.__version__):
        return f", and this model was saved with {saved_with}; upgrade diffusers"
    return (
        ": that class is another project's, and samples in its own way; run the model with that project, "
        "and call radial_attn.apply on its pipeline if it uses diffusers' transformer"
    )

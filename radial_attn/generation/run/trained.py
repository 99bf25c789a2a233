"""`load_trained`: a pipeline for `apply`, with the weights and the sampler that diffusers would drop."""

import os
from typing import Any

import torch

from radial_attn.errors import InputError
from radial_attn.generation.loading.checkpoint import SAMPLER_CLASSES, read_checkpoint
from radial_attn.generation.loading.components import load_components
from radial_attn.generation.loading.weights.sources import given_files, with_given_experts
from radial_attn.generation.options import Options
from radial_attn.generation.request.schedule import Schedule
from radial_attn.generation.request.task import Task
from radial_attn.generation.request.trained import as_trained
from radial_attn.runtime import Settings

_Path = str | os.PathLike[str]


def load_trained(
    model: _Path,
    *,
    transformer: _Path | None = None,
    transformer_2: _Path | None = None,
    scheduler: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Any:
    """Load a Wan model that was trained with VSA or SLA, or distilled by FastVideo, as a pipeline on the CPU.

    With VSA or SLA, the pipeline runs only after `apply`. Call a distilled one with `guidance_scale=1`, and with 3
    steps for FastWan or 4 for TurboDiffusion.

    Args:
        model: A folder, a Hugging Face id or a preset's name, as for `generate`.
        transformer: A file that replaces the model's transformer, such as TurboDiffusion's `.pth`.
        transformer_2: Likewise for Wan 2.2's low-noise expert.
        scheduler: As for `generate`. It is needed only for a single file with VSA, which does not say its sampler.
        dtype: That of the transformers and the text encoder.

    Raises:
        InputError: The model is not of this kind, or a file cannot be used.

    Example:
        >>> pipe = load_trained("FastVideo/FastWan2.1-T2V-1.3B-Diffusers").to("cuda")  # doctest: +SKIP
    """
    import diffusers

    options = Options.of(model=model, transformer=transformer, transformer_2=transformer_2, scheduler=scheduler)
    checkpoint = with_given_experts(read_checkpoint(str(model)), options)
    files = given_files(options, checkpoint)
    options = as_trained(options, Settings(), checkpoint, files)
    if not (options.settings or options.scheduler in SAMPLER_CLASSES) or not hasattr(
        diffusers, checkpoint.stock_pipeline
    ):
        raise InputError(
            f"no weights of VSA or SLA were found in {str(transformer or model)!r}, or it is no Wan pipeline; "
            "check that its download is whole, or load it with diffusers' from_pretrained"
        )
    task = Task(getattr(diffusers, checkpoint.stock_pipeline))
    dtypes = {"default": dtype, **dict.fromkeys(checkpoint.family.loading.float32, torch.float32)}
    schedule = Schedule.of(options.scheduler, None, options.steps or checkpoint.preset.steps, checkpoint, task)
    loaded = {"scheduler": schedule.scheduler(checkpoint)}
    return load_components(checkpoint, task.pipeline_class, dtypes, task.unused(checkpoint), loaded, files)

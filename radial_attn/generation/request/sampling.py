"""The keywords of a pipeline's call that set its steps and its guidance."""

import warnings
from typing import Any

from radial_attn.errors import InputError
from radial_attn.generation.loading.checkpoint import Checkpoint
from radial_attn.generation.options import Options
from radial_attn.generation.request.task import Task

_STRENGTH = 0.8


def sampling_arguments(options: Options, checkpoint: Checkpoint, task: Task) -> dict[str, Any]:
    """The caller must drop the keywords that are None or that the pipeline does not accept."""
    preset, negative = checkpoint.preset, options.negative_prompt
    steps, guidance = options.steps or preset.steps, options.guidance or preset.guidance
    strength = (options.strength or _STRENGTH) if "VideoToVideo" in task.pipeline_class.__name__ else None
    if strength and int(steps * strength) < 1:
        raise InputError(f"a strength of {strength:g} leaves none of the {steps} steps; raise --strength or --steps")
    is_stretched = checkpoint.scheduler.get("shift_terminal")  # one step cannot be both the first and the last
    if steps < (fewest := max(checkpoint.family.loading.min_steps, 2 if is_stretched else 1)):
        raise InputError(f"{checkpoint.family.name}'s schedule needs at least {fewest} steps; raise --steps")
    flag, scale = ("--true-cfg", options.true_cfg or 1) if task.takes("true_cfg_scale") else ("--guidance", guidance)
    if negative and scale <= 1:
        warnings.warn(f"the negative prompt has no effect unless {flag} is above 1", stacklevel=2)
    return {
        "num_inference_steps": steps,
        "guidance_scale": guidance,
        # --guidance alone sets both experts, as in diffusers: a distilled LoRA needs both at 1.
        "guidance_scale_2": options.guidance_2 or (None if options.guidance else preset.guidance_2),
        "true_cfg_scale": options.true_cfg,
        "negative_prompt": "" if negative is None and options.true_cfg else negative,
        "strength": strength,
        **_ltx2_guidance(guidance, checkpoint),
    }


def _ltx2_guidance(guidance: float, checkpoint: Checkpoint) -> dict[str, float]:
    """LTX-2 has CFG, spatio-temporal (STG) and modality guidance, for video and audio. A scale of 1 turns all off."""
    no_skipped_block = {"stg_scale": 0.0, "audio_stg_scale": 0.0}
    if guidance <= 1:
        others = ("audio_guidance_scale", "modality_scale", "audio_modality_scale")
        return {**no_skipped_block, **dict.fromkeys(others, 1.0)}
    # The first release's blocks cannot be skipped, and diffusers would run that forward all the same.
    return {} if checkpoint.preset.config.get("perturbed_attn") else no_skipped_block

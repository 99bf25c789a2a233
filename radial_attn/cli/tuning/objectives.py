"""What differs between the models that can be tuned: their encoders, their inputs and the layers that get a LoRA.

Both are rectified flows: from `(1 - sigma) * latents + sigma * noise`, they predict `noise - latents`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

TIMESTEPS = 1000


@dataclass(frozen=True)
class Objective:
    """One pipeline's training.

    Attributes:
        layers: A pattern for the names of the attention projections.
        conditions: From a pipeline, a caption and a device, the transformer's keywords beside latents and timestep.
        normalise: From a VAE's config and its latents, those that the transformer sees.
        vae_dtype: None for the transformer's.
    """

    layers: str
    conditions: Callable[[Any, str, torch.device], dict[str, Tensor]]
    normalise: Callable[[Any, Tensor], Tensor]
    vae_dtype: torch.dtype | None
    needs_tiles: bool


def _wan_conditions(pipe: Any, caption: str, device: torch.device) -> dict[str, Tensor]:
    # 512 is the length in the pipeline's call, and not this method's default.
    text, _ = pipe.encode_prompt(caption, do_classifier_free_guidance=False, max_sequence_length=512, device=device)
    return {"encoder_hidden_states": text}


def _wan_normalise(config: Any, latents: Tensor) -> Tensor:
    mean, std = (latents.new_tensor(values).view(-1, 1, 1, 1) for values in (config.latents_mean, config.latents_std))
    return (latents - mean) / std


def _hunyuan_conditions(pipe: Any, caption: str, device: torch.device) -> dict[str, Tensor]:
    text, pooled, mask = pipe.encode_prompt(caption, device=device)
    return {
        "encoder_hidden_states": text,
        "pooled_projections": pooled,
        "encoder_attention_mask": mask,
        "guidance": torch.tensor([1.0 * TIMESTEPS]),  # the plain flow is the distilled model's at a guidance of 1
    }


OBJECTIVES = {
    "WanPipeline": Objective(
        r"blocks\.\d+\.attn1\.(to_[qkv]|to_out\.0)", _wan_conditions, _wan_normalise, torch.float32, needs_tiles=False
    ),
    "HunyuanVideoPipeline": Objective(
        r"(single_)?transformer_blocks\.\d+\.attn\.(to_[qkv]|to_out\.0)",
        _hunyuan_conditions,
        lambda config, latents: latents * config.scaling_factor,
        None,
        needs_tiles=True,
    ),
}

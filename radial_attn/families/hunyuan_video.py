"""HunyuanVideo, from text or from an image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from radial_attn.families.family import Benchmark, Config, Family, Loading, Shard, Training, video_then_text
from radial_attn.families.preset import CAUTIOUS, Preset, transformer_size

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_PROMPT_TOKENS = 40  # the unpadded length of a benchmark's prompt

_FROM_TEXT = Preset(
    "hunyuan",
    "hunyuanvideo-community/HunyuanVideo",
    "HunyuanVideoTransformer3DModel",
    transformer_size(20, 24, num_single_layers=40, patch_size=2, patch_size_t=1, in_channels=16, out_channels=16),
    {"dense_steps": 12 / 50, "dense_layers": 0, "decay_factor": 0.95, "pattern": "hunyuan"},  # as published
    height=720, width=1280, frames=129, steps=50, guidance=6.0, fps=24, shift=7.0, published_shift=7.0, text_tokens=256,
)  # fmt: skip
_FROM_IMAGE = _FROM_TEXT.variant(
    "hunyuan-i2v", "hunyuanvideo-community/HunyuanVideo-I2V", {"image_condition_type": "token_replace"},
    settings=CAUTIOUS, shift=None, text_tokens=396,
)  # fmt: skip


def _choose_preset(config: Config, index: Config) -> Preset:
    if config.get("image_condition_type") == "latent_concat":  # the 33-channel checkpoint, which embeds no guidance
        return replace(_FROM_IMAGE, guidance=1.0)
    return _FROM_IMAGE if config.get("image_condition_type") else _FROM_TEXT


def _training_conditions(pipe: Any, caption: str, device: torch.device) -> dict[str, Tensor]:
    text, pooled, mask = pipe.encode_prompt(caption, device=device)
    return {
        "encoder_hidden_states": text,
        "pooled_projections": pooled,
        "encoder_attention_mask": mask,
        # At guidance 1 the guidance-distilled model predicts the unguided flow. Its input is the guidance x 1000.
        "guidance": pooled.new_full((1,), 1000).float(),
    }


def _normalize(config: Any, latents: Tensor) -> Tensor:
    return latents * config.scaling_factor


def _benchmark_conditions(preset: Preset, config: Any, noise: Callable[..., Tensor]) -> dict[str, Any]:
    mask = noise(preset.text_tokens).zero_()
    mask[:, :_PROMPT_TOKENS] = 1
    return {
        "encoder_hidden_states": noise(preset.text_tokens, config.text_embed_dim),
        "encoder_attention_mask": mask,
        "pooled_projections": noise(config.pooled_projection_dim),
        "guidance": noise().fill_(preset.guidance * 1000),
    }


HUNYUAN_VIDEO = Family(
    "HunyuanVideo",
    ("transformer_blocks.*.attn", "single_transformer_blocks.*.attn"),
    video_then_text,
    text_padding="masked",
    transformer_class=_FROM_TEXT.transformer_class,
    presets=(_FROM_TEXT, _FROM_IMAGE),
    choose_preset=_choose_preset,
    shard_plan=(
        Shard("rope", None, dim=0),
        Shard("transformer_blocks.0", "hidden_states"),
        Shard("transformer_blocks.*", "num_tokens"),  # image-to-video's count of first-frame tokens
        Shard("single_transformer_blocks.*", "num_tokens"),
    ),
    loading=Loading(tile_vae=True),
    training=Training(
        "HunyuanVideoPipeline",
        r"(single_)?transformer_blocks\.\d+\.attn\.(to_[qkv]|to_out\.0)",
        _training_conditions,
        _normalize,
        feed_forward=r"(single_)?transformer_blocks\.\d+\.(ff\.net\.(0\.proj|2)|proj_mlp|proj_out)",
    ),
    benchmark=Benchmark(1, _benchmark_conditions),  # it is guidance-distilled
    can_chunk=True,
)
FAMILIES = (HUNYUAN_VIDEO,)

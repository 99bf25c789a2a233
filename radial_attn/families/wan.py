"""Wan 2.1 and 2.2, and VACE, which adds a control branch to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from radial_attn.families.family import (
    Benchmark,
    Config,
    Family,
    Loading,
    Shard,
    Training,
    leading_true,
    patch_grid,
    with_exact_frames,
)
from radial_attn.families.preset import Preset, patch_shape, transformer_size
from radial_attn.grid import TokenGrid

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# The settings that Radial Attention's authors published.
_WAN21 = {"dense_steps": 12 / 50, "dense_layers": 1, "decay_factor": 0.2, "pattern": "wan"}
_WAN22 = {"dense_steps": 11 / 40, "dense_layers": 1, "decay_factor": 0.8, "pattern": "wan"}

_SMALL = Preset(
    "wan2.1-1.3b",
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "WanTransformer3DModel",
    transformer_size(30, 12, ffn_dim=8960, patch_size=(1, 2, 2), in_channels=16, out_channels=16, text_dim=4096),
    _WAN21,
    height=480, width=832, frames=81, steps=50, guidance=5.0, fps=16, shift=3.0, published_shift=3.0,
)  # fmt: skip
_LARGE = _SMALL.variant(
    "wan2.1-14b", "Wan-AI/Wan2.1-T2V-14B-Diffusers", transformer_size(40, 40, ffn_dim=13824),
    height=720, width=1280, shift=5.0,
)  # fmt: skip
_FROM_IMAGE = _LARGE.variant(
    "wan2.1-i2v-14b", "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers",
    {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}, steps=40, shift=None,
)  # fmt: skip
_EXPERTS = _LARGE.variant(
    "wan2.2-a14b", "Wan-AI/Wan2.2-T2V-A14B-Diffusers", {},
    settings=_WAN22, steps=40, guidance=4.0, guidance_2=3.0, shift=12.0,
)  # fmt: skip
_EXPERTS_FROM_IMAGE = _EXPERTS.variant(
    "wan2.2-i2v-a14b", "Wan-AI/Wan2.2-I2V-A14B-Diffusers", {"in_channels": 36},
    guidance=3.5, guidance_2=3.5, shift=5.0,
)  # fmt: skip
_TI2V = _LARGE.variant(
    "wan2.2-5b", "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    transformer_size(30, 24, ffn_dim=14336, in_channels=48, out_channels=48),
    settings=_WAN22, height=704, frames=121, fps=24, vae_stride=(4, 16), published_shift=5.0,
)  # fmt: skip
_VACE = "WanVACETransformer3DModel"
_VACE_SMALL = _SMALL.variant(
    "wan2.1-vace-1.3b", "Wan-AI/Wan2.1-VACE-1.3B-diffusers", {"vace_layers": tuple(range(0, 30, 2))},
    transformer_class=_VACE,
)  # fmt: skip
_VACE_LARGE = _LARGE.variant(
    "wan2.1-vace-14b", "Wan-AI/Wan2.1-VACE-14B-diffusers", {"vace_layers": tuple(range(0, 40, 5))},
    transformer_class=_VACE,
)  # fmt: skip


def _choose_preset(config: Config, index: Config, small: Preset = _SMALL, large: Preset = _LARGE) -> Preset:
    from_image = config.get("in_channels", 16) > (config.get("out_channels") or 16)
    if index.get("expand_timesteps") or config.get("in_channels") == 48:
        return _TI2V
    if index.get("boundary_ratio") is not None:
        return _EXPERTS_FROM_IMAGE if from_image else _EXPERTS
    if from_image:
        return _FROM_IMAGE
    return large if config.get("num_attention_heads", 40) > 12 else small


def _choose_vace_preset(config: Config, index: Config) -> Preset:
    return replace(_choose_preset(config, index, _VACE_SMALL, _VACE_LARGE), transformer_class=_VACE)


def _vace_grid(config: Any, inputs: Mapping[str, Any]) -> TokenGrid:
    """Reference images are the first latent frames. Only there is the control input zero beyond `in_channels`."""
    grid, control = patch_grid(config, inputs), inputs.get("control_hidden_states")
    if control is None:
        return grid
    has_control = control[:, config["in_channels"] :].any(dim=(0, 1, 3, 4))
    return with_exact_frames(grid, first=leading_true(~has_control.bool()) // patch_shape(config)[0])


def _pipeline(index: Config, source: str) -> str | None:
    if index.get("_class_name") != "WanPipeline":
        return None
    if index.get("expand_timesteps"):
        return "WanImageToVideoPipeline" if source == "image" else None
    return "WanVideoToVideoPipeline" if source == "video" and index.get("boundary_ratio") is None else None


def _last_image(config: Config, index: Config) -> str | None:
    if config.get("pos_embed_seq_len"):  # Wan 2.1's first-and-last-frame model always embeds two images
        return "needed"
    return None if config.get("image_dim") or index.get("expand_timesteps") else "optional"


def _after_loading(pipe: Any, preset: Preset) -> None:
    """Correct the scale factor. Wan's video-to-video pipeline ignores the VAE's patch size, which our demo uses."""
    pipe.vae_scale_factor_spatial = preset.vae_stride[1]


def _training_conditions(pipe: Any, caption: str, device: torch.device) -> dict[str, Tensor]:
    # The pipeline's `__call__` pads to 512 tokens, but `encode_prompt` has a different default.
    text, _ = pipe.encode_prompt(caption, do_classifier_free_guidance=False, max_sequence_length=512, device=device)
    return {"encoder_hidden_states": text}


def _normalize(config: Any, latents: Tensor) -> Tensor:
    mean, std = (latents.new_tensor(values).view(-1, 1, 1, 1) for values in (config.latents_mean, config.latents_std))
    return (latents - mean) / std


def _benchmark_conditions(preset: Preset, config: Any, noise: Callable[..., Tensor]) -> dict[str, Any]:
    image = noise(257, config.image_dim) if config.image_dim else None
    return {"encoder_hidden_states": noise(512, config.text_dim), "encoder_hidden_states_image": image}


WAN = Family(
    "Wan",
    ("blocks.*.attn1",),
    patch_grid,
    transformer_class=_SMALL.transformer_class,
    presets=(_SMALL, _LARGE, _FROM_IMAGE, _EXPERTS, _EXPERTS_FROM_IMAGE, _TI2V),
    choose_preset=_choose_preset,
    shard_plan=(
        Shard("", "timestep"),  # TI2V has a timestep for each token
        Shard("rope", None),
        Shard("blocks.0", "hidden_states"),
    ),
    # Wan's authors run the VAE and the image encoder in float32.
    loading=Loading(("vae", "image_encoder"), pipeline=_pipeline, last_image=_last_image, after_loading=_after_loading),
    training=Training(
        "WanPipeline",
        r"blocks\.\d+\.attn1\.(to_[qkv]|to_out\.0)",
        _training_conditions,
        _normalize,
        feed_forward=r"blocks\.\d+\.ffn\.net\.(0\.proj|2)",
    ),
    benchmark=Benchmark(2, _benchmark_conditions),
    can_chunk=True,
    token_arguments=("hidden_states", "temb"),
)
WAN_VACE = replace(
    WAN,
    name="Wan VACE",
    grid=_vace_grid,
    side_attention=("vace_blocks.*.attn1",),
    transformer_class=_VACE,
    presets=(_VACE_SMALL, _VACE_LARGE),
    choose_preset=_choose_vace_preset,
    shard_plan=(
        *WAN.shard_plan,
        Shard("vace_blocks.0", "hidden_states"),
        Shard("vace_blocks.0", "control_hidden_states"),
    ),
    training=None,
    benchmark=None,
    token_arguments=("hidden_states", "control_hidden_states"),
)
FAMILIES = (WAN, WAN_VACE)

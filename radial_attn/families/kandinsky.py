"""Kandinsky 5, and Kandinsky 6, whose audio has separate attention. Their latents are channels-last."""

from collections.abc import Mapping
from typing import Any

from radial_attn.errors import InputError
from radial_attn.families.family import Config, Family, Loading, grid_of_latents, leading_true, with_exact_frames
from radial_attn.families.preset import CAUTIOUS, Preset
from radial_attn.grid import TokenGrid

_NABLA = (
    "this Kandinsky 5 checkpoint runs NABLA, a sparse attention of its own that it was trained with, and the two do "
    "not combine; run it without radial_attn, or take one whose attention_type is 'regular'"
)

_LITE = Preset(
    "kandinsky5",
    "kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers",
    "Kandinsky5Transformer3DModel",
    {
        "num_visual_blocks": 32, "num_text_blocks": 2, "model_dim": 1792, "ff_dim": 7168, "axes_dims": (16, 24, 24),
        "patch_size": (1, 2, 2), "in_visual_dim": 16, "out_visual_dim": 16, "visual_cond": True,
    },
    CAUTIOUS,
    height=512, width=768, frames=121, steps=50, guidance=5.0, fps=24,
)  # fmt: skip


def _choose_preset(config: Config, index: Config) -> Preset:
    if config.get("attention_type") == "nabla":
        raise InputError(_NABLA)
    return _LITE


def _grid(config: Config, inputs: Mapping[str, Any]) -> TokenGrid:
    if inputs.get("sparse_params") is not None:
        raise InputError(_NABLA)
    return grid_of_latents(config, inputs["hidden_states"].shape[1:4])


def _grid_with_reference(config: Config, inputs: Mapping[str, Any]) -> TokenGrid:
    """The conditioning image is an extra frame at the end, with a nonzero token type."""
    types = inputs["visual_token_type_ids"]
    references = 0 if types is None else leading_true(types.any(0).flip(0))
    return with_exact_frames(_grid(config, inputs), last=references)


KANDINSKY_5 = Family(
    "Kandinsky 5",
    ("visual_transformer_blocks.*.self_attention",),
    _grid,
    transformer_class=_LITE.transformer_class,
    presets=(_LITE,),
    choose_preset=_choose_preset,
    loading=Loading(tile_vae=True),
    unpadded_text=True,
)
KANDINSKY_6 = Family(
    "Kandinsky 6",
    ("visual_transformer_blocks.*.video_dec_block.self_attention",),
    _grid_with_reference,
    transformer_class="Kandinsky6Transformer3DModel",
)
FAMILIES = (KANDINSKY_5, KANDINSKY_6)

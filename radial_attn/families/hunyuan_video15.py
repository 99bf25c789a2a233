"""HunyuanVideo 1.5."""

from collections.abc import Mapping
from typing import Any

from radial_attn.families.family import Config, Family, Loading, patch_grid
from radial_attn.families.preset import CAUTIOUS, Preset, transformer_size
from radial_attn.grid import TokenGrid

_PRESET = Preset(
    "hunyuan1.5",
    "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v",
    "HunyuanVideo15Transformer3DModel",
    transformer_size(54, 16, patch_size=1, patch_size_t=1, in_channels=65, out_channels=32),
    CAUTIOUS,
    height=480, width=848, frames=121, steps=50, guidance=6.0, fps=24, vae_stride=(4, 16), text_tokens=1985,
)  # fmt: skip


def _grid(config: Config, inputs: Mapping[str, Any]) -> TokenGrid:
    return patch_grid(config, inputs, ("encoder_hidden_states", "encoder_hidden_states_2", "image_embeds"))


HUNYUAN_VIDEO_15 = Family(
    "HunyuanVideo 1.5",
    ("transformer_blocks.*.attn",),
    _grid,
    text_padding="squared",
    transformer_class=_PRESET.transformer_class,
    presets=(_PRESET,),
    loading=Loading(tile_vae=True),
    can_chunk=True,
)
FAMILIES = (HUNYUAN_VIDEO_15,)

"""Mochi 1."""

from radial_attn.families.family import Family, Loading, video_then_text
from radial_attn.families.preset import CAUTIOUS, Preset, transformer_size

_PRESET = Preset(
    "mochi",
    "genmo/mochi-1-preview",
    "MochiTransformer3DModel",
    transformer_size(48, 24, patch_size=2, in_channels=12),
    CAUTIOUS,
    height=480, width=848, frames=163, steps=64, guidance=4.5, fps=30, vae_stride=(6, 8), text_tokens=256,
)  # fmt: skip

MOCHI = Family(
    "Mochi",
    ("transformer_blocks.*.attn1",),
    video_then_text,
    text_padding="trimmed",
    transformer_class=_PRESET.transformer_class,
    presets=(_PRESET,),
    loading=Loading(tile_vae=True, min_steps=2),
    can_chunk=True,
)
FAMILIES = (MOCHI,)

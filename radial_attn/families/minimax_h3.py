"""MiniMax-H3. One sequence holds its text, its key frames or references, its audio and then its video."""

from collections.abc import Mapping
from typing import Any

from radial_attn.families.family import Config, Family, Loading, grid_of_positions
from radial_attn.families.preset import CAUTIOUS, Preset, transformer_size
from radial_attn.grid import TokenGrid

# The model is guidance-distilled. `text_tokens` counts only the audio tokens; the prompt adds more.
_PRESET = Preset(
    "minimax-h3",
    "MiniMaxAI/MiniMax-H3",
    "MiniMaxH3Transformer3DModel",
    transformer_size(50, 56, hidden_size=5376, ffn_dim=14336, patch_size=(1, 2, 2), in_channels=24),
    CAUTIOUS,
    height=768, width=1344, frames=124, steps=50, guidance=1.0, fps=24, vae_stride=(4, 16), vae_clip=(17, 3),
    text_tokens=414, text_first=True,
)  # fmt: skip


def _grid(config: Config, inputs: Mapping[str, Any]) -> TokenGrid:
    """`video_indices` also lists key frames and references. The video is its last contiguous run."""
    places, positions = inputs["video_indices"].cpu(), inputs["position_ids"].cpu()
    breaks = (places.diff() != 1).nonzero()[:, 0] + 1
    video = places[int(breaks[-1]) if len(breaks) else 0 :]
    return grid_of_positions(len(positions), int(video[0]), positions[video, 0], positions[video, 2], "position_ids")


MINIMAX_H3 = Family(
    "MiniMax-H3",
    ("transformer_blocks.*.attn",),
    _grid,
    transformer_class=_PRESET.transformer_class,
    presets=(_PRESET,),
    loading=Loading(min_steps=2),
    unpadded_text=True,
    dtype_module="transformer_blocks.0.norm1",  # its latents stay in float32
    can_chunk=True,
)
FAMILIES = (MINIMAX_H3,)

"""FramePack: HunyuanVideo with a compressed history before the video, and image and text tokens after it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from radial_attn.families.family import Config, Family, patch_grid
from radial_attn.families.hunyuan_video import HUNYUAN_VIDEO
from radial_attn.grid import TokenGrid, ceil_div

# The latent frames, rows and columns that make one token of each part of the history.
_HISTORY = {"latents_clean": (1, 2, 2), "latents_history_2x": (2, 4, 4), "latents_history_4x": (4, 8, 8)}


def _grid(config: Config, inputs: Mapping[str, Any]) -> TokenGrid:
    history = sum(
        math.prod(map(ceil_div, inputs[name].shape[2:], patch))
        for name, patch in _HISTORY.items()
        if inputs[name] is not None
    )
    return replace(patch_grid(config, inputs, ("image_embeds", "encoder_hidden_states")), leading_tokens=history)


FRAMEPACK = Family(
    "FramePack",
    HUNYUAN_VIDEO.attention,
    _grid,
    text_padding="trimmed",  # with one prompt; a batch passes a key mask instead, which also works
    transformer_class="HunyuanVideoFramepackTransformer3DModel",
    unpadded_text=True,
    can_chunk=True,
)
FAMILIES = (FRAMEPACK,)

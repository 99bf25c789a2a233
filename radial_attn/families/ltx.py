"""LTX-Video."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from radial_attn.families.family import Config, Family, Loading, grid_of_positions
from radial_attn.families.preset import CAUTIOUS, Preset, transformer_size
from radial_attn.grid import TokenGrid

if TYPE_CHECKING:
    from torch import Tensor

_PRESET = Preset(
    "ltx",
    "Lightricks/LTX-Video",
    "LTXVideoTransformer3DModel",
    transformer_size(28, 32, 64, patch_size=1, patch_size_t=1, in_channels=128, out_channels=128),
    CAUTIOUS,
    height=512, width=704, frames=161, steps=50, guidance=3.0, fps=25, vae_stride=(8, 32),
)  # fmt: skip


def _grid(config: Any, inputs: Mapping[str, Any]) -> TokenGrid:
    if inputs.get("video_coords") is not None:
        return _grid_of_coordinates(inputs["video_coords"][0].cpu())
    return TokenGrid(inputs["num_frames"], inputs["height"] * inputs["width"], columns=inputs["width"])


def _grid_of_coordinates(coordinates: Tensor) -> TokenGrid:
    """The grid from each token's (time, row, column). Time restarts between conditioning frames and the video.

    The video is the longest run of non-decreasing time that starts at zero. The first one wins a tie.
    """
    time = coordinates[0]
    stretches = pairwise([0, *((time.diff() < 0).nonzero()[:, 0] + 1).tolist(), len(time)])
    start, end = max(stretches, key=lambda stretch: (bool(time[stretch[0]] == 0), stretch[1] - stretch[0]))
    return grid_of_positions(len(time), start, time[start:end], coordinates[2, start:end], "video_coords")


def _pipeline(index: Config, source: str) -> str | None:
    return "LTXImageToVideoPipeline" if index.get("_class_name") == "LTXPipeline" and source == "image" else None


LTX = Family(
    "LTX-Video",
    ("transformer_blocks.*.attn1",),
    _grid,
    transformer_class=_PRESET.transformer_class,
    presets=(_PRESET,),
    loading=Loading(pipeline=_pipeline),
)
FAMILIES = (LTX,)

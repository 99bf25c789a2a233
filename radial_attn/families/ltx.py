"""LTX-Video."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from radial_attn.errors import InputError
from radial_attn.families.family import Config, Family, Loading, grid_within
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
    """From each token's (time, row, column). Time restarts where conditioning frames and the video meet.

    The video is the longest stretch of rising time that starts at zero; of two such, the first.
    """
    time = coordinates[0]
    stretches = pairwise([0, *((time.diff() < 0).nonzero()[:, 0] + 1).tolist(), len(time)])
    start, end = max(stretches, key=lambda stretch: (bool(time[stretch[0]] == 0), stretch[1] - stretch[0]))
    counts = time[start:end].unique_consecutive(return_counts=True)[1]
    if (counts != counts[0]).any():
        raise InputError("video_coords must list the video frame by frame, with as many tokens in each frame")
    frame = int(counts[0])
    return grid_within(len(time), start, len(counts), frame, len(coordinates[2, start : start + frame].unique()))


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

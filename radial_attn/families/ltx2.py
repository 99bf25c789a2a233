"""LTX-2, 2.3 and 2.5. Their audio has separate attention, which stays dense."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from radial_attn.errors import InputError
from radial_attn.families.family import Config, Family, Loading, grid_within
from radial_attn.families.preset import CAUTIOUS, Preset, transformer_size
from radial_attn.grid import TokenGrid

if TYPE_CHECKING:
    from torch import Tensor

_FIRST = Preset(
    "ltx2",
    "Lightricks/LTX-2",
    "LTX2VideoTransformer3DModel",
    transformer_size(48, 32, patch_size=1, patch_size_t=1, in_channels=128, out_channels=128, rope_type="split"),
    CAUTIOUS,
    height=512, width=768, frames=121, steps=40, guidance=3.0, fps=24, vae_stride=(8, 32),
)  # fmt: skip
_SWITCHES = ("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod", "perturbed_attn")
_LATER = _FIRST.variant(
    "ltx2.3", "diffusers/LTX-2.3-Diffusers", {**dict.fromkeys(_SWITCHES, True), "use_prompt_embeddings": False},
    steps=30,
)  # fmt: skip


def _choose_preset(config: Config, index: Config) -> Preset:
    return _LATER if config.get("cross_attn_mod") else _FIRST


def _grid(config: Config, inputs: Mapping[str, Any]) -> TokenGrid:
    if inputs["video_coords"] is None:
        return TokenGrid(inputs["num_frames"], inputs["height"] * inputs["width"], columns=inputs["width"])
    return _grid_of_extents(inputs["video_coords"][0].cpu())


def _grid_of_extents(extents: Tensor) -> TokenGrid:
    """The grid from `[3, tokens, 2]`, which says where each token starts and ends in time, rows and columns.

    The video is the longest run of consecutive frames of one size, and the first one wins a tie. Key frames and an
    IC-LoRA's references come after it, and start at times that it has already covered.
    """
    if extents.dim() != 3:
        raise InputError(f"video_coords must be [batch, 3, tokens, 2], and one item has {list(extents.shape)}")
    (begins, ends), (row, column) = extents[0].unbind(1), extents[1:, :, 0]
    is_new_frame = (begins.diff() != 0) | (row.diff() < 0) | ((row.diff() == 0) & (column.diff() <= 0))
    starts = [0, *(is_new_frame.nonzero()[:, 0] + 1).tolist()]
    frames = list(pairwise([*starts, len(row)]))
    middles, last_ends = ((begins + ends) / 2)[starts].tolist(), ends[starts].tolist()
    runs = [[frames[0]]]
    for (before, frame), middle, last_end in zip(pairwise(frames), middles[1:], last_ends, strict=False):
        if middle > last_end and frame[1] - frame[0] == before[1] - before[0]:
            runs[-1].append(frame)
        else:
            runs.append([frame])
    video = max(runs, key=lambda run: run[-1][1] - run[0][0])
    start, end = video[0]
    return grid_within(len(row), start, len(video), end - start, len(column[start:end].unique()))


def _skipped_layers(config: Config, inputs: Mapping[str, Any]) -> Collection[int]:
    """The blocks in which spatio-temporal guidance replaces attention with V. None do if a sample is unperturbed."""
    kept = inputs.get("perturbation_mask")
    if not config.get("perturbed_attn") or (kept is not None and kept.any()):
        return ()
    return inputs.get("spatio_temporal_guidance_blocks") or ()


def _why_dense(config: Config, inputs: Mapping[str, Any]) -> str | None:
    if inputs.get("video_self_attention_mask") is None:
        return None
    return (
        "the references come with a weight for each pair of tokens, which sparse attention cannot apply; leave out "
        "conditioning_attention_mask, and leave conditioning_attention_strength at 1"
    )


def _pipeline(index: Config, source: str) -> str | None:
    return "LTX2ImageToVideoPipeline" if index.get("_class_name") == "LTX2Pipeline" and source == "image" else None


LTX_2 = Family(
    "LTX-2",
    ("transformer_blocks.*.attn1",),
    _grid,
    transformer_class=_FIRST.transformer_class,
    presets=(_FIRST, _LATER),
    choose_preset=_choose_preset,
    loading=Loading(tile_vae=True, pipeline=_pipeline),
    skipped_layers=_skipped_layers,
    why_dense=_why_dense,
    can_chunk=True,
)
FAMILIES = (LTX_2,)

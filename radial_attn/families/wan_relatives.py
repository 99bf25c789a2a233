"""Wan Animate, SkyReels-V2 and ChronoEdit, which have Wan's blocks and transformer classes of their own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from radial_attn.families.family import Config, Family, leading_true, patch_grid, with_exact_frames
from radial_attn.families.wan import WAN
from radial_attn.grid import TokenGrid

_ATTENTION = ("blocks.*.attn1",)


def _animate_grid(config: Config, inputs: Mapping[str, Any]) -> TokenGrid:
    """The first latent frames hold the character image and the previous segment's end. Their mask channels are 1."""
    channels = config["latent_channels"]
    is_given = inputs["hidden_states"][:, channels:-channels].all(dim=(0, 1, 3, 4))
    return with_exact_frames(patch_grid(config, inputs), first=max(1, leading_true(is_given)))


def _chronoedit_grid(config: Config, inputs: Mapping[str, Any]) -> TokenGrid:
    """The first latent frame is the image to edit."""
    return with_exact_frames(patch_grid(config, inputs), first=1)


def _skyreels_grid(config: Config, inputs: Mapping[str, Any]) -> TokenGrid:
    """Under diffusion forcing each frame has its own timestep. The leading frames with the lowest are the history."""
    grid, timestep = patch_grid(config, inputs), inputs["timestep"]
    if inputs["enable_diffusion_forcing"]:
        grid = with_exact_frames(grid, first=leading_true(timestep[0] == timestep[0].min()))
    chunk_frames = config.get("num_frame_per_block", 1)  # with 1, the model has no causal mask
    return replace(grid, causal=chunk_frames * grid.tokens_per_frame) if chunk_frames > 1 else grid


_CHUNKED: dict[str, Any] = {"can_chunk": True, "token_arguments": WAN.token_arguments}
FAMILIES = (
    Family("Wan Animate", _ATTENTION, _animate_grid, transformer_class="WanAnimateTransformer3DModel", **_CHUNKED),
    Family("SkyReels-V2", _ATTENTION, _skyreels_grid, transformer_class="SkyReelsV2Transformer3DModel"),
    Family("ChronoEdit", _ATTENTION, _chronoedit_grid, transformer_class="ChronoEditTransformer3DModel", **_CHUNKED),
)

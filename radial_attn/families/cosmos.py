"""Cosmos Predict 1, 2 and 2.5, and Transfer 2.5."""

from collections.abc import Mapping
from typing import Any

from radial_attn.families.family import Config, Family, leading_true, patch_grid, with_exact_frames
from radial_attn.families.preset import patch_shape
from radial_attn.grid import TokenGrid


def _grid(config: Config, inputs: Mapping[str, Any]) -> TokenGrid:
    """`condition_mask` marks the first latent frames, which hold the conditioning image or clip."""
    grid, given = patch_grid(config, inputs), inputs["condition_mask"]
    if given is None:
        return grid
    return with_exact_frames(grid, first=leading_true(given.any(dim=(0, 1, 3, 4))) // patch_shape(config)[0])


FAMILIES = (Family("Cosmos", ("transformer_blocks.*.attn1",), _grid, transformer_class="CosmosTransformer3DModel"),)

"""The methods of sparse attention. Each has a folder or a module here, which offers it by name in `MASKS`."""

from collections.abc import Mapping
from types import MappingProxyType

from torch import Tensor

from radial_attn.discovery import declared
from radial_attn.errors import InputError
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.layout.device_layout import DeviceLayout
from radial_attn.masks import base
from radial_attn.masks.base import Attended, AttentionCall, Mask, Plan, Selection, Selector
from radial_attn.masks.fixed import FixedMask, FixedSelector
from radial_attn.masks.radial.mask import RadialMask
from radial_attn.masks.radial.rule import RadialPattern
from radial_attn.masks.support import Use
from radial_attn.masks.trained import TrainedMask

__all__ = ["Attended", "AttentionCall", "FixedSelector", "Mask", "Plan", "Selection", "Selector", "Use"]

vars(base)["FixedSelector"] = FixedSelector  # where stored pickles of a user's own mask name it

RADIAL = "radial"  # the `pattern` that stands for the radial mask of the model's preset
MASKS: Mapping[str, Mask] = MappingProxyType(
    {name: mask for masks in declared(__name__, "MASKS") for name, mask in masks.items()}
)
TRAINED_MASKS = tuple(mask for mask in MASKS.values() if isinstance(mask, TrainedMask))


def find_mask(pattern: object) -> Mask:
    """The mask that a value of the setting `pattern` stands for."""
    if isinstance(pattern, Mask):
        return pattern
    if isinstance(pattern, BlockLayout):
        return FixedMask(pattern)
    if isinstance(pattern, RadialPattern) or (isinstance(pattern, str) and pattern == RADIAL):
        return RadialMask()
    if isinstance(pattern, str) and pattern in MASKS:
        return MASKS[pattern]
    if isinstance(pattern, Tensor | DeviceLayout):
        raise InputError(
            f"pattern takes no {type(pattern).__name__}; use BlockLayout.from_dense for fixed blocks, or a Mask that "
            "selects a DeviceLayout in each call"
        )
    names = ", ".join(map(repr, (RADIAL, *MASKS)))
    raise InputError(f"unknown pattern {pattern!r}; use {names}, a RadialPattern, a BlockLayout or a Mask")

"""Masks: the rules for which blocks are computed. A module of this folder offers its own, by name, in `MASKS`."""

from collections.abc import Mapping
from types import MappingProxyType

from torch import Tensor

from radial_attn.discovery import declared
from radial_attn.errors import InputError
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.layout.device_layout import DeviceLayout
from radial_attn.masks.base import AttentionCall, FixedMask, FixedSelector, Mask, Selection, Selector
from radial_attn.masks.radial.mask import RadialMask
from radial_attn.masks.radial.rule import RadialPattern

__all__ = ["AttentionCall", "FixedSelector", "Mask", "Selection", "Selector"]

MASKS: Mapping[str, Mask] = MappingProxyType(
    {name: mask for masks in declared(__name__, "MASKS") for name, mask in masks.items()}
)


def find_mask(pattern: object) -> Mask:
    """The mask that a value of the setting `pattern` stands for."""
    if isinstance(pattern, Mask):
        return pattern
    if isinstance(pattern, BlockLayout):
        return FixedMask(pattern)
    if isinstance(pattern, RadialPattern):
        return RadialMask()
    if isinstance(pattern, str) and pattern in MASKS:
        return MASKS[pattern]
    if isinstance(pattern, Tensor | DeviceLayout):
        raise InputError(
            f"pattern takes no {type(pattern).__name__}; use BlockLayout.from_dense for fixed blocks, or a Mask that "
            "selects a DeviceLayout in each call"
        )
    raise InputError(
        f"unknown pattern {pattern!r}; use {', '.join(map(repr, MASKS))}, a RadialPattern, a BlockLayout or a Mask"
    )

"""Adaptive attention, which finds its blocks from the contents of each call."""

from radial_attn.masks.adaptive.mask import MASKS

__all__ = ["MASKS"]

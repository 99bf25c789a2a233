"""The radial mask of Li et al., with its recall budget and calibrations."""

from radial_attn.masks.radial.mask import MASKS

__all__ = ["MASKS"]

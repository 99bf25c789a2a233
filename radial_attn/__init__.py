"""Radial Attention: O(n log n) sparse attention for video diffusion (Li et al., arXiv 2506.19852)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from radial_attn.attention import sparse_attention
from radial_attn.errors import BackendError, InputError, RadialError
from radial_attn.layout import BlockLayout
from radial_attn.mask import RadialPattern, radial_layout

if TYPE_CHECKING:
    from radial_attn.adapters import Family, TokenGrid, apply, parallelize

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "BlockLayout",
    "Family",
    "InputError",
    "RadialError",
    "RadialPattern",
    "TokenGrid",
    "apply",
    "parallelize",
    "radial_layout",
    "sparse_attention",
]


def __getattr__(name: str) -> Any:
    # The adapters import diffusers, so they load on first use.
    if name in __all__:
        return getattr(import_module("radial_attn.adapters"), name)
    raise AttributeError(f"module 'radial_attn' has no attribute {name!r}")

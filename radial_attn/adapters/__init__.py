"""Adapters connect a host, such as diffusers or ComfyUI, to a `Runtime`.

An adapter finds the denoising step, the layer and the token grid of each attention call, and passes the call on.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from radial_attn.adapters.diffusers.api import Handle, apply, parallelize

__all__ = ["Handle", "apply", "parallelize"]


def __getattr__(name: str) -> Any:
    """Import the diffusers adapter on first use, so that other hosts never load it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from radial_attn.adapters.diffusers import api

    return getattr(api, name)

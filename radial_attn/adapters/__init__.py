"""Adapters find the step, the layer and the grid in a host, and hand its attention calls to a `Runtime`."""

from typing import TYPE_CHECKING

from radial_attn import imports
from radial_attn.families import Family
from radial_attn.grid import TokenGrid
from radial_attn.runtime import RecallMap, Report

if TYPE_CHECKING:
    from radial_attn.adapters.diffusers.api import Handle, apply, parallelize

__all__ = ["Family", "Handle", "RecallMap", "Report", "TokenGrid", "apply", "parallelize"]

# These load on first use, so that one host's adapter needs no other host's libraries.
__getattr__ = imports.lazy_names(
    __name__, {name: f"adapters.diffusers.api.{name}" for name in ("Handle", "apply", "parallelize")}
)

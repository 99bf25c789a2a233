"""Radial attention on diffusers models: `apply`, its handle, and the description of each model family."""

from radial_attn.adapters.family import Family, TokenGrid
from radial_attn.adapters.handle import Handle, apply, parallelize
from radial_attn.adapters.recall_map import RecallMap
from radial_attn.adapters.report import Report

__all__ = ["Family", "Handle", "RecallMap", "Report", "TokenGrid", "apply", "parallelize"]

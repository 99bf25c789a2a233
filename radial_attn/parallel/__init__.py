"""Sharing one attention call among several processes."""

from radial_attn.parallel.ring import ring_attention
from radial_attn.parallel.ulysses import Shards

__all__ = ["Shards", "ring_attention"]

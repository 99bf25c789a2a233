"""Measurements of speed and error."""

from radial_attn.backends.stopwatch import time_call
from radial_attn.benchmark.video_metrics import Similarity, similarity

__all__ = ["Similarity", "similarity", "time_call"]

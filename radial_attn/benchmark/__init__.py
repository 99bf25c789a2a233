"""Measurements of speed and error."""

from typing import TYPE_CHECKING

from radial_attn.imports import lazy_names

if TYPE_CHECKING:
    from radial_attn.backends.stopwatch import time_call
    from radial_attn.benchmark.quality import time_quality_settings, time_quality_settings_in_model
    from radial_attn.benchmark.ranks import RankCosts, time_ranks
    from radial_attn.benchmark.video_metrics import Similarity, similarity

__all__ = [
    "RankCosts",
    "Similarity",
    "similarity",
    "time_call",
    "time_quality_settings",
    "time_quality_settings_in_model",
    "time_ranks",
]
__getattr__ = lazy_names(
    __name__,
    {
        "time_quality_settings": "benchmark.quality.time_quality_settings",
        "time_quality_settings_in_model": "benchmark.quality.time_quality_settings_in_model",
        "RankCosts": "benchmark.ranks.RankCosts",
        "time_ranks": "benchmark.ranks.time_ranks",
        "time_call": "backends.stopwatch.time_call",
        "Similarity": "benchmark.video_metrics.Similarity",
        "similarity": "benchmark.video_metrics.similarity",
    },
)

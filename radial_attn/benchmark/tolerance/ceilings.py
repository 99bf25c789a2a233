"""Ceilings that make a tolerance cost on noise what it usually costs on a video."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

from radial_attn.masks.adaptive.usual import Densities, usual_densities
from radial_attn.runtime.settings import Settings


def with_usual_ceilings(
    settings: Settings, video_tokens: int, pick: Callable[[Densities], float] = attrgetter("mean")
) -> Settings:
    """Filled settings, capped in the warm-up and after it at one of the usual densities. A lower ceiling stays."""

    def ceiling(own: Settings | None) -> float | None:
        if own is None or own.tolerance is None:
            return None
        return min(pick(usual_densities(own.tolerance, video_tokens)), own.density or 1)

    if settings.tolerance is None:
        return settings
    return replace(settings, density=ceiling(settings), warmup_density=ceiling(settings.in_warmup()))

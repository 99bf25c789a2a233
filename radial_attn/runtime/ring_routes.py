"""What changes in a size's routes when ring attention runs them."""

from dataclasses import replace
from functools import lru_cache

from radial_attn.backends import Problem, check_backend, choose_backend
from radial_attn.backends.base import Feature
from radial_attn.errors import InputError
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.masks.adaptive.mask import AdaptiveMask
from radial_attn.masks.base import FixedSelector
from radial_attn.runtime.route import Route, Routes
from radial_attn.runtime.settings import Settings

_REFUSAL = "{} needs all of a head's keys on one rank, so it does not run under ring attention; set ring_degree to 1"


def check_ring_settings(settings: Settings) -> None:
    """Raise unless the settings give one fixed layout, and a backend whose parts can be merged."""
    if isinstance(settings.mask, AdaptiveMask):
        raise InputError(_REFUSAL.format("adaptive attention" + (", which quality runs," if settings.quality else "")))
    for name in ("far_field", "min_recall", "measure"):
        if getattr(settings, name):
            raise InputError(_REFUSAL.format(name))
    check_backend(settings.backend, Feature.LSE)


@lru_cache(maxsize=2)
def on_ring(routes: Routes, problem: Problem) -> Routes:
    """Routes that all have a layout. The host's own attention gives no log-sum-exp, so ours runs the dense calls."""
    if not routes.selector.is_fixed:
        raise InputError(_REFUSAL.format("a mask that is chosen in each call"))
    if routes.grid.causal is not None:
        raise InputError("ring attention does not take causal chunks; set ring_degree to 1")
    dense, tokens = routes.dense, routes.grid.tokens
    if dense.selector is None:
        dense = Route(tokens, FixedSelector(BlockLayout.full(tokens)), choose_backend("auto", problem).name)
    return replace(routes, stock=dense, dense=dense)

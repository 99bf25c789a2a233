"""Under `backend="auto"`, sparse calls are timed against a dense attention that the user has set, and must beat it."""

from dataclasses import dataclass, field, replace

import torch

from radial_attn.backends.base import Problem
from radial_attn.backends.stopwatch import can_time_on, least_time
from radial_attn.masks.adaptive.usual import usual_densities
from radial_attn.masks.base import Plan
from radial_attn.runtime.report.record import CallRecord
from radial_attn.runtime.route import DenseAttention, Route
from radial_attn.runtime.routes import Routes

_MOST_NUMBERS = 2**26  # in Q. Both sides' times are proportional to the heads, so a long video is timed on a few.


@dataclass(frozen=True)
class HostAttention:
    """The dense attention that the user has set in the host.

    Attributes:
        name: What the report calls it.
        heads: The model's.
        attend: Takes and returns `[batch, tokens, heads, head_dim]`, with any number of heads.
    """

    name: str
    heads: int
    attend: DenseAttention = field(compare=False)


def raced(routes: Routes, problem: Problem, host: HostAttention) -> Routes:
    """`routes`, without the sparse ones that are slower than `host` on this GPU.

    A method that needs its layer computes something that dense attention does not, so it is never dropped.
    """
    grid, device = routes.grid, problem.device
    if routes.no_gain or routes.sparse.needs_layer or grid.causal is not None or not can_time_on(device):
        return routes
    heads = max(1, min(host.heads, _MOST_NUMBERS // (grid.tokens * problem.head_dim)))
    generator = torch.Generator(device).manual_seed(0)  # the user's own random numbers must not move
    x = torch.randn(1, grid.tokens, heads, problem.head_dim, generator=generator, device=device, dtype=problem.dtype)
    try:
        dense = least_time(lambda: host.attend(x, x, x), device)
    except Exception:  # an attention that cannot run this call is not faster, and a dense step will raise its error
        return routes

    def time_of(route: Route) -> float:
        route = _for_noise(route)
        # Noise says nothing of what a method would choose on a video, so every head gets the first, sparsest mask.
        record = CallRecord(Plan(torch.zeros(heads, dtype=torch.int64), 0.0), device)
        return least_time(lambda: route.attend(record, x, x, x, None, x.shape[3] ** -0.5, host.attend), device)

    return routes.without_slower(host.name, dense, time_of)


def _for_noise(route: Route) -> Route:
    """The route without measuring. On noise a tolerance runs dense, so it gets its usual density as a ceiling."""
    settings = replace(route.settings, measure=False)
    if settings.tolerance is None:
        return replace(route, settings=settings)
    usual = usual_densities(settings.tolerance, route.grid.video_tokens).mean
    settings = replace(settings, density=min(usual, settings.density or 1))
    return replace(route, settings=settings, selector=settings.mask.prepare(route.grid, settings))

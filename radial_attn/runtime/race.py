"""`auto` times its sparse calls against a dense attention that the user has set, and drops those that lose."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from radial_attn.backends.base import Problem
from radial_attn.backends.stopwatch import can_time_on, least_time
from radial_attn.runtime.route import CallRecord, DenseAttention, Route, Routes

_MOST_NUMBERS = 2**26  # in Q. Both sides' times grow in step with the heads, so a long video is timed on a few.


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
    """`routes`, without the sparse ones that are slower than `host` on this GPU."""
    grid, device = routes.grid, problem.device
    if routes.no_gain or grid.causal is not None or not can_time_on(device):
        return routes
    heads = max(1, min(host.heads, _MOST_NUMBERS // (grid.tokens * problem.head_dim)))
    generator = torch.Generator(device).manual_seed(0)  # the user's own random numbers must not move
    x = torch.randn(1, grid.tokens, heads, problem.head_dim, generator=generator, device=device, dtype=problem.dtype)
    try:
        dense = least_time(lambda: host.attend(x, x, x), device)
    except Exception:  # what cannot run this call is not faster, and a dense step will raise its error
        return routes
    if (sparse := _time_of(routes.sparse, x, host)) >= dense:
        stock = Route(grid.tokens)
        reason = f"{host.name} is faster here than the sparse kernel, which takes {sparse / dense:.2f} times as long"
        return Routes(grid, device, routes.selector, reason, stock, stock, stock)
    if routes.warmup is not None and _time_of(routes.warmup, x, host) >= dense:
        return replace(routes, warmup=None)
    return routes


def _time_of(route: Route, x: Tensor, host: HostAttention) -> float:
    """Noise says nothing of what a budget would choose, so every head takes its sparsest mask."""
    route = replace(route, probe=None)
    choice = torch.zeros(x.shape[2], dtype=torch.int64, device=x.device)
    return least_time(
        lambda: route.attend(CallRecord(choice), x, x, x, None, x.shape[3] ** -0.5, host.attend), x.device
    )

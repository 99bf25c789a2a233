"""`Routes`: the routes that a model's calls take at one size of video. They are chosen before a forward's work."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from radial_attn.backends import BACKENDS, choose_backend
from radial_attn.backends.base import Backend, Feature, Problem
from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid, hides_keys
from radial_attn.layout.block_layout import BlockLayout, block_shape
from radial_attn.masks import FixedSelector, Mask, Selector, Use
from radial_attn.masks.adaptive.precision import fastest_within, int8_works
from radial_attn.parallel.peers import Peers
from radial_attn.runtime.route import Route
from radial_attn.runtime.schedule import Stage
from radial_attn.runtime.settings import Settings

ChooseBackend = Callable[[str, Problem], Backend[Any]]


@dataclass(frozen=True, eq=False)
class Routes:
    """The route for each kind of call.

    Attributes:
        selector: The method, as it is prepared for the steps after the warm-up.
        no_gain: Why `auto` runs every layer dense, if it does.
        sparse: The route of those steps.
        stock: The host's own dense attention.
        dense: The fastest way to run a dense layer.
        is_quantized: Whether that way is the backend's own 8-bit attention, as `quantize_dense` asks.
        warmup: The route of a warm-up that has a tolerance or a density of its own, if that is faster than dense.
    """

    grid: TokenGrid
    device: torch.device
    selector: Selector
    no_gain: str | None
    sparse: Route
    stock: Route
    dense: Route
    is_quantized: bool = False
    warmup: Route | None = None

    @classmethod
    def choose(
        cls,
        grid: TokenGrid,
        problem: Problem,
        is_padded: bool,
        mask: Mask,
        settings: Settings,
        choose: ChooseBackend,
        has_int8: Callable[[Problem], bool] = int8_works,
    ) -> "Routes":
        """`is_padded` says whether calls come with a padding mask. `choose` and `has_int8` stand for the machine."""
        selector, is_auto = mask.prepare(grid, settings), settings.backend == "auto"
        is_causal, gradients = (
            hides_keys(grid.query_tokens, grid.tokens, grid.causal),
            Feature.GRADIENTS in problem.needs,
        )
        needs = frozenset(selector.needs(settings))
        uses = {Use.CAUSAL: is_causal, Use.KEY_CACHE: grid.query_tokens != grid.tokens}
        settings.check_support(*(use for use, is_used in uses.items() if is_used), selector=selector)

        # A named backend without gradients is refused only by a call that needs them, as the weights may be frozen.
        own = Problem(problem.device, problem.dtype, problem.head_dim, *block_shape(selector.block_size), needs)
        own = own.needing(Feature.CAUSAL, is_causal).needing(Feature.GRADIENTS, gradients and is_auto)
        backend, stock = choose(settings.backend, own), Route(grid)
        may_run_dense = is_auto and not mask.needs_layer  # dense attention would lack that method's own output
        if may_run_dense and (reason := _why_no_gain(selector, backend, grid, problem.device)):
            return cls(grid, problem.device, selector, reason, stock, stock, stock)
        pairs, tolerance = grid.query_tokens * grid.tokens, selector.checked_tolerance if is_auto else None
        fastest = fastest_within(tolerance, pairs, backend, own, has_int8)
        sparse = Route(
            grid, selector, fastest.name, True, settings, backend.gpu_kernels, needs_layer=mask.needs_layer,
            why_no_gradients=settings.why_unsupported(Use.GRADIENTS, selector=selector),
        )  # fmt: skip

        # The first steps and layers decide which video comes out, so by default they run in 16 bits.
        warmup = None
        if (early := settings.in_warmup()) is not None:
            warmup = _warmup(sparse, early, mask, backend if backend.exact else choose("auto", own), problem.device)
        if selector.observes:
            stock = replace(stock, observer=selector, use_kernels=backend.gpu_kernels)
        dense, wanted = stock, backend if backend.exact or settings.quantize_dense else choose("auto", problem)
        if not gradients and (kernel := _dense_backend(wanted, problem, is_padded, choose)):
            dense = _every_block(stock, kernel)
        is_quantized = dense is not stock and wanted.runs_dense_steps and not wanted.exact
        return cls(grid, problem.device, selector, None, sparse, stock, dense, is_quantized, warmup)

    def of_call(self, stage: Stage, depth: int, prefers_stock: bool = False) -> Route:
        """The route of the layer at this depth. `prefers_stock` says that the user has set the host's dense kernel."""
        route = {Stage.WARM_UP: self.warmup, Stage.SPARSE: self.sparse}.get(stage)
        if route is None or self.no_gain or depth < (route.settings.dense_layers or 0):
            return self.stock if prefers_stock and not self.is_quantized else self.dense
        return route

    def kept_dense(self, reason: str) -> "Routes":
        """The host's own attention for every call."""
        stock = Route(self.grid)
        return Routes(self.grid, self.device, self.selector, reason, stock, stock, stock)

    def without_slower(self, rival: str, rival_time: float, time_of: Callable[[Route], float]) -> "Routes":
        """These routes without the sparse ones that are slower than the user's own dense attention."""
        if self.no_gain:
            return self
        if (ratio := time_of(self.sparse) / rival_time) >= 1:
            return self.kept_dense(
                f"{rival} is faster here than the sparse kernel, which takes {ratio:.2f} times as long"
            )
        return replace(self, warmup=None) if self.warmup and time_of(self.warmup) >= rival_time else self


@lru_cache(maxsize=2)
def on_ring(routes: Routes, problem: Problem) -> Routes:
    """Routes that all have a layout, since ring attention needs a log-sum-exp that the host's does not give."""
    if routes.grid.causal is not None:
        raise InputError("ring attention does not support causal chunks; set ring_degree to 1")
    dense = routes.dense if routes.dense.selector else _every_block(Route(routes.grid), choose_backend("auto", problem))
    return replace(routes, stock=dense, dense=dense)


def agreed_among(peers: Peers, routes: Routes, problem: Problem) -> Routes:
    """`routes`, without what another rank lacks. Ranks on different kinds of GPU may each have chosen their own.

    Under a tolerance they exchange their errors in each sparse call, and once more in 8 bits, so those must match.
    """
    is_8_bit = routes.sparse.is_sparse and not BACKENDS[routes.sparse.backend].exact
    own = not routes.no_gain, routes.warmup is not None, is_8_bit
    shared = peers.all_agree(own, problem.device)
    return routes if shared == own else _reduced(routes, problem, *shared)


@lru_cache(maxsize=2)
def _reduced(routes: Routes, problem: Problem, is_sparse: bool, has_warmup: bool, is_8_bit: bool) -> Routes:
    if not is_sparse:
        return routes.kept_dense("another rank's device gains nothing from sparse attention at this size")
    sparse = routes.sparse
    if not (is_8_bit or BACKENDS[sparse.backend].exact):
        sparse = replace(sparse, backend=choose_backend("auto", problem.needing(Feature.ADAPTIVE)).name)
    return replace(routes, sparse=sparse, warmup=routes.warmup if has_warmup else None)


def _why_no_gain(selector: Selector, backend: Backend[Any], grid: TokenGrid, device: torch.device) -> str | None:
    return backend.why_no_gain(grid.tokens, selector.density, device) or selector.why_no_gain(device)


def _warmup(sparse: Route, settings: Settings, mask: Mask, backend: Backend[Any], device: torch.device) -> Route | None:
    selector, is_named = mask.prepare(sparse.grid, settings), settings.backend == backend.name
    if selector.density == 1 or (not is_named and _why_no_gain(selector, backend, sparse.grid, device)):
        return None
    return replace(sparse, selector=selector, backend=backend.name, settings=settings)


def _every_block(stock: Route, backend: Backend[Any]) -> Route:
    layout = BlockLayout.full(stock.grid.query_tokens, kv_tokens=stock.grid.tokens)
    return replace(stock, selector=FixedSelector(layout), backend=backend.name)


def _dense_backend(
    backend: Backend[Any], problem: Problem, is_padded: bool, choose: ChooseBackend
) -> Backend[Any] | None:
    """The backend that runs dense layers, or None for the host's own attention."""
    if backend.runs_dense_steps:
        return backend
    if is_padded and problem.device.type == "cuda" and backend.gpu_kernels:
        # A mask keeps torch off its flash kernel, while a length costs ours nothing.
        exact = choose("auto", problem)
        return exact if exact.gpu_kernels else None
    return None

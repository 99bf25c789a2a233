"""The choice of layout and backend for one size of video, made before any of a forward's work."""

from dataclasses import dataclass, replace

from radial_attn.adapters.family import TokenGrid
from radial_attn.adapters.presets import grid_layout
from radial_attn.adapters.route import STOCK, Route
from radial_attn.adapters.settings import Settings
from radial_attn.backends import Backend, Problem, choose_backend
from radial_attn.layout import BlockLayout
from radial_attn.parallel import Shards


@dataclass(frozen=True)
class Plan:
    """The ways in which layers can run at one size.

    Attributes:
        no_gain: Why `auto` runs every layer dense, if it does.
        checked: Stock attention, after the checks that a sparse call would make.
        dense: The fastest way to run a dense layer.
    """

    grid: TokenGrid
    layout: BlockLayout
    backend: Backend
    no_gain: str | None
    sparse: Route
    checked: Route
    dense: Route

    def dense_route(self, native: bool, gradients: bool) -> Route:
        """The route of a dense layer. `native` is False if the user gave diffusers an attention backend."""
        stock = self.checked if native or self.checked.shards is not None else STOCK
        quantised = self.dense.backend == self.backend.name and not self.backend.exact
        return self.dense if self.dense.layout is not None and not gradients and (native or quantised) else stock


def make_plan(
    grid: TokenGrid, problem: Problem, shards: Shards | None, text_padding: str | None, settings: Settings
) -> Plan:
    layout = grid_layout(grid, settings)
    backend = choose_backend(settings.backend, problem)
    checked = Route(True, grid.tokens, grid.video_tokens, text_padding, shards=shards)
    if settings.backend == "auto" and (reason := backend.why_no_gain(layout, problem.device)):
        stock = STOCK if shards is None else checked
        return Plan(grid, layout, backend, reason, stock, stock, stock)
    dense = checked
    if dense_backend := _dense_backend(backend, problem, masked=text_padding in ("masked", "squared")):
        dense = replace(checked, layout=BlockLayout.full(grid.tokens), backend=dense_backend.name)
    return Plan(grid, layout, backend, None, replace(checked, layout=layout, backend=backend.name), checked, dense)


def _dense_backend(backend: Backend, problem: Problem, masked: bool) -> Backend | None:
    """The backend that runs dense layers, or None for stock attention."""
    if backend.runs_dense_steps:
        return backend
    if masked and problem.device.type == "cuda" and backend.name != "reference":
        # A mask keeps torch off its flash kernel, while a length costs ours nothing.
        exact = choose_backend("auto", problem)
        return None if exact.name == "reference" else exact
    return None

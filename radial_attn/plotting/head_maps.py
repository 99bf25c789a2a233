"""Maps of a run by layer and head: the recall, and what each head chose under a tolerance."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

Table = Sequence[Sequence[float]]
_MOST_NUMBERED = 400  # cells; in more than these, the numbers would be too small to read
_KIND_COLOURS = {"adaptive": "#4c92d0", "radial": "#f5b335", "dense": "#262626"}
_SLICES = 20  # of a cell that is shared out among the kinds


def draw_recall(layers: Sequence[str], recall: Table, density: Table, title: str) -> Figure:
    """Tables are `[layer][head]`. The density has a panel only if it differs between the heads."""
    kept, blocks = _array(recall), _array(density)
    varies = bool(np.nanmax(blocks) - np.nanmin(blocks) > 0.005)
    figure, panels = _panels(layers, kept, 1 + varies, title)
    name = "Attention's weight kept" + ("" if varies else f" by {np.nanmean(blocks):.0%} of the blocks")
    _heat_map(panels[0], kept, name, "magma", Normalize(min(0.9, np.floor(10 * np.nanmin(kept)) / 10), 1))
    layer, head = divmod(int(np.nanargmin(kept)), kept.shape[1])
    panels[0].add_patch(Rectangle((head - 0.5, layer - 0.5), 1, 1, fill=False, edgecolor="cyan", linewidth=2))
    if varies:
        _heat_map(panels[1], blocks, "Blocks kept", "viridis", Normalize(0, np.nanmax(blocks)))
    return figure


def draw_choices(layers: Sequence[str], kinds: Mapping[str, Table], density: Table, title: str) -> Figure:
    """`kinds` has each kind's share of the calls, by its name. Tables are `[layer][head]`."""
    blocks, colours = _array(density), [_KIND_COLOURS[name] for name in kinds]
    figure, (left, right) = _panels(layers, blocks, 2, title)
    ends = np.cumsum([_array(table) for table in kinds.values()], 0)[:-1, ..., None]
    slices = ((np.arange(_SLICES) + 0.5) / _SLICES > ends).sum(0)
    image = np.where(np.isnan(blocks)[..., None], np.nan, slices).reshape(len(blocks), -1)
    extent = -0.5, blocks.shape[1] - 0.5, len(blocks) - 0.5, -0.5
    left.imshow(
        image, ListedColormap(colours), vmin=0, vmax=len(kinds) - 1, aspect="auto", extent=extent, interpolation="none"
    )
    left.hlines(np.arange(1, len(blocks)) - 0.5, *extent[:2], color="white", linewidth=1)
    left.vlines(np.arange(1, blocks.shape[1]) - 0.5, *extent[2:], color="white", linewidth=1)
    left.set_title("What each head ran, as shares of its calls", fontsize=10)
    # Dense is dark in both panels, and the square root spreads out the low densities that most heads have.
    _heat_map(right, blocks, "Blocks kept, on average", "Purples", PowerNorm(0.5, 0, 1))
    key = [Patch(color=colour, label=name) for name, colour in zip(kinds, colours, strict=True)]
    figure.legend(handles=key, loc="outside lower left", ncols=len(key), frameon=False)
    return figure


def _array(table: Table) -> np.ndarray:
    """A layer with fewer heads than the others is filled up with NaN, which is left blank."""
    heads = max(map(len, table))
    return np.array([[*row, *[np.nan] * (heads - len(row))] for row in table])


def _panels(layers: Sequence[str], table: np.ndarray, count: int, title: str) -> tuple[Figure, list[Axes]]:
    width = 1.5 + max(3.0, table.shape[1] * (0.32 if table.size <= _MOST_NUMBERED else 0.16))
    figure = Figure((2 + width * count, 2.2 + 0.19 * len(layers)), layout="constrained")
    panels = list(figure.subplots(1, count, sharey=True, squeeze=False)[0])
    figure.suptitle(title, fontsize=10, parse_math=False)
    panels[0].set_yticks(range(len(layers)), layers, fontsize=8, parse_math=False)
    panels[0].set_ylabel("Layer")
    for axes in panels:
        axes.set_xlabel("Head")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure, panels


def _heat_map(axes: Axes, table: np.ndarray, title: str, colours: str, scale: Normalize) -> None:
    image = axes.imshow(table, colours, norm=scale, aspect="auto")
    axes.figure.colorbar(image, ax=axes, format=PercentFormatter(1, decimals=0))
    axes.set_title(title, fontsize=10)
    for (layer, head), value in np.ndenumerate(table) if table.size <= _MOST_NUMBERED else ():
        colour = "black" if np.mean(image.cmap(scale(value))[:3]) > 0.45 else "white"
        text = "" if np.isnan(value) else f"{100 * value:.0f}"
        axes.text(head, layer, text, color=colour, fontsize=7, ha="center", va="center")

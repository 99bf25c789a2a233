"""The heat map of a run's recall, by layer and head."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

Table = Sequence[Sequence[float]]
_MOST_NUMBERED = 400  # cells; in more than these, the numbers would be too small to read


def draw_recall(layers: Sequence[str], recall: Table, density: Table, title: str) -> Figure:
    """Tables are `[layer][head]`. The density has a panel only if it differs between the heads."""
    kept, blocks = np.array(recall), np.array(density)
    varies = bool(np.ptp(blocks) > 0.005)
    width = 1.5 + max(3.0, kept.shape[1] * (0.32 if kept.size <= _MOST_NUMBERED else 0.16))
    figure = Figure((2 + width * (1 + varies), 2.2 + 0.19 * len(layers)), layout="constrained")
    panels = figure.subplots(1, 1 + varies, sharey=True, squeeze=False)[0]
    figure.suptitle(title, fontsize=10, parse_math=False)

    name = "Attention's weight kept" + ("" if varies else f" by {blocks.mean():.0%} of the blocks")
    _heat_map(panels[0], kept, name, "magma", min(0.9, np.floor(10 * kept.min()) / 10), 1)
    layer, head = divmod(int(kept.argmin()), kept.shape[1])
    panels[0].add_patch(Rectangle((head - 0.5, layer - 0.5), 1, 1, fill=False, edgecolor="cyan", linewidth=2))
    panels[0].set_yticks(range(len(layers)), layers, fontsize=8, parse_math=False)
    if varies:
        _heat_map(panels[1], blocks, "Blocks kept", "viridis", 0, blocks.max())
    return figure


def _heat_map(axes: Axes, table: np.ndarray, title: str, colours: str, low: float, high: float) -> None:
    image = axes.imshow(table, colours, vmin=low, vmax=high, aspect="auto")
    axes.figure.colorbar(image, ax=axes, format=PercentFormatter(1, decimals=0))
    axes.set_title(title, fontsize=10)
    axes.set_xlabel("Head")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for (layer, head), value in np.ndenumerate(table) if table.size <= _MOST_NUMBERED else ():
        colour = "black" if value > low + 0.6 * (high - low) else "white"
        axes.text(head, layer, f"{100 * value:.0f}", color=colour, fontsize=7, ha="center", va="center")

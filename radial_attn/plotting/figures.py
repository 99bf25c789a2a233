"""Pictures of a layout: the block mask, and the tokens that one query attends to in each frame."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid, ceil_div
from radial_attn.io.files import check_writable, replacing
from radial_attn.layout import BlockLayout

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
_SKIPPED, _KEPT, _ACCENT = "#eef1f5", "#1f5fa8", "#e8590c"
_SHADES = LinearSegmentedColormap.from_list("kept", [_SKIPPED, _KEPT])
_TINT = LinearSegmentedColormap.from_list("exact", ["#0060ff00", "#0090ff90", "#ffe000d0"])
_MAX_CELLS = 1024
_MAX_PANELS = 40
_PANELS_A_ROW = 7


def check_picture_output(path: Path) -> None:
    check_writable(path)
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise InputError(f"cannot write {str(path)!r}: end the name with one of {', '.join(PICTURE_SUFFIXES)}")


def save_picture(figure: Figure, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, dpi=150, bbox_inches="tight", pad_inches=0.15)


def kept_share(layout: BlockLayout, max_cells: int = _MAX_CELLS) -> tuple[np.ndarray, int]:
    """Downsample the mask to `max_cells` a side. Returns each cell's density, and a cell's side in blocks."""
    side = ceil_div(layout.rows, max_cells)
    cells = ceil_div(layout.rows, side)
    bounds, indices = layout.indptr.numpy(), layout.indices.numpy()
    edges = np.minimum(np.arange(cells + 1) * side, layout.rows)
    kept = [
        np.bincount(indices[bounds[edges[i]] : bounds[edges[i + 1]]] // side, minlength=cells) for i in range(cells)
    ]
    return np.stack(kept) / np.outer(np.diff(edges), np.diff(edges)), side


def seen_by(layout: BlockLayout, grid: TokenGrid, frame: int, position: int) -> np.ndarray:
    """Which video tokens the one at `position` in `frame` attends to: boolean `[frames, tokens_per_frame]`."""
    start = grid.video_start
    row = (start + frame * grid.tokens_per_frame + position) // layout.q_block
    kept = np.zeros(layout.columns, bool)
    kept[layout.indices[layout.indptr[row] : layout.indptr[row + 1]].numpy()] = True
    return kept.repeat(layout.kv_block)[start : start + grid.video_tokens].reshape(grid.frames, -1)


def draw_mask(layout: BlockLayout, grid: TokenGrid, title: str) -> Figure:
    """The block mask, with axes in latent frames and a line where the text begins."""
    figure = Figure(figsize=(8, 8.6), layout="constrained")
    axes = figure.subplots()
    share, side = kept_share(layout)
    first, cells_end, last = (
        (token - grid.video_start) / grid.tokens_per_frame
        for token in (0, len(share) * side * layout.q_block, layout.tokens)
    )
    extent = first, cells_end, cells_end, first
    axes.imshow(share, cmap=_SHADES, vmin=0, vmax=1, extent=extent, interpolation="nearest")
    axes.set(xlim=(first, last), ylim=(last, first), xlabel="key: latent frame", ylabel="query: latent frame")
    axes.set_title(title, fontsize=11, parse_math=False)
    labelled = MaxNLocator(12, integer=True, steps=[1, 2, 5, 10]).tick_values(0, max(1, grid.frames - 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks([frame for frame in labelled if 0 <= frame < grid.frames])
        axis.set_ticks(range(grid.frames) if grid.frames <= 128 else [], minor=True)

    key = [Patch(color=_KEPT, label="computed"), Patch(color=_SKIPPED, label="skipped")]
    if text := grid.text_tokens:
        border = 0 if grid.text_first else grid.frames
        axes.axhline(border, color=_ACCENT, linewidth=1)
        line = axes.axvline(border, color=_ACCENT, linewidth=1, label=f"border of the {text:,} text tokens")
        figure.legend(handles=[*key, line], loc="outside lower center", ncols=3, frameon=False)
    else:
        figure.legend(handles=key, loc="outside lower center", ncols=2, frameon=False)
    return figure


def draw_query(seen: np.ndarray, query: tuple[int, int, int], title: str) -> Figure:
    """A strip of frames from `seen`, `[frames, rows, columns]`, for the token at `query`: (frame, row, column)."""
    frames, rows, columns = seen.shape
    frame, row, column = query
    shown = _frames_to_show(frames, frame)
    figure, panels = _strip(len(shown), rows / columns, title)
    for axes, index in zip(panels, shown, strict=True):
        axes.imshow(seen[index], cmap=_SHADES, vmin=0, vmax=1, interpolation="nearest")
        own = index == frame
        axes.set_title(f"{index}: {seen[index].mean():.0%}", fontsize=9, color=_ACCENT if own else "black")
        axes.plot(column, row, "o", color=_ACCENT, markersize=6 if own else 3, fillstyle="full" if own else "none")
    left_out = f" ({len(shown)} of {frames} are drawn)" if len(shown) < frames else ""
    figure.supxlabel(f"latent frame{left_out}: the share of it that is seen, in blue", fontsize=9)
    return figure


def draw_over_frames(
    video: np.ndarray, shares: Mapping[int, np.ndarray], pixel: tuple[int, int, int], title: str
) -> Figure:
    """Tint each frame by `shares`, `[rows, columns]`: how often `pixel` attended to each token and not its summary."""
    (x, y, own), numbers, (_, height, width, _) = pixel, sorted(shares), video.shape
    shown = [numbers[index] for index in _frames_to_show(len(numbers), numbers.index(own))]
    figure, panels = _strip(len(shown), height / width, title)
    extent = -0.5, width - 0.5, height - 0.5, -0.5
    for axes, frame in zip(panels, shown, strict=True):
        axes.imshow(video[frame].mean(2), cmap="gray", vmin=0, vmax=255)
        tint = axes.imshow(shares[frame], cmap=_TINT, vmin=0, vmax=1, extent=extent, interpolation="nearest")
        axes.set_title(f"frame {frame}", fontsize=9, color=_ACCENT if frame == own else "black")
        if frame == own:
            axes.plot(x, y, "o", color=_ACCENT, markeredgecolor="white")
    label = "the share of heads, layers and sparse steps in which a token was exact; elsewhere it was summarised"
    figure.colorbar(tint, ax=panels, location="bottom", shrink=0.5, aspect=50, fraction=0.04, pad=0.02, label=label)
    return figure


def _strip(count: int, aspect: float, title: str) -> tuple[Figure, list[Axes]]:
    across = min(count, _PANELS_A_ROW)
    down = ceil_div(count, across)
    panel_height = min(max(1.7 * aspect, 0.3), 3.4) + 0.3
    figure = Figure(figsize=(max(1.8 * across, 8), panel_height * down + 1.1), layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    return figure, [figure.add_subplot(down, across, place + 1, xticks=[], yticks=[]) for place in range(count)]


def _frames_to_show(frames: int, own: int) -> list[int]:
    """Every frame, or for a long video the query's neighbours and an even spread of the rest."""
    if frames <= _MAX_PANELS:
        return list(range(frames))
    near = range(max(0, own - 8), min(frames, own + 9))
    return sorted({*near, *np.linspace(0, frames - 1, _MAX_PANELS - len(near)).round().astype(int).tolist()})

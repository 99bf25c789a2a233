"""The plot of error against time that `radial-attn fidelity` draws."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

# By method: its label, its colour and its line. Ours are solid.
_LINES = {
    "radial": ("Radial", "tab:gray", "-"),
    "far-field": ("Radial with summaries", "tab:green", "-"),
    "adaptive": ("Adaptive", "tab:blue", "-"),
    "adaptive-int8": ("Adaptive, int8", "tab:red", "-"),
    "quality": ("Adaptive, at the levels' tolerances", "tab:orange", "-"),
    "sol": ("Sol-Attn (comfy-kitchen)", "tab:brown", ":"),
    "spark": ("Spark-Attn (comfy-kitchen)", "tab:purple", ":"),
}


def draw_error_against_time(
    points: Mapping[str, Sequence[tuple[float, float, str]]], dense_ms: float, title: str
) -> Figure:
    """`points` maps each method to one (milliseconds, error, label) for each of its settings."""
    figure = Figure(figsize=(8.5, 5.2), layout="constrained")
    axes = figure.subplots()
    for method, (label, colour, style) in _LINES.items():
        if own := sorted(points.get(method, ())):
            axes.plot([ms for ms, *_ in own], [error for _, error, _ in own], style, c=colour, marker="o", label=label)
        offset, side = ((-5, -9), "right") if method == "adaptive" else ((5, 4), "left")  # to clear int8's labels
        for ms, error, setting in own:
            axes.annotate(setting, (ms, error), offset, textcoords="offset points", ha=side, fontsize=7, color=colour)
    axes.axvline(dense_ms, color="black", linestyle="--", linewidth=1, label="The time of dense attention")
    axes.set(xscale="log", yscale="log", xlabel="ms for one call", ylabel="relative error against dense attention")
    axes.set_title(title, fontsize=10, parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.12, y=0.08)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure

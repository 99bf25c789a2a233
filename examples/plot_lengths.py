"""Plot attention time against video length from the JSON of `radial-attn bench`.

radial-attn bench --shape hunyuan --shape hunyuan-2x --shape hunyuan-3x --shape hunyuan-4x --json lengths.json
python examples/plot_lengths.py lengths.json --output lengths.png
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

LINES = {
    "dense": ("Dense (cuDNN)", "black", "--"),
    "flashinfer-fa2": ("FlashInfer fa2", "tab:brown", ":"),
    "flex": ("FlexAttention", "tab:purple", ":"),
    "flashinfer-fa3": ("FlashInfer fa3", "tab:gray", ":"),
    "sage": ("SpargeAttn (8-bit)", "tab:green", ":"),
    "hopper": ("radial_attn hopper", "tab:blue", "-"),
    "int8": ("radial_attn int8", "tab:red", "-"),
}


def kind_of(result: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in result["shape"].items() if name != "frames" and value is not None}


def plot(files: list[Path], output: Path) -> None:
    reports = [json.loads(file.read_text(encoding="utf-8")) for file in files]
    results = [result for report in reports for result in report["results"]]
    # Plot only the shapes that match the first one in everything but their number of frames.
    kind = kind_of(results[0])
    times = {
        result["shape"]["frames"]: {timing["contender"]: timing["ms"] for timing in result["timings"]}
        for result in results
        if kind_of(result) == kind
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"One attention call on {reports[0]['system']['device']}")
    whole, sparse = figure.subplots(1, 2)
    for contender, (label, colour, style) in LINES.items():
        frames = sorted(count for count, row in times.items() if contender in row)
        if not frames:
            continue
        for axes in (whole,) if contender == "dense" else (whole, sparse):
            axes.plot(frames, [times[count][contender] for count in frames], style, c=colour, marker=".", label=label)
    for axes, title in ((whole, "Against dense attention"), (sparse, "The same radial mask on each kernel")):
        axes.set(title=title, xlabel=f"latent frames of {kind['tokens_per_frame']:,} tokens", ylabel="ms")
        axes.set(xticks=sorted(times), ylim=(0, None))
        axes.grid(alpha=0.3)
    whole.legend()
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("lengths.png"))
    arguments = parser.parse_args()
    plot(arguments.files, arguments.output)

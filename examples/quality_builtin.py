"""Score the settings end to end on the built-in model: python examples/quality_builtin.py [--seeds 16] [--only ROW]

Each video is compared with the dense one from the same prompt and seed. The model is a small demonstration, so the
scores say nothing about large models.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import radial_attn
from radial_attn.benchmark import similarity

COLOURS, SHAPES = ("red", "green", "blue", "yellow", "purple", "white"), ("ball", "square", "ring")
ROWS: dict[str, dict[str, Any]] = {
    "dense": {"dense_steps": 1.0},
    "plain": {"measure": True},
    "far-field": {"far_field": True},
    "budget-0.8": {"min_recall": 0.8},
    "budget-0.9": {"min_recall": 0.9},
    "both": {"min_recall": 0.9, "far_field": True},
    "calibrated": {"min_recall": 0.9, "measure": True},
    "adaptive-0.2": {"pattern": "adaptive", "density": 0.2},
    # On a CPU, `auto` would run the levels' highest densities dense.
    **{level: {"quality": level, "backend": "reference"} for level in ("fast", "balanced", "best")},
}


def main(seeds: int, folder: Path, only: Sequence[str] = (), **options: Any) -> None:
    """`options` go to every call of `generate`. The dense and the plain row always run."""
    generate = partial(radial_attn.generate, output=folder / "video.mp4", **options)
    variants = {name: dict(ROWS[name]) for name in ("dense", "plain", *(only or ROWS))}
    if "calibrated" in variants:
        variants["calibrated"]["calibration"] = calibration = folder / "calibration.safetensors"
        generate("a white square", seed=1000, min_recall=0.9, save_calibration=calibration)
    rows = defaultdict(list)
    for seed in range(seeds):
        prompt = f"a {COLOURS[seed % 6]} {SHAPES[(seed + seed // 6) % 3]}"
        for name, settings in variants.items():
            video = generate(prompt, seed=seed, **settings)
            report = video.report
            if name == "dense":
                dense = video.frames
            score = similarity(dense, video.frames)
            lowest = min(map(min, report.recall.lowest)) if report.recall else float("nan")
            density = report.density if report.sparse_calls else 1.0
            rows[name].append((score.psnr, score.ssim, density, lowest, video.denoising_seconds))
            print(f"{seed:>3} {name:<14}", *(f"{value:8.4f}" for value in rows[name][-1]), flush=True)

    print(f"\n{'':<14}{'PSNR':>8}{'SSIM':>8}{'density':>8}{'lowest':>8}{'seconds':>8}  PSNR over plain")
    for name, results in rows.items():
        gains = [row[0] - plain[0] for row, plain in zip(results, rows["plain"], strict=True)]
        spread = statistics.stdev(gains) / seeds**0.5 if seeds > 1 and name != "dense" else float("nan")
        means = "".join(f"{statistics.fmean(column):8.3f}" for column in zip(*results, strict=True))
        print(f"{name:<14}{means}  {statistics.fmean(gains):+.2f} +- {spread:.2f}, {sum(g > 0 for g in gains)} better")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--only", action="append", default=[], choices=ROWS, help="It may be repeated.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(given.seeds, Path(folder), given.only)

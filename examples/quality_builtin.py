"""Score the settings end to end on the built-in model: python examples/quality_builtin.py [--only ROW] [--jobs N]

Each video is compared with the dense one from the same prompt and seed. A level also gets a row such as `fast-fixed`,
which has one density for all heads and computes as many blocks as the level did on that seed. The model is a small
demonstration, so the scores say nothing about large models.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

import radial_attn
from radial_attn.benchmark import similarity
from radial_attn.runtime import Report

COLOURS, SHAPES = ("red", "green", "blue", "yellow", "purple", "white"), ("ball", "square", "ring")
# In a level's fixed row, the warm-up's density over that of the later steps. With None, the warm-up is dense.
WARMUP_RATIOS = {"fast": 0.3 / 0.1, "balanced": 0.5 / 0.15, "best": None}
ROWS: dict[str, dict[str, Any]] = {
    "dense": {"pattern": "dense"},
    "plain": {"pattern": "radial", "measure": True},
    "far-field": {"far_field": True},
    "budget-0.8": {"min_recall": 0.8},
    "budget-0.9": {"min_recall": 0.9},
    "both": {"min_recall": 0.9, "far_field": True},
    "calibrated": {"min_recall": 0.9, "measure": True},
    "adaptive-0.2": {"pattern": "adaptive", "density": 0.2},
    **{level: {"quality": level} for level in WARMUP_RATIOS},
}
COLUMNS = "PSNR", "SSIM", "density", "all calls", "lowest", "seconds"
Rows = dict[str, dict[str, Any]]


def fixed_like(level: str, report: Report) -> dict[str, Any]:
    """Fixed densities that skip as many blocks, over the whole run, as the level did."""
    warm = len(report.settings.warmup_steps(report.steps)) / report.steps
    sparse_layers = (report.sparse_calls / report.sparse_steps) / (report.calls / report.steps)  # as a share
    mean, ratio = 1 - report.saved_share / sparse_layers, WARMUP_RATIOS[level]
    first = 1.0 if ratio is None else min(1.0, mean * ratio / (warm * ratio + 1 - warm))
    densities = {"density": min(1.0, (mean - warm * first) / (1 - warm)), "warmup_density": first}
    return {"pattern": "adaptive", "dense_steps": 0.2, "backend": report.backend, **densities}


def score_seed(rows: Rows, folder: Path, options: dict[str, Any], seed: int) -> dict[str, list[float]]:
    """Each row's `COLUMNS`. The first row is the dense one."""
    prompt, scores, videos = f"a {COLOURS[seed % 6]} {SHAPES[(seed + seed // 6) % 3]}", {}, []

    def score(name: str, settings: dict[str, Any]) -> Report:
        videos.append(
            video := radial_attn.generate(prompt, seed=seed, output=folder / f"{seed}.mp4", **options | settings)
        )
        report, likeness = video.report, similarity(videos[0].frames, video.frames)
        lowest = min(map(min, report.recall.lowest)) if report.recall else float("nan")
        density = report.density if report.sparse_calls else 1.0
        scores[name] = [likeness.psnr, likeness.ssim, density, 1 - report.saved_share, lowest, video.denoising_seconds]
        print(f"{seed:>3} {name:<14}" + "".join(f"{value:10.4f}" for value in scores[name]), flush=True)
        return report

    for name, settings in rows.items():
        report = score(name, settings)
        if name in WARMUP_RATIOS:
            score(f"{name}-fixed", fixed_like(name, report))
    return scores


def gain(ours: torch.Tensor, theirs: torch.Tensor) -> str:
    """The mean difference in PSNR, with its standard error."""
    gains = ours[:, 0] - theirs[:, 0]
    spread = gains.std() / len(gains) ** 0.5 if len(gains) > 1 else float("nan")
    return f"{gains.mean():+.2f} +- {spread:.2f}, {int((gains > 0).sum())} of {len(gains)} better"


def main(seeds: Sequence[int], folder: Path, only: Sequence[str] = (), jobs: int = 1, **options: Any) -> None:
    """`options` go to every call of `generate`. The dense and the plain row always run."""
    rows = {name: dict(ROWS[name]) for name in ("dense", "plain", *(only or ROWS))}
    if "calibrated" in rows:
        rows["calibrated"]["calibration"] = calibration = folder / "calibration.safetensors"
        measuring = {"min_recall": 0.9, "save_calibration": calibration, **options}
        radial_attn.generate("a white square", seed=1000, output=folder / "video.mp4", **measuring)
    print(f"{'':<18}" + "".join(f"{column:>10}" for column in COLUMNS), flush=True)
    work = partial(score_seed, rows, folder, options)
    if jobs == 1:
        by_seed = list(map(work, seeds))
    else:
        threads = max(1, torch.get_num_threads() // jobs)
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (threads,)) as pool:
            by_seed = list(pool.map(work, seeds))

    results = {name: torch.tensor([scores[name] for scores in by_seed]) for name in by_seed[0]}
    print(f"\n{'':<16}" + "".join(f"{column:>10}" for column in (*COLUMNS, "worst dB")) + "  PSNR over plain")
    for name, own in results.items():
        means = "".join(f"{value:10.3f}" for value in (*own.mean(0), own[:, 0].min()))
        print(f"{name:<16}{means}  {gain(own, results['plain'])}")
    for level in (name for name in results if name in WARMUP_RATIOS):
        print(f"PSNR of {level} over {level}-fixed: {gain(results[level], results[f'{level}-fixed'])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=16, help="How many seeds to run.")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", action="append", default=[], choices=ROWS, help="It may be repeated.")
    parser.add_argument("--jobs", type=int, default=1, help="How many processes share the seeds and the cores.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--backend", default="reference", help="With auto, short calls and high densities run dense.")
    given = parser.parse_args()
    if min(given.seeds, given.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        seeds = range(given.first_seed, given.first_seed + given.seeds)
        main(seeds, Path(folder), given.only, given.jobs, device=given.device, dtype=given.dtype, backend=given.backend)

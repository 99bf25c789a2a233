"""`compare`: one seed with radial and with dense attention, and what is written about the two."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from radial_attn import __version__
from radial_attn.adapters import apply
from radial_attn.benchmark.video_metrics import Similarity, similarity
from radial_attn.errors import InputError
from radial_attn.generation.api import check_outputs, checked_prompt
from radial_attn.generation.job import make_job
from radial_attn.generation.loading import load_pipeline
from radial_attn.generation.options import Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.render import render
from radial_attn.io.files import write_json
from radial_attn.io.video_writer import write_video
from radial_attn.runtime.report import Report

logger = logging.getLogger(__name__)
COMPARISON_VERSION = 1


@dataclass(frozen=True)
class Comparison:
    """One seed with radial and with dense attention.

    Attributes:
        scores: PSNR and SSIM of the radial video against the dense one.
        denoising_seconds: Under `"dense"` and `"radial"`, with any compiling.
        report: That of the radial run, with its recall map.
        files: The two videos side by side, the JSON record, and the recall map unless no call ran sparse.
    """

    scores: Similarity
    denoising_seconds: dict[str, float]
    report: Report
    files: list[Path]


def compare(prompt: str | None = None, **options: Any) -> Comparison:
    """Make one video with radial and with dense attention, write them side by side, and measure the difference.

    Args:
        prompt: What the video shows. Only the built-in model has a default.
        **options: As for `generate`. The other files go beside `output`, which is `compare.mp4` by default.

    Raises:
        InputError: An option, a file or the model cannot be used, or the process is one of several.

    Example:
        >>> result = compare("a red ball", height=64, width=64, frames=33, steps=4, backend="reference")
        >>> result.scores.psnr > 20
        True
    """
    ranks, given = Ranks.from_environment(), Options.of(**{**options, "measure": True})
    if ranks.count > 1:
        raise InputError("compare runs in one process; start it without torchrun")
    if given.query is not None:
        raise InputError("compare draws no --query; use generate")
    if given.settings.get("pattern") == "dense":
        raise InputError("compare makes the dense video itself; leave out --pattern dense")
    prompt, job, video_path = checked_prompt(prompt, given), make_job(given, ranks), given.output or Path("compare.mp4")
    json_path, map_path = (video_path.parent / (video_path.stem + ending) for ending in (".json", "-recall.png"))
    beside = {"--output for the scores": json_path, "--output for the recall map": map_path}
    check_outputs(given, job, {"--output": video_path, **beside})

    logger.info("Loading %s", job.summary())
    pipe = load_pipeline(job)
    # Radial goes first, so a refusal comes early, and the kernels that both runs use are built on its clock.
    pipe.set_progress_bar_config(desc="Radial", unit="step")
    handle = apply(pipe, **vars(job.settings))
    radial = render(pipe, job, prompt, given.seed)
    pipe.set_progress_bar_config(desc="Dense", unit="step")
    apply(pipe, dense_steps=1.0, compile=job.settings.compile)  # exact, whatever the radial run's backend
    dense = render(pipe, job, prompt, given.seed)
    assert radial.frames is not None and dense.frames is not None

    write_video(_side_by_side(dense.frames, radial.frames), video_path, job.fps)
    report = replace(handle.report(), model=job.checkpoint.preset.name)
    scores, written = similarity(dense.frames, radial.frames), [video_path, json_path]
    record: dict[str, Any] = {
        "radial_attn": __version__,
        "model": given.model,
        "prompt": prompt,
        "seed": given.seed,
    }
    seconds = {"dense": dense.denoising_seconds, "radial": radial.denoising_seconds}
    record |= {**job.to_dict(), **_json_scores(scores), "denoising_seconds": seconds, "report": report.to_dict()}
    write_json(json_path, COMPARISON_VERSION, record)
    if report.recall is not None:
        report.recall.draw(map_path)
        written.append(map_path)
    if given.save_calibration is not None:
        handle.save_calibration(given.save_calibration)
    return Comparison(scores, seconds, report, written)


def _side_by_side(dense: np.ndarray, radial: np.ndarray) -> np.ndarray:
    """The two videos under a strip that names them."""
    frames, height, width, _ = dense.shape
    size = max(8, height // 48 * 2)  # even, as the codecs need
    strip = Image.new("RGB", (2 * width, 2 * size))
    for place, name in ((0.5, "dense"), (1.5, "radial")):
        ImageDraw.Draw(strip).text((place * width, size), name, anchor="mm", font_size=1.4 * size)
    strips = np.broadcast_to(np.asarray(strip), (frames, 2 * size, 2 * width, 3))
    return np.concatenate([strips, np.concatenate([dense, radial], axis=2)], axis=1)


def _json_scores(scores: Similarity) -> dict[str, Any]:
    """JSON has no infinity, so the PSNR of equal pictures is null."""
    whole, *by_frame = (value if math.isfinite(value) else None for value in (scores.psnr, *scores.psnr_by_frame))
    return {**vars(scores), "psnr": whole, "psnr_by_frame": by_frame}

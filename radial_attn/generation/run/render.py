"""Running a loaded pipeline for one prompt."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from radial_attn.adapters.diffusers.internals import reset_step_cache
from radial_attn.adapters.diffusers.model_tree import transformers_of
from radial_attn.errors import RadialError
from radial_attn.generation.loading.modular import is_modular
from radial_attn.generation.request.job import Job
from radial_attn.generation.run.stopwatch import Seconds, Stopwatch
from radial_attn.io.video_writer import Sound


@dataclass(frozen=True)
class Rendered:
    """`frames` is uint8 `[frames, height, width, 3]`, or None if decoding was not asked for."""

    frames: np.ndarray | None
    seconds: Seconds
    sound: Sound | None = None


def render(pipe: Any, job: Job, prompt: str, seed: int, decode: bool = True) -> Rendered:
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so that every device gets the same noise
    job.schedule.share_noise(pipe.scheduler, generator)
    for transformer in transformers_of(pipe):
        reset_step_cache(transformer)  # diffusers does so only when a call runs to its end
    stopwatch = Stopwatch(job.placement.synchronize)
    with stopwatch.watching(transformers_of(pipe)):
        output_type = "np" if decode else "latent"
        output = pipe(prompt=prompt, generator=generator, output_type=output_type, **job.arguments, **job.media)
    if not decode:
        return Rendered(None, stopwatch.read())
    frames = _to_bytes((output.get("videos") if is_modular(type(pipe)) else output.frames)[0], job)
    sound = _sound(pipe, output) if job.task.makes_sound else None
    return Rendered(frames, stopwatch.read(), sound)


def _sound(pipe: Any, output: Any) -> Sound | None:
    rate = output.get("sampling_rate") if is_modular(type(pipe)) else pipe.vocoder.config.output_sampling_rate
    samples = output.get("audio")[0].float().cpu().numpy()
    if np.isfinite(samples).all():
        return Sound(samples.T.clip(-1, 1), rate)
    warnings.warn("the model produced NaN in its sound, so the video has none; try --dtype float32", stacklevel=2)
    return None


def _to_bytes(video: np.ndarray, job: Job) -> np.ndarray:
    if not np.isfinite(video.sum()):
        wider = "bfloat16" if job.placement.dtype == torch.float16 else "float32"
        raise RadialError(
            f"the model produced NaN, so there is no video; try --dtype {wider}, and check the weights and guidance"
        )
    return np.stack([(frame * 255).round().astype(np.uint8) for frame in video])

"""Running a loaded pipeline for one prompt."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from radial_attn.adapters.diffusers.internals import reset_step_cache
from radial_attn.adapters.diffusers.model_tree import transformers_of
from radial_attn.generation.loading.modular import is_modular
from radial_attn.generation.request.job import Job
from radial_attn.generation.run.decoding import taking_frames, to_bytes
from radial_attn.generation.run.stopwatch import Seconds, Stopwatch
from radial_attn.io.video_writer import Sound


@dataclass(frozen=True)
class Rendered:
    """What a pipeline made.

    Attributes:
        frames: uint8 `[frames, height, width, 3]`, or None if decoding was not asked for.
        streamed: Whether `on_frames` was given these frames. If not, whatever it was given is to be dropped.
    """

    frames: np.ndarray | None
    seconds: Seconds
    sound: Sound | None = None
    streamed: bool = False


def render(
    pipe: Any,
    job: Job,
    prompt: str,
    seed: int,
    decode: bool = True,
    on_frames: Callable[[np.ndarray], None] = lambda frames: None,
) -> Rendered:
    """`on_frames` gets the frames as they are decoded, if the VAE makes a few at a time."""
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so that every device gets the same noise
    job.schedule.share_noise(pipe.scheduler, generator)
    for transformer in transformers_of(pipe):
        reset_step_cache(transformer)  # diffusers does so only when a call runs to its end
    stopwatch = Stopwatch(job.placement.synchronize)
    with stopwatch.watching(transformers_of(pipe)), taking_frames(pipe, job.placement.dtype, on_frames) as taken:
        output_type = "pt" if decode else "latent"
        output = pipe(prompt=prompt, generator=generator, output_type=output_type, **job.arguments, **job.media)
    if not decode:
        return Rendered(None, stopwatch.read())
    video = (output.get("videos") if is_modular(type(pipe)) else output.frames)[0]
    frames = to_bytes(video, job.placement.dtype) if len(video) else np.concatenate(taken)
    sound = _sound(pipe, output) if job.task.makes_sound else None
    # A pipeline may drop frames after its VAE, and a decoder that ran out of memory midway starts again in tiles.
    streamed = not len(video) or (sound is None and _are_pieces_of(taken, frames))
    return Rendered(frames, stopwatch.read(), sound, streamed)


def _are_pieces_of(pieces: list[np.ndarray], frames: np.ndarray) -> bool:
    ends = np.cumsum([len(piece) for piece in pieces[:-1]], dtype=int)
    return bool(pieces) and all(map(np.array_equal, pieces, np.split(frames, ends)))


def _sound(pipe: Any, output: Any) -> Sound | None:
    rate = output.get("sampling_rate") if is_modular(type(pipe)) else pipe.vocoder.config.output_sampling_rate
    samples = output.get("audio")[0].float().cpu().numpy()
    if np.isfinite(samples).all():
        return Sound(samples.T.clip(-1, 1), rate)
    warnings.warn("the model produced NaN in its sound, so the video has none; try --dtype float32", stacklevel=2)
    return None

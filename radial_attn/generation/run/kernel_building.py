"""Triton builds the adaptive pattern's kernels while the weights load, so that the first step does not wait for it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from radial_attn.generation.request.job import Job
from radial_attn.masks.adaptive.attention import adaptive_attention
from radial_attn.masks.adaptive.mask import AdaptiveMask


@contextmanager
def building_kernels(job: Job) -> Iterator[None]:
    """A radial mask has one kernel, which the job's checks have built. Errors are left for the real call to raise."""
    with ThreadPoolExecutor(1) as pool:
        if job.placement.device.type == "cuda" and isinstance(job.settings.mask, AdaptiveMask):
            pool.submit(attend_noise, job)
        yield


def attend_noise(job: Job) -> None:
    """One call of the job's length and head size, which decide the kernels. The density and the heads do not."""
    preset, device = job.checkpoint.preset, job.placement.device
    grid = preset.grid(*map(job.arguments.get, ("height", "width", "num_frames")))
    generator = torch.Generator(device).manual_seed(0)  # the user's own random numbers must not move
    shape = 1, grid.tokens, 2, preset.config["attention_head_dim"]
    x = torch.randn(shape, generator=generator, device=device, dtype=job.placement.dtype)
    leading, trailing = grid.video_start, grid.tokens - grid.video_end
    lengths = torch.full((1,), grid.tokens, dtype=torch.int32, device=device) if trailing else None
    adaptive_attention(x, x, x, leading=leading, trailing=trailing, kv_lengths=lengths, backend=job.settings.backend)

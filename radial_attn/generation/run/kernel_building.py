"""Triton builds a method's kernels while the weights load, so that the first step does not wait for them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from radial_attn.generation.request.job import Job


@contextmanager
def building_kernels(job: Job) -> Iterator[None]:
    """Errors are left for the real call to raise."""
    with ThreadPoolExecutor(1) as pool:
        if job.placement.device.type == "cuda":
            pool.submit(attend_noise, job)
        yield


def attend_noise(job: Job) -> None:
    """Let the job's method make a call of the job's length and head size."""
    preset, device = job.checkpoint.preset, job.placement.device
    grid = preset.grid(*map(job.arguments.get, ("height", "width", "num_frames")))
    generator = torch.Generator(device).manual_seed(0)  # the user's own random numbers must not move
    shape = 1, grid.tokens, 2, preset.config["attention_head_dim"]

    def noise() -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=job.placement.dtype)

    job.settings.mask.build_kernels(noise, grid, job.settings)

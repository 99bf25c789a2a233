"""The objective of `finetune`: the flow-matching loss on the user's clips."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from radial_attn.generation.ranks import Ranks
from radial_attn.training.cache import ClipCache
from radial_attn.training.clips import Clip
from radial_attn.training.dataset import read_dataset
from radial_attn.training.encoding import encode_clips
from radial_attn.training.job import TrainingJob
from radial_attn.training.options import TrainingOptions
from radial_attn.training.sampling import example_for, seeded
from radial_attn.training.trainer import Loss

_TIMESTEPS = 1000
_HELD_OUT_QUANTILES = (0.125, 0.375, 0.625, 0.875)


class FlowMatching:
    """Making one checks every clip, and loads no weights."""

    def __init__(self, job: TrainingJob, options: TrainingOptions, ranks: Ranks) -> None:
        self.job, self.ranks = job, ranks
        self.cache = ClipCache(job, options.tile_vae)
        self.dataset = read_dataset(options.clips, job, self.cache, ranks)

    def identity(self) -> dict[str, Any]:
        return self.dataset.identity()

    def summary(self) -> str:
        return f"clips: {len(self.dataset.training)} to train on, {len(self.dataset.held_out)} held out"

    def fill_cache(self) -> None:
        encode_clips(self.job, self.cache, self.dataset.held_out + self.dataset.training, self.ranks)

    def training_loss(self, model: Any, sample: int) -> Tensor:
        clips, seed = self.dataset.training, self.job.options.seed
        generator = seeded("noise", seed, sample)
        quantile = float(torch.rand((), generator=generator))
        return self.loss(clips[example_for(seed, sample, len(clips))], quantile, generator, model)

    def held_out_losses(self) -> list[Loss]:
        """Their noise and noise levels are fixed, so they are comparable across runs and seeds."""
        return [
            partial(self.loss, clip, quantile, seeded("held out", clip.digest, quantile))
            for clip in self.dataset.held_out
            for quantile in _HELD_OUT_QUANTILES
        ]

    def loss(self, clip: Clip, quantile: float, generator: torch.Generator, model: Any) -> Tensor:
        device, dtype = self.job.placement.device, self.job.placement.dtype
        latents, conditions = self.cache.load(clip)
        noise = torch.randn(latents.shape, generator=generator).to(device)
        latents, sigma = latents.to(device), self.job.noise.sigma(quantile)
        with torch.autocast(device.type, dtype) if dtype != torch.float32 else nullcontext():
            velocity = model(
                hidden_states=latents.lerp(noise, sigma).to(dtype),
                timestep=torch.full((1,), sigma * _TIMESTEPS, device=device),
                return_dict=False,
                **{name: value.to(device, dtype) for name, value in conditions.items()},
            )[0]
        return torch.nn.functional.mse_loss(velocity.float(), noise - latents)

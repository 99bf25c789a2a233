"""`Trainer`: the patched transformer with its LoRA and optimiser, and the loss."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model_state_dict
from torch import Tensor

from radial_attn.adapters import apply
from radial_attn.errors import InputError, RadialError
from radial_attn.generation.loading.components import load_model
from radial_attn.training.cache import Cache
from radial_attn.training.clips import Clip
from radial_attn.training.job import TrainingJob
from radial_attn.training.sampling import clip_for, seeded

_TIMESTEPS = 1000
_HELD_OUT_QUANTILES = (0.125, 0.375, 0.625, 0.875)
_MAX_GRADIENT_NORM = 1.0


class Trainer:
    def __init__(self, job: TrainingJob, cache: Cache, accelerator: Accelerator) -> None:
        self.job, self.cache, self.accelerator = job, cache, accelerator
        self.transformer = _with_lora(job).to(job.placement.device).train()
        self.handle = apply(self.transformer, **vars(job.settings))
        self.weights = {name: weight for name, weight in self.transformer.named_parameters() if weight.requires_grad}
        self.optimizer = torch.optim.AdamW(self.weights.values(), job.options.learning_rate, weight_decay=1e-4)
        self.shared = accelerator.prepare_model(self.transformer)  # averages gradients over the processes

    def step(self, step: int, clips: list[Clip]) -> float:
        """One update. Clips go through one at a time, so a larger batch takes no more memory."""
        accelerator, size, seed = self.accelerator, self.job.batch_size, self.job.options.seed
        samples = range(step * size, (step + 1) * size)[accelerator.process_index :: accelerator.num_processes]
        total = torch.zeros((), device=self.job.placement.device)
        for sample in samples:
            generator = seeded("noise", seed, sample)
            quantile = float(torch.rand((), generator=generator))
            with nullcontext() if sample == samples[-1] else accelerator.no_sync(self.shared):
                loss = self._loss(self.shared, clips[clip_for(seed, sample, len(clips))], quantile, generator)
                (loss / len(samples)).backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), _MAX_GRADIENT_NORM)
        if not math.isfinite(norm):
            raise RadialError(
                f"the gradient is not finite at step {step + 1}, so training stopped and the last checkpoint stands; "
                "check the model's weights, or start afresh with a lower --learning-rate"
            )
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(accelerator.reduce(total, "sum")) / size

    @torch.no_grad()
    def held_out_loss(self, clips: list[Clip]) -> float | None:
        """The validation loss. Its noise and noise levels are fixed, so it is comparable across runs and seeds."""
        trials = [(clip, quantile) for clip in clips for quantile in _HELD_OUT_QUANTILES]
        total = torch.zeros((), device=self.job.placement.device)
        for clip, quantile in trials[self.accelerator.process_index :: self.accelerator.num_processes]:
            total += self._loss(self.transformer, clip, quantile, seeded("held out", clip.digest, quantile))
        return float(self.accelerator.reduce(total, "sum")) / len(trials) if trials else None

    def lora(self) -> dict[str, Tensor]:
        """The weights under the names that `load_lora_weights` takes, for either expert."""
        return {f"transformer.{name}": weight for name, weight in get_peft_model_state_dict(self.transformer).items()}

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{part}": value
            for name, weight in self.weights.items()
            for part, value in {"weight": weight, **self.optimizer.state.get(weight, {})}.items()
        }

    def restore(self, state: dict[str, Tensor], step: int) -> None:
        parts: dict[str, dict[str, Tensor]] = {name: {} for name in self.weights}
        for key, value in state.items():
            name, _, part = key.partition("/")
            parts.get(name, {})[part] = value
        whole = {"weight", "step", "exp_avg", "exp_avg_sq"} if step else {"weight"}
        for name, own in parts.items():
            if not whole <= own.keys() or own["weight"].shape != self.weights[name].shape:
                raise InputError(f"the checkpoint lacks part of {name}; choose another --output to start afresh")
        for name, weight in self.weights.items():
            weight.detach().copy_(parts[name].pop("weight"))
        moments = {number: own for number, own in enumerate(parts.values()) if own}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})

    def _loss(self, model: Any, clip: Clip, quantile: float, generator: torch.Generator) -> Tensor:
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


def _with_lora(job: TrainingJob) -> Any:
    model, options = load_model(job.checkpoint, job.expert, job.placement.dtype), job.options
    model.requires_grad_(False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.set_state(seeded("weights", options.seed).get_state())
        # With alpha equal to the rank the scale is 1, which loaders assume when a file has no config.
        model.add_adapter(LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules=job.training.layers))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    if options.gradient_checkpointing:
        model.enable_gradient_checkpointing()
    return model

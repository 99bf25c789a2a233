"""The objective of `distill`: the distance between the sparse model's velocity and the dense one's.

Training on that distance, in place of the diffusion loss, follows SpargeAttention2 (arXiv 2602.13515).
"""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radial_attn.generation.ranks import Ranks
from radial_attn.training.cache import Cache
from radial_attn.training.job import TrainingJob
from radial_attn.training.options import DistillOptions
from radial_attn.training.prompts import Take, read_takes
from radial_attn.training.sampling import example_for
from radial_attn.training.teacher import Teacher
from radial_attn.training.trainer import Loss


class Distillation:
    """An example is one step of one of the teacher's videos. Making it checks the prompts, and loads no weights."""

    def __init__(self, job: TrainingJob, options: DistillOptions, ranks: Ranks) -> None:
        self.job, self.ranks, self.cache = job, ranks, Cache(job)
        self.teacher = Teacher(job, options, self.cache)
        self.training, self.held_out, self.prompts = read_takes(
            options.prompt_file, options.videos, options.held_out, ranks
        )
        self._examples = self._steps_of(self.training)

    def identity(self) -> dict[str, Any]:
        teacher, keys = self.teacher, [take.key for take in self.held_out + self.training]
        return {
            "teacher": teacher.model,
            "sampling_steps": teacher.steps,
            "guidance": teacher.arguments["guidance_scale"],
            "guidance_2": teacher.arguments.get("guidance_scale_2"),
            "negative_prompt": teacher.negative_prompt or None,
            "videos": len(self.training),
            "held_out": len(self.held_out),
            "prompts": hashlib.sha256(repr(keys).encode()).hexdigest(),
        }

    def summary(self) -> str:
        used = len({take.prompt for take in self.training})
        unused = self.prompts - used - len(self.held_out)
        return (
            f"prompts: {used} to train on in {len(self.training)} videos of {self.teacher.steps} steps, "
            f"{len(self.held_out)} held out" + (f", {unused} unused unless you raise --videos" if unused else "")
        )

    def fill_cache(self) -> None:
        self.teacher.record(self.held_out + self.training, self.ranks)

    def training_loss(self, model: Any, sample: int) -> Tensor:
        return self.loss(*self._examples[example_for(self.job.options.seed, sample, len(self._examples))], model)

    def held_out_losses(self) -> list[Loss]:
        return [partial(self.loss, *example) for example in self._steps_of(self.held_out)]

    def loss(self, prompt: str, file: Path, model: Any) -> Tensor:
        """The model is called exactly as the teacher was, with no autocast, so only attention and the LoRA differ."""
        teacher = self.teacher
        inputs = {name: value.to(self.job.placement.device) for name, value in self.cache.read(file).items()}
        dense = inputs.pop("velocities").float()
        texts = [prompt] if teacher.negative_prompt is None else [prompt, teacher.negative_prompt]
        sparse = torch.stack([model(**inputs, **teacher.embeddings(text), return_dict=False)[0] for text in texts])
        own = distance(sparse[0], dense[0])
        if teacher.negative_prompt is None:
            return own
        # Guidance multiplies the difference between the branches' errors, so the guided velocity is matched itself.
        # With the prompt's own velocity matched too, so is the velocity at every scale in between.
        guided = (pair[1].lerp(pair[0], teacher.guidance) for pair in (sparse.float(), dense))
        return (own + distance(*guided)) / 2

    def _steps_of(self, takes: list[Take]) -> list[tuple[str, Path]]:
        return [(take.prompt.text, file) for take in takes for file in self.teacher.files(take).values()]


def distance(output: Tensor, dense: Tensor) -> Tensor:
    """The relative L2 error. It is not squared, so its gradient does not fade as the error shrinks."""
    return (output.float() - dense).norm() / dense.norm()

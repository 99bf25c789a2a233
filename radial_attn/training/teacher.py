"""`Teacher`: the stock pipeline with dense attention and no LoRA, whose sampling is recorded in the cache."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import release_memory
from torch import Tensor
from tqdm import tqdm

from radial_attn.errors import InputError, RadialError
from radial_attn.generation.loading.components import load_components
from radial_attn.generation.options import Offload, Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.job import make_job
from radial_attn.training.cache import TEXT_COMPONENTS, Cache
from radial_attn.training.encoding import encode_texts
from radial_attn.training.job import TrainingJob
from radial_attn.training.options import DistillOptions
from radial_attn.training.prompts import Take
from radial_attn.training.sampling import seeded

_STEPS_KEPT = 16  # of each video, for each expert. Neighbouring steps teach much the same, and all take disk space.
# The transformer's keywords that hold a prompt, and the pipeline's for the same tensors.
_EMBEDDINGS = {
    "encoder_hidden_states": "prompt_embeds",
    "pooled_projections": "pooled_prompt_embeds",
    "encoder_attention_mask": "prompt_attention_mask",
}


class Teacher:
    """It samples as `generate --pattern dense` does. Making one checks the options, and loads no weights.

    A step's file holds the transformer's arguments other than the prompt, and `velocities`: its output for the prompt,
    and under classifier-free guidance also for the negative prompt.

    Attributes:
        negative_prompt: None if each step is one forward, because guidance is off or is an input of the model.
        guidance: The scale of the expert that is trained.
    """

    def __init__(self, job: TrainingJob, options: DistillOptions, cache: Cache) -> None:
        self.job, self.cache = job, cache
        given = ("model", "dtype", "flow_shift", "guidance", "guidance_2", "negative_prompt")
        sampling = Options.of(
            **{name: getattr(options, name) for name in given},
            size=job.size,
            steps=options.sampling_steps,
            device=str(job.placement.device),
            pattern="dense",
        )
        self.sampling = make_job(sampling, Ranks())
        self.arguments = dict(self.sampling.arguments)
        negative, scale = self.arguments.pop("negative_prompt", ""), self.arguments["guidance_scale"]
        self.negative_prompt = negative if scale > 1 and not self.sampling.task.takes("true_cfg_scale") else None
        self.guidance = self.arguments.get("guidance_scale_2", scale) if job.expert == "transformer_2" else scale
        self._steps = self._steps_by_expert()
        if not self._steps[job.expert]:
            raise InputError(f"this expert runs none of the {self.steps} steps of sampling; raise --sampling-steps")
        self.model = job.fingerprint(*job.checkpoint.experts, "scheduler", *TEXT_COMPONENTS)
        settings = sorted(self.arguments.items()), self.sampling.schedule.to_dict(), self.negative_prompt
        self._key = self.model, job.checkpoint.index.get("boundary_ratio"), job.placement.dtype, *settings

    @property
    def steps(self) -> int:
        return self.sampling.schedule.steps

    def files(self, take: Take, expert: str | None = None) -> dict[int, Path]:
        """By step, the files that are kept of a video: evenly spaced steps, from an offset that varies by video."""
        steps = self._steps[expert or self.job.expert]
        count = min(len(steps), _STEPS_KEPT)
        offset = int(torch.randint(max(len(steps), 1), (), generator=seeded("steps", *take.key)))
        kept = (steps[(place * len(steps) + offset) // count] for place in range(count))
        return {step: self.cache.path("step", *self._key, *take.key, step) for step in kept}

    def embeddings(self, text: str) -> dict[str, Tensor]:
        """The transformer's keywords for a prompt, as the pipeline passes them."""
        place, conditions = self.job.placement, self.cache.read(self.cache.text(text))
        return {name: conditions[name].to(place.device, place.dtype) for name in conditions.keys() & _EMBEDDINGS}

    @torch.no_grad()
    def record(self, takes: list[Take], ranks: Ranks) -> None:
        """Sample those of this process's share of the videos that the cache lacks."""
        share = slice(ranks.rank % ranks.count, None, ranks.count)
        texts = {take.prompt.text: f"the prompt on line {take.prompt.line}" for take in takes}
        if self.negative_prompt is not None:
            texts[self.negative_prompt] = "the negative prompt"
        encode_texts(self.job, self.cache, dict(list(texts.items())[share]), ranks)
        if ranks.count > 1:
            torch.distributed.barrier()
        if missing := [take for take in takes[share] if not all(map(self.cache.has, self.files(take).values()))]:
            self._sample_all(missing, ranks)
            release_memory()

    def _sample_all(self, takes: list[Take], ranks: Ranks) -> None:
        pipe = self._load()
        with tqdm(desc="Sampling dense", total=len(takes) * self.steps, unit="step", disable=not ranks.leads) as bar:
            for take in takes:
                # Both experts' steps are kept, so that their two runs can share one cache.
                files = {step: file for name in self._steps for step, file in self.files(take, name).items()}
                for step, tensors in enumerate(self._sample(pipe, take, bar)):
                    if step in files:
                        self.cache.put(files[step], tensors)

    def _load(self) -> Any:
        checkpoint, place, sampling = self.job.checkpoint, self.job.placement, self.sampling
        loaded = {"scheduler": sampling.schedule.scheduler(checkpoint)}
        left_out = "vae", *TEXT_COMPONENTS
        pipe = load_components(checkpoint, sampling.task.pipeline_class, {"default": place.dtype}, left_out, loaded)
        pipe.vae_scale_factor_temporal, pipe.vae_scale_factor_spatial = checkpoint.preset.vae_stride
        pipe.set_progress_bar_config(disable=True)
        takes_turns = checkpoint.has_two_experts and place.device.type != "cpu"  # as only one is trained at a time
        replace(place, offload=Offload.model if takes_turns else Offload.none).move(pipe)
        return pipe

    def _sample(self, pipe: Any, take: Take, bar: Any) -> list[dict[str, Tensor]]:
        """The content of each step's file."""
        steps: list[dict[str, Tensor]] = []
        forwards: list[tuple[dict[str, Any], Tensor]] = []

        def end_step(*_: Any) -> dict[str, Any]:
            inputs, velocities = forwards[0][0], torch.stack([velocity for _, velocity in forwards])
            if not velocities.isfinite().all():
                raise RadialError(
                    f"the dense model produced NaN for the prompt on line {take.prompt.line}; "
                    "check its weights and --guidance, or try --dtype float32"
                )
            own = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and name not in _EMBEDDINGS}
            own["velocities"] = velocities
            steps.append({name: x.cpu().clone(memory_format=torch.contiguous_format) for name, x in own.items()})
            forwards.clear()
            bar.update()
            return {}

        def note(_: Any, __: Any, inputs: dict[str, Any], output: tuple[Tensor]) -> None:
            forwards.append((inputs, output[0]))

        hooks = [getattr(pipe, name).register_forward_hook(note, with_kwargs=True) for name in self._steps]
        start = {"generator": seeded("video", *take.key), **dict(self._prompts(take))}
        pipe(**start, **self.arguments, output_type="latent", callback_on_step_end=end_step)
        for hook in hooks:
            hook.remove()
        return steps

    def _prompts(self, take: Take) -> Iterator[tuple[str, Tensor]]:
        for prefix, text in (("", take.prompt.text), ("negative_", self.negative_prompt)):
            if text is not None:
                yield from ((prefix + _EMBEDDINGS[name], value) for name, value in self.embeddings(text).items())

    def _steps_by_expert(self) -> dict[str, range]:
        checkpoint, first = self.job.checkpoint, self.steps
        if (boundary := checkpoint.index.get("boundary_ratio")) is not None:
            scheduler = self.sampling.schedule.scheduler(checkpoint)
            scheduler.set_timesteps(self.steps)
            first = int((scheduler.timesteps >= boundary * scheduler.config.num_train_timesteps).sum())
        steps = {"transformer": range(first), "transformer_2": range(first, self.steps)}
        return {name: steps[name] for name in checkpoint.experts}

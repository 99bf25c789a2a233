"""`Schedule`: the checkpoint's scheduler or one chosen by name, with its flow shift."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from radial_attn.errors import InputError
from radial_attn.generation.loading.checkpoint import SAMPLER_CLASSES, Checkpoint
from radial_attn.generation.loading.trained import sampler_class, sampler_config
from radial_attn.generation.options import Scheduler
from radial_attn.generation.request.task import Task

_CLASSES = {
    Scheduler.euler: "FlowMatchEulerDiscreteScheduler",
    Scheduler.lcm: "FlowMatchLCMScheduler",
    Scheduler.unipc: "UniPCMultistepScheduler",
    Scheduler.dpmpp: "DPMSolverMultistepScheduler",
}
_MULTISTEP = (Scheduler.unipc, Scheduler.dpmpp)
# Other pipelines rely on their own scheduler: they invert its sigmas, shift by size, or write over its samples.
_TAKE_ANY_SCHEDULER = ("Wan", "HunyuanVideo")
_TAKE_DISTILLED = ("WanPipeline", "WanImageToVideoPipeline")


@dataclass(frozen=True)
class Schedule:
    """`name` is None for the checkpoint's own scheduler. `changes` are entries of the scheduler's config."""

    name: Scheduler | None
    changes: dict[str, float]
    steps: int

    @classmethod
    def of(
        cls, name: Scheduler | None, shift: float | None, steps: int, checkpoint: Checkpoint, task: Task
    ) -> "Schedule":
        if name in SAMPLER_CLASSES:
            return cls._distilled(name, shift, steps, checkpoint, task)
        config, key = checkpoint.scheduler, checkpoint.shift_key
        has_shift = key in config and not config.get("use_dynamic_shifting")
        if shift is not None and not has_shift:
            raise InputError(f"this model's {config.get('_class_name')} has no fixed shift; leave out --flow-shift")
        shift = (shift or checkpoint.preset.shift) if has_shift else None
        if name is None:
            schedule = cls(None, {} if shift is None else {key: shift}, steps)
        else:
            _check_name(name, has_shift, task)
            schedule = cls(name, {"flow_shift" if name in _MULTISTEP else "shift": shift or config[key]}, steps)
        schedule._check_absent_expert(checkpoint)
        return schedule

    @classmethod
    def _distilled(
        cls, name: Scheduler, shift: float | None, steps: int, checkpoint: Checkpoint, task: Task
    ) -> "Schedule":
        kind, pipeline = sampler_class(name), task.pipeline_class.__name__
        if pipeline not in _TAKE_DISTILLED:
            raise InputError(
                f"{kind.title}'s sampler runs Wan from text or an image, not {pipeline}; use another model"
            )
        if shift is not None:
            raise InputError(f"{kind.title}'s sampler has the noise levels of its training; leave out --flow-shift")
        if steps not in kind.step_counts:
            counts = " or ".join(map(str, kind.step_counts))
            raise InputError(f"{kind.title}'s sampler takes {counts} steps, not {steps}; leave out --steps")
        schedule = cls(name, sampler_config(name, checkpoint), steps)
        schedule._check_absent_expert(checkpoint)
        return schedule

    def scheduler(self, checkpoint: Checkpoint) -> Any:
        import diffusers

        if self.name in SAMPLER_CLASSES:
            return sampler_class(self.name)(**self.changes)
        if self.name is None:
            own = getattr(diffusers, str(checkpoint.class_of("scheduler")))
            return own.from_config(checkpoint.scheduler, **self.changes)
        kind = getattr(diffusers, _CLASSES[self.name])
        if self.name in _MULTISTEP:
            return kind(prediction_type="flow_prediction", use_flow_sigmas=True, **self.changes)
        scheduler = kind(**self.changes)
        # Distilled models are trained on evenly spaced sigmas from 1. diffusers would put the last step near 0.
        scheduler.sigma_min = 1 / self.steps
        return scheduler

    def share_noise(self, scheduler: Any, generator: torch.Generator) -> None:
        """Make LCM and its kin draw noise from the video's generator, which these pipelines do not pass to `step`."""
        if self.name in (Scheduler.lcm, *SAMPLER_CLASSES):
            scheduler.step = partial(type(scheduler).step, scheduler, generator=generator)

    def to_dict(self) -> dict[str, Any]:
        return self.changes if self.name is None else {"name": self.name.value, **self.changes}

    def _check_absent_expert(self, checkpoint: Checkpoint) -> None:
        """One expert may be absent if the boundary gives it no step. diffusers would fail only on reaching it."""
        boundary = checkpoint.index.get("boundary_ratio")
        if checkpoint.has_two_experts or (boundary is None and checkpoint.experts == ("transformer",)):
            return
        scheduler = self.scheduler(checkpoint)
        scheduler.set_timesteps(self.steps)
        is_first = scheduler.timesteps >= (boundary or 0) * scheduler.config.num_train_timesteps
        (absent,) = checkpoint.absent_experts
        if count := int((is_first if absent == "transformer" else ~is_first).sum()):
            ratio = "1.01" if absent == "transformer" else "0"
            raise InputError(
                f"this model has no {absent}, which would take {count} of the {self.steps} steps; download that "
                f"expert, or set boundary_ratio to {ratio} in model_index.json to give every step to the other one"
            )


def _check_name(name: Scheduler, has_shift: bool, task: Task) -> None:
    import diffusers

    pipeline, kind = task.pipeline_class.__name__, getattr(diffusers, _CLASSES[name])
    if not pipeline.startswith(_TAKE_ANY_SCHEDULER) or not has_shift:
        raise InputError(f"this model's {pipeline} runs only with its own scheduler; leave out --scheduler")
    if task.takes("sigmas") and "sigmas" not in inspect.signature(kind.set_timesteps).parameters:
        raise InputError(f"{pipeline} sets its own sigmas, which {kind.__name__} cannot take; choose euler or lcm")

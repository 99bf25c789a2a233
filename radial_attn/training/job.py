"""`TrainingJob`: the options with their defaults filled in, checked against the model before any weights load."""

import hashlib
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from radial_attn.adapters.diffusers.model_tree import EXPERTS
from radial_attn.backends import check_backend, choose_backend
from radial_attn.backends.base import Feature, Problem
from radial_attn.errors import InputError
from radial_attn.families import FAMILIES, Preset
from radial_attn.families.family import Training
from radial_attn.generation.loading.checkpoint import Checkpoint
from radial_attn.generation.loading.lora.record import LoraRecord
from radial_attn.generation.loading.trained import trained_method
from radial_attn.generation.options import Offload, Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.job import attention_settings
from radial_attn.generation.request.placement import Placement, choose_placement
from radial_attn.generation.request.sizes import check_size, picture_size, whole_latent_frames
from radial_attn.grid import TokenGrid
from radial_attn.masks import Use
from radial_attn.runtime import Settings
from radial_attn.training.options import DISTILLED_DENSITY, DistillOptions, SharedOptions, TrainingOptions
from radial_attn.training.sampling import NoiseLevels

_DENSE_STEPS = 2 / 50  # the warm-up that Radial Attention's authors use with such a LoRA
_DECAY_FACTOR = 1.0  # likewise
_RECORDED = ("pattern", "density", "decay_factor", "dense_layers", "block_size")
_SAMPLED_BYTES = 2**20


@dataclass(frozen=True)
class TrainingJob:
    """`expert` is the name of the pipeline's component that is trained."""

    options: SharedOptions
    checkpoint: Checkpoint
    training: Training
    placement: Placement
    settings: Settings
    record: LoraRecord
    noise: NoiseLevels
    expert: str
    batch_size: int

    @property
    def size(self) -> str:
        return f"{self.record.height}x{self.record.width}x{self.record.frames}"

    def identity(self) -> dict[str, Any]:
        """The settings that must be unchanged for a run to resume, keyed by option name."""
        mask = ("dense_layers", "density", "decay_factor", "block_size")
        return {
            "command": self.options.command,
            "model": self.fingerprint(self.expert),
            **{name: getattr(self.record, name) for name in ("height", "width", "frames", "fps", "flow_shift")},
            **{name: getattr(self.options, name) for name in ("expert", "learning_rate", "rank", "seed")},
            "pattern": "dense" if self.settings.always_dense else self.settings.pattern,
            **{name: getattr(self.settings, name) for name in mask if not self.settings.always_dense},
            "batch_size": self.batch_size,
            "dtype": str(self.placement.dtype).removeprefix("torch."),
        }

    def fingerprint(self, *components: str) -> str:
        """Identify these components by sampling their files, so that moving the model's folder changes nothing."""
        source = self.checkpoint.folder
        if not self.checkpoint.is_local:
            return self.checkpoint.source
        digest = hashlib.sha256()
        for path in sorted(path for name in components for path in source.glob(f"{name}/[!.]*") if path.is_file()):
            with path.open("rb") as file:
                for eighth in range(8):
                    file.seek(path.stat().st_size * eighth // 8)
                    digest.update(file.read(_SAMPLED_BYTES))
        return digest.hexdigest()[:16]


def make_training_job(options: SharedOptions, checkpoint: Checkpoint, ranks: Ranks) -> TrainingJob:
    preset, training = checkpoint.preset, checkpoint.family.training
    if training is None or checkpoint.pipeline_class != training.pipeline:
        able = " and ".join(family.name for family in FAMILIES.values() if family.training)
        raise InputError(
            f"this model is a {checkpoint.pipeline_class}; {options.command} takes text-to-video {able} models"
        )
    if method := trained_method(checkpoint, Options(), {}):
        raise InputError(f"this model was trained with {method.title}; give one that was trained with dense attention")
    placement = choose_placement(options.device, options.dtype, Offload.none, ranks)
    if placement.dtype == torch.float16:
        raise InputError("gradients vanish in float16; use --dtype bfloat16, or float32 on a GPU that lacks it")
    batch_size = options.batch_size or ranks.count
    if batch_size % ranks.count:
        raise InputError(f"--batch-size must be a multiple of the {ranks.count} processes, not {batch_size}")

    is_distilling = isinstance(options, DistillOptions)
    settings = _settings(options, preset)
    placement.check_model(settings, preset)
    frames = whole_latent_frames(options.frames or (preset.frames if is_distilling else 2 * preset.frames - 1), preset)
    height, width = picture_size(options.height, options.width, preset, None)
    check_size(height, width, frames, preset, settings)
    if is_distilling:
        settings = _surely_sparse(settings, preset, preset.grid(height, width, frames), placement)

    scheduler = checkpoint.scheduler
    shift = options.flow_shift or preset.shift or scheduler.get("flow_shift") or scheduler.get("shift") or 1.0
    expert, noise = _expert(options.expert, checkpoint, shift)
    mask = {name: value for name in _RECORDED if (value := getattr(settings, name)) is not None}
    schedule = {"dense_steps": 0 if is_distilling else _DENSE_STEPS, "dense_last_steps": 0}
    attention = None if settings.always_dense else mask | schedule
    fps = float((isinstance(options, TrainingOptions) and options.fps) or preset.fps)
    record = LoraRecord(attention, height, width, frames, fps, shift, expert if options.expert else None, is_distilling)
    return TrainingJob(options, checkpoint, training, placement, settings, record, noise, expert, batch_size)


def _settings(options: SharedOptions, preset: Preset) -> Settings:
    attention_settings({"pattern": options.pattern}).check_support(Use.GRADIENTS)
    given = {
        setting.name: getattr(options, setting.name) for setting in fields(Settings) if hasattr(options, setting.name)
    }
    settings = attention_settings({**given, "dense_steps": 0})
    if settings.density is None and settings.decay_factor is None:
        if isinstance(options, TrainingOptions) and settings.is_radial:
            settings = replace(settings, decay_factor=_DECAY_FACTOR)
        elif isinstance(options, DistillOptions) and settings.pattern == "adaptive":
            settings = replace(settings, density=DISTILLED_DENSITY)
    check_backend(settings.backend, Feature.GRADIENTS)
    return settings.filled_from(preset.settings)


def _surely_sparse(settings: Settings, preset: Preset, grid: TokenGrid, placement: Placement) -> Settings:
    """Distilling through dense attention teaches nothing. So this names the backend, as `auto` may run dense."""
    config, selector, block = preset.config, settings.mask.prepare(grid, settings), settings.block_size
    if selector.density >= 1:
        raise InputError(
            f"attention skips nothing at {grid.tokens:,} tokens with these settings, so there is nothing to learn; "
            "lower --density, or give a larger size"
        )
    if (settings.dense_layers or 0) >= config["num_layers"] + config.get("num_single_layers", 0):
        raise InputError("--dense-layers covers every layer, so there is nothing to learn; lower it")
    problem = Problem(placement.device, placement.dtype, config["attention_head_dim"], block, block)
    for feature in (Feature.GRADIENTS, *selector.needs(settings)):
        problem = problem.needing(feature, True)
    return replace(settings, backend=choose_backend(settings.backend, problem).name)


def _expert(number: int | None, checkpoint: Checkpoint, shift: float) -> tuple[str, NoiseLevels]:
    boundary = checkpoint.index.get("boundary_ratio")
    if number is None and (boundary is None or not checkpoint.has_two_experts):
        return checkpoint.experts[0], NoiseLevels(shift)
    if boundary is None:
        raise InputError("this model has one transformer; leave out --expert")
    if number in (1, 2):
        if (name := EXPERTS[number - 1]) not in checkpoint.experts:
            raise InputError(f"this model's folder has no {name}; give the other --expert")
        return name, NoiseLevels(shift, low=boundary) if number == 1 else NoiseLevels(shift, high=boundary)
    raise InputError("this model has two experts, each with a LoRA of its own; give --expert 1 (high noise) or 2 (low)")

"""Recognising a checkpoint that was trained with VSA or SLA from its tensors' names, and finding its sampler."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from radial_attn.adapters.diffusers.trained_layers import TRAINED_CLASS, WEIGHT_FILES, method_among, names_in
from radial_attn.errors import InputError
from radial_attn.families import PRESETS
from radial_attn.generation.loading.checkpoint import SAMPLER_CLASSES, Checkpoint
from radial_attn.generation.loading.hub import HubPath
from radial_attn.generation.loading.weights.sources import find_file
from radial_attn.generation.loading.weights.stored import read_stored
from radial_attn.generation.loading.weights.weight import FileFault
from radial_attn.generation.options import Options, Scheduler, flag_name
from radial_attn.masks.trained import TrainedMask


def trained_method(
    checkpoint: Checkpoint, options: Options, known: Mapping[str, Collection[str]]
) -> TrainedMask | None:
    """The method that the experts were trained with. `known` has the tensors' names for those that have been read.

    An expert whose names cannot be read yet has no say. Whatever is wrong with it is reported when it is loaded.
    """
    if checkpoint.preset.transformer_class != TRAINED_CLASS:
        return None
    names = [known.get(expert) or _names(checkpoint, expert, options) for expert in checkpoint.experts]
    methods = {method_among(own) for own in names if own is not None}
    if len(methods) > 1:
        kinds = " and the other with ".join(sorted(mask.title if mask else "dense attention" for mask in methods))
        raise InputError(
            f"one expert was trained with {kinds}; give both of a pair, as --transformer and --transformer-2"
        )
    return methods.pop() if methods else None


def _names(checkpoint: Checkpoint, expert: str, options: Options) -> Collection[str] | None:
    if (source := getattr(options, expert)) is None:
        return names_in(checkpoint.folder / expert) or _names_on_hub(checkpoint, expert)
    if (hub := HubPath.parse(source)) and not Path(source).is_file() and not source.lower().endswith(".pth"):
        # The download can wait until all else is checked, unless a density would be checked against the wrong method.
        if options.settings.get("density") is None:
            return None
        if hub.file.endswith(".safetensors"):
            with suppress(InputError):
                return hub.tensor_names(hub.file)
    with suppress(FileFault):
        return read_stored([find_file(flag_name(expert), source)]).weights.keys()
    return None


def _names_on_hub(checkpoint: Checkpoint, expert: str) -> Collection[str] | None:
    """The presets' own repositories are known to be dense, so they need no request."""
    if checkpoint.is_local or (hub := HubPath.parse(checkpoint.source)) is None:
        return None
    if any(hub.repository == preset.checkpoint for preset in PRESETS.values()):
        return ()
    hub = replace(hub, revision=checkpoint.folder.name)
    with suppress(InputError):
        files = [Path(file) for file in hub.list_files(f"the {expert}")]
        own = [file for file in files if file.parent.name == expert and WEIGHT_FILES.fullmatch(file.name)]
        return [name for file in own if file.suffix != ".json" for name in hub.tensor_names(file.as_posix())]
    return None


def own_sampler(checkpoint: Checkpoint, options: Options, method: TrainedMask | None) -> Scheduler | None:
    """The sampler that the model was distilled for, or None. Every published Wan model with SLA takes rCM's."""
    if options.scheduler in SAMPLER_CLASSES:
        return options.scheduler
    if checkpoint.sampler or method is None:
        return checkpoint.sampler
    if method.name == "sla":
        return Scheduler.rcm
    if options.scheduler is None and (options.transformer or options.transformer_2):
        raise InputError(
            f"this transformer was trained with {method.title}, and its file does not say whether it was distilled; "
            "for FastWan, give --scheduler dmd or FastWan's own --model, and for Wan2.1-VSA, --scheduler unipc"
        )
    return None


def sampler_class(name: Scheduler) -> Any:
    from radial_attn.generation.loading import samplers

    return getattr(samplers, SAMPLER_CLASSES[name])


def sampler_config(name: Scheduler, checkpoint: Checkpoint) -> dict[str, float]:
    """TurboDiffusion starts from more noise when it starts from an image."""
    if name is Scheduler.dmd:
        return {"num_train_timesteps": 1000}
    return {"sigma_max": 200.0 if "ImageToVideo" in checkpoint.stock_pipeline else 80.0}

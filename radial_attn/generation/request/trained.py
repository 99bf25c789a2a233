"""The options that a model implies if it was trained with a sparse attention, or distilled for a sampler."""

from collections.abc import Iterable
from dataclasses import replace

from radial_attn.adapters.diffusers.trained_layers import refuse_trained_pattern, settings_for
from radial_attn.generation.loading.checkpoint import Checkpoint
from radial_attn.generation.loading.trained import own_sampler, sampler_class, trained_method
from radial_attn.generation.loading.weights.model_file import ModelFile
from radial_attn.generation.options import Options
from radial_attn.runtime import Settings


def as_trained(
    options: Options, settings: Settings, checkpoint: Checkpoint, files: Iterable[ModelFile] | None
) -> Options:
    """The options with the model's own method, sampler, steps and guidance. Calling it again changes nothing.

    Args:
        options: As the user gave them.
        settings: The settings of attention among them.
        checkpoint: The model.
        files: The single files, or None if they have not been downloaded yet.
    """
    method = trained_method(checkpoint, options, {file.component: file.fit.weights for file in files or ()})
    if method is not None:
        density = settings_for(method, checkpoint.preset.config["num_attention_heads"], settings).density
        options = replace(options, settings={**options.settings, "pattern": method.name, "density": density})
    elif files is not None:
        refuse_trained_pattern(settings.mask)
    if (sampler := own_sampler(checkpoint, options, method)) is None:
        return options
    steps = options.steps or sampler_class(sampler).step_counts[-1]
    return replace(options, scheduler=options.scheduler or sampler, steps=steps, guidance=options.guidance or 1.0)

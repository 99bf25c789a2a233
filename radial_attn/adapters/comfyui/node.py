"""The node: its inputs, and the one wrapper that it adds to a clone of the model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from radial_attn.adapters.comfyui import host
from radial_attn.adapters.comfyui.models import model_of
from radial_attn.adapters.comfyui.run import Run
from radial_attn.adapters.comfyui.schedule import Schedule
from radial_attn.backends import BACKENDS
from radial_attn.errors import InputError, check_tolerance
from radial_attn.masks import MASKS, find_mask
from radial_attn.masks.adaptive.levels import LEVELS, WARMUP_SHARE
from radial_attn.runtime import Runtime

_KEY = "radial_attn"
_AUTOMATIC_AT_ZERO = ("density", "warmup_density", "decay_factor", "tolerance")


def _advanced(kind: str | list[str], default: object, tooltip: str, **limits: float) -> tuple[Any, dict[str, Any]]:
    return kind, {"default": default, "tooltip": tooltip, "advanced": True, **limits}


_fraction = partial(_advanced, "FLOAT", min=0.0, max=1.0, step=0.01)

# A saved workflow holds these values by position, so a new input goes last.
_ADVANCED = {
    "pattern": _advanced(
        [name for name, mask in MASKS.items() if not mask.needs_layer],
        "adaptive",
        "adaptive chooses blocks by content. With wan or hunyuan, quality is ignored.",
    ),
    "density": _fraction(
        0.0, "The share of blocks to keep, in place of quality. With a tolerance it is a ceiling. 0 leaves it out."
    ),
    "warmup_density": _fraction(
        0.0, "The same for the warm-up of adaptive attention. 1 is dense, and 0 leaves it out."
    ),
    "dense_steps": _fraction(
        WARMUP_SHARE, "The warm-up, as a fraction of all the denoising steps, even if several samplers split them."
    ),
    "dense_last_steps": _fraction(0.0, "The last fraction of the whole denoising, which runs dense."),
    "dense_layers": _advanced("INT", 1, "The first layers, which run dense at every step.", min=0, max=1000),
    "decay_factor": _advanced(
        "FLOAT", 0.0, "Scales the bands of a radial mask. 0 uses the mask's default.", min=0.0, max=16.0, step=0.05
    ),
    "far_field": _advanced("BOOLEAN", False, "Lets the blocks that a radial mask skips take part through summaries."),
    "backend": _advanced(
        ["auto", *BACKENDS], "auto", "auto runs dense where sparse would be no faster. Any other always runs sparse."
    ),
    "measure": _advanced("BOOLEAN", False, "Reports each layer's error against dense attention, at some cost in time."),
    "tolerance": _fraction(
        0.0, "The relative error that an attention call may have, such as 0.03. With 0, quality decides.", step=0.001
    ),
}


class RadialAttention:
    """Model in, model out."""

    CATEGORY = "model/patch"
    DESCRIPTION = "Makes a video model's self-attention sparse. After each run, the sampler shows what ran sparse."
    SEARCH_ALIASES = ("sparse attention", "adaptive attention")
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        quality = {"default": "balanced", "tooltip": "fast skips the most work, and best stays closest to dense."}
        return {"required": {"model": ("MODEL",), "quality": (list(LEVELS), quality)}, "optional": _ADVANCED}

    def patch(self, model: Any, quality: str, **advanced: Any) -> tuple[Any]:
        """A clone of `model`, on which this node replaces any earlier one of its kind."""
        model_of(model.get_model_object("diffusion_model"))
        sample = partial(_sample, _settings(quality, advanced))
        clone = model.clone()
        clone.remove_wrappers_with_key("outer_sample", _KEY)
        clone.add_wrapper_with_key("outer_sample", _KEY, sample)
        return (clone,)


def _settings(quality: str, advanced: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `Runtime`. They are checked here, before a model is loaded onto the GPU."""
    settings = {name: advanced.get(name, options["default"]) for name, (_, options) in _ADVANCED.items()}
    check_tolerance(settings["tolerance"])
    settings |= {name: settings[name] or None for name in _AUTOMATIC_AT_ZERO}
    settings |= {name: float(settings[name]) for name in ("dense_steps", "dense_last_steps")}  # an int would count
    # The node always has a quality, so a density without a tolerance is how it asks for that very density.
    is_fixed = settings["density"] is not None and settings["tolerance"] is None
    settings["quality"] = quality if "tolerance" in find_mask(settings["pattern"]).takes and not is_fixed else None
    if settings["dense_steps"] + settings["dense_last_steps"] >= 1:
        raise InputError("dense_steps and dense_last_steps cover the whole denoising; lower them, or bypass the node")
    Runtime(**settings)
    return settings


def _sample(
    settings: Mapping[str, Any],
    executor: Any,
    noise: Tensor,
    latent: Tensor,
    sampler: Any,
    sigmas: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """ComfyUI's wrapper around one sampler's work. The guider's options are a copy that lasts as long as that."""
    guider = executor.class_obj
    part = guider.model_patcher.get_model_object
    schedule = Schedule(sigmas[:-1].tolist() or sigmas.tolist(), part("model_sampling").percent_to_sigma)
    run = Run(model_of(part("diffusion_model")).name, settings, schedule)
    guider.model_options["transformer_options"]["wrappers"].setdefault("apply_model", {})[_KEY] = [run.apply_model]
    out = executor(noise, latent, sampler, sigmas, *args, **kwargs)
    host.show(run.report())
    return out

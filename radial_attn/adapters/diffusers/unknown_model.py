"""Inspecting a transformer that has no built-in `Family`, and writing a template of one for the user to complete."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from radial_attn.errors import InputError
from radial_attn.families import FAMILIES
from radial_attn.families.family import grid_of_latents
from radial_attn.grid import TokenGrid

# `out_channels` matches the latents of a model that concatenates its conditioning channels inside `forward`.
_CHANNEL_NAMES = ("in_channels", "in_dim", "in_visual_dim", "out_channels")
_CHANNEL_AXES = (1, 2, 4)

_TEMPLATE = """\
def grid(config, inputs):
    # inputs has {arguments}
    frames, rows, columns = ...  # counted in tokens, after patching
    return radial_attn.TokenGrid(frames, rows * columns, text_tokens=0, text_first=False, columns=columns)

attention = {paths!r}  # keep only the video's self-attention
radial_attn.apply(pipe, family=radial_attn.Family({name!r}, attention, grid))"""


def possible_self_attention(transformer: nn.Module) -> dict[str, str]:
    """Map each candidate self-attention module's name to its path, with `*` in place of the block's number."""
    paths = {
        name: re.sub(r"(?<=\.)\d+(?=\.)", "*", name.replace("._orig_mod", ""))
        for name, module in transformer.named_modules()
        if hasattr(module, "processor") and not getattr(module, "is_cross_attention", False)
    }
    return {name: path for name, path in paths.items() if "*" in path}


def video_of_latents(config: Any, inputs: Mapping[str, Any]) -> TokenGrid:
    """The grid of the video tokens. Packed latents are refused, since they may include conditioning tokens."""
    latents = next((value for value in inputs.values() if isinstance(value, Tensor)), None)
    shape = [] if latents is None else list(latents.shape)
    if len(shape) != 5:
        raise InputError(f"its first tensor is {shape}, and not latents with frames, height and width")
    axes = [axis for name in _CHANNEL_NAMES for axis in _CHANNEL_AXES if shape[axis] == config.get(name)]
    if not axes:
        raise InputError(f"its config does not tell which axis of the latents {shape} has the channels")
    return grid_of_latents(config, [size for axis, size in enumerate(shape) if axis not in (0, axes[0])])


def why_unsearchable(transformer: nn.Module) -> str | None:
    """Why the model's self-attention cannot be found automatically, or None if nothing rules that out yet."""
    if not possible_self_attention(transformer):
        return "its repeated blocks have no attention module with a diffusers processor"
    config = getattr(transformer, "config", None)
    size = config.get("patch_size") if isinstance(config, Mapping) else None
    if not isinstance(size, int) and not (isinstance(size, list | tuple) and len(size) == 3):
        return (
            "it has no config with the patch_size of a video, which would tell how many of its tokens are the video's"
        )
    return None


def not_found(transformer: nn.Module, cause: str) -> InputError:
    name = type(transformer).__name__
    refusal = f"{name} is not a supported model, and its self-attention was not found: {cause}"
    return with_template(transformer, f"{refusal}. The supported transformers are {', '.join(FAMILIES)}")


def with_template(transformer: nn.Module, refusal: str) -> InputError:
    paths = tuple(dict.fromkeys(possible_self_attention(transformer).values()))
    if not paths:
        return InputError(f"{refusal}. Call a radial_attn.Runtime in place of the model's own attention")
    arguments = ", ".join(inspect.signature(transformer.forward).parameters)
    template = _TEMPLATE.format(arguments=arguments, paths=paths, name=type(transformer).__name__)
    return InputError(f"{refusal}. To describe it yourself, fill in this family:\n\n{template}")

"""The `replace_*_attention` functions of mit-han-lab/radial-attention, as calls of `radial_attn.apply`.

They keep upstream's defaults, which differ from our presets: no dense steps or layers, and a decay factor of 1. Their
size arguments are checked and then ignored, since each forward shows the size. See docs/migration.md.
"""

from collections.abc import Callable
from typing import Any

from radial_attn.adapters import Handle, apply
from radial_attn.adapters.diffusers.model_tree import transformers_of
from radial_attn.errors import InputError, whole_number

__all__ = ["replace_hunyuan_attention", "replace_wan22_attention", "replace_wan_attention"]


def _replacer(name: str, pattern: str, model_name: str) -> Callable[..., Handle]:
    """Build one `replace_*_attention` function. They differ only in the pattern and the model that they expect."""

    def replace(
        pipe: Any,
        height: int,
        width: int,
        num_frames: int,
        dense_layers: int = 0,
        dense_timesteps: int = 0,
        decay_factor: float = 1.0,
        sparsity_type: str = "radial",
        use_sage_attention: bool = False,
    ) -> Handle:
        """Patch `pipe` in place, both experts if it has two, and return the handle."""
        for label, value in (("height", height), ("width", width), ("num_frames", num_frames)):
            whole_number(label, value)
        dense_steps = whole_number("dense_timesteps", dense_timesteps, minimum=0)
        if sparsity_type not in ("radial", "dense"):
            raise InputError(f"sparsity_type must be 'radial' or 'dense', not {sparsity_type!r}")
        for model in transformers_of(pipe):
            if not any(base.__name__.startswith(model_name) for base in type(model).__mro__):
                raise InputError(f"{name} is for {model_name}, not {type(model).__name__}; use radial_attn.apply(pipe)")
        return apply(
            pipe,
            dense_steps=1.0 if sparsity_type == "dense" else dense_steps,
            dense_last_steps=0,
            dense_layers=dense_layers,
            decay_factor=decay_factor,
            pattern=pattern,
            backend="sage" if use_sage_attention else "auto",
            quantize_dense=bool(use_sage_attention),
        )

    replace.__name__ = replace.__qualname__ = name
    return replace


replace_wan_attention = _replacer("replace_wan_attention", "wan", "Wan")
replace_wan22_attention = _replacer("replace_wan22_attention", "wan", "Wan")
replace_hunyuan_attention = _replacer("replace_hunyuan_attention", "hunyuan", "HunyuanVideo")

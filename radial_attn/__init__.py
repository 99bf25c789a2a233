"""Radial Attention: O(n log n) sparse attention for video diffusion (Li et al., arXiv 2506.19852)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from radial_attn import old_pickles
from radial_attn.errors import BackendError, InputError, RadialError

if TYPE_CHECKING:
    from radial_attn.adapters import apply, parallelize
    from radial_attn.adapters.diffusers.chunking import chunk_blocks
    from radial_attn.adapters.linears.api import quantize_linears
    from radial_attn.families import Family
    from radial_attn.generation import compare, generate, load_trained
    from radial_attn.grid import TokenGrid
    from radial_attn.layout import BlockLayout, DeviceLayout
    from radial_attn.masks.adaptive.attention import adaptive_attention
    from radial_attn.masks.radial.rule import RadialPattern, radial_layout
    from radial_attn.ops.attention import sparse_attention
    from radial_attn.ops.packed import packed_attention
    from radial_attn.runtime import Runtime
    from radial_attn.training import distill, finetune

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "BlockLayout",
    "DeviceLayout",
    "Family",
    "InputError",
    "RadialError",
    "RadialPattern",
    "Runtime",
    "TokenGrid",
    "adaptive_attention",
    "apply",
    "chunk_blocks",
    "compare",
    "distill",
    "finetune",
    "generate",
    "load_trained",
    "packed_attention",
    "parallelize",
    "quantize_linears",
    "radial_layout",
    "sparse_attention",
]

_HOMES = {
    "adapters": ("apply", "parallelize"),
    "adapters.diffusers.chunking": ("chunk_blocks",),
    "adapters.linears.api": ("quantize_linears",),
    "families": ("Family",),
    "generation": ("compare", "generate", "load_trained"),
    "grid": ("TokenGrid",),
    "layout": ("BlockLayout", "DeviceLayout"),
    "masks.radial.rule": ("RadialPattern", "radial_layout"),
    "masks.adaptive.attention": ("adaptive_attention",),
    "ops.attention": ("sparse_attention",),
    "ops.packed": ("packed_attention",),
    "runtime": ("Runtime",),
    "training": ("distill", "finetune"),
}

old_pickles.register_modules()


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `radial-attn --help` does not wait for torch."""
    if name in ("adapters", "backends", "masks", "parallel"):  # the manual names these as `radial_attn.masks` and so on
        return import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{home}"), name)  # later uses skip this function
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""Making and comparing videos from a checkpoint, as the commands `generate` and `compare` do."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from radial_attn.generation.api import BatchResult, GeneratedVideo, generate, generate_batch
    from radial_attn.generation.comparison import Comparison, compare
    from radial_attn.generation.run.trained import load_trained

__all__ = ["BatchResult", "Comparison", "GeneratedVideo", "compare", "generate", "generate_batch", "load_trained"]
_HOMES = {"Comparison": ".comparison", "compare": ".comparison", "load_trained": ".run.trained"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line can read `options.py` without loading torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, ".api"), __name__), name)

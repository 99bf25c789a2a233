"""Training a LoRA for longer video or for sparser attention, as the commands `finetune` and `distill` do."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from radial_attn.training.api import TrainingResult, distill, finetune

__all__ = ["TrainingResult", "distill", "finetune"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line can read `options.py` without loading torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".api", __name__), name)

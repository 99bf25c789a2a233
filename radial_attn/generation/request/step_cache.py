"""diffusers' first-block cache, which skips a forward's other blocks when the first one's output barely changes."""

import inspect
from typing import Any

from radial_attn.adapters.diffusers.model_tree import find_modules
from radial_attn.errors import InputError
from radial_attn.generation.loading.checkpoint import Checkpoint
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.task import Task


def enable_step_cache(transformer: Any, threshold: float) -> None:
    from diffusers import FirstBlockCacheConfig

    transformer.enable_cache(FirstBlockCacheConfig(threshold=threshold))


def check_step_cache(checkpoint: Checkpoint, task: Task, ranks: Ranks) -> None:
    if cause := _why_not(checkpoint, task, ranks):
        raise InputError(f"{cause}; leave out --step-cache")


def _why_not(checkpoint: Checkpoint, task: Task, ranks: Ranks) -> str | None:
    if ranks.count > 1:
        return "under torchrun the ranks could skip different blocks, and would then wait for each other forever"
    if checkpoint.family.side_attention:
        return f"diffusers' cache would add {checkpoint.family.name}'s control twice in a skipped step"
    if "cache_context" not in inspect.getsource(task.pipeline_class):
        return f"{task.pipeline_class.__name__} does not call cache_context, which diffusers' step cache needs"
    if not _knows_blocks(checkpoint.empty_transformer(), checkpoint.family.block_paths[0]):
        return f"diffusers' cache does not know the blocks of {checkpoint.preset.transformer_class}"
    return None


def _knows_blocks(transformer: Any, path: str) -> bool:
    """The cache accepts Kandinsky's blocks, and then fails in their first call, because it reads `hidden_states`."""
    try:
        enable_step_cache(transformer, 1.0)
    except (ValueError, AttributeError, IndexError):
        return False
    return "hidden_states" in inspect.signature(type(find_modules(transformer, path)[0]).forward).parameters

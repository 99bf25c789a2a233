"""Every private or undocumented part of diffusers that the adapter reads. A new release breaks this file first."""

from typing import Any

BACKEND_ATTRIBUTE = "_attention_backend"  # of a processor: what `set_attention_backend` chose
CHECKPOINT_ATTRIBUTE = "_gradient_checkpointing_func"  # of a model: what runs a block under gradient checkpointing
PARALLEL_ATTRIBUTE = "_parallel_config"  # of a processor: what `enable_parallelism` has set


def active_attention_backend() -> Any:
    """diffusers' process-wide attention backend, which a processor uses if it has none of its own."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    return _AttentionBackendRegistry.get_active_backend()[0]


def follows_active_backend(processor_class: type) -> bool:
    """Whether a processor calls diffusers' dispatch and cannot be given a backend of its own, as Cosmos' does."""
    names = getattr(getattr(processor_class.__call__, "__code__", None), "co_names", ())
    return "dispatch_attention_fn" in names and not hasattr(processor_class, BACKEND_ATTRIBUTE)


def context_parallel_config(processor: Any) -> Any:
    """The context-parallel config that `enable_parallelism` has set, or None."""
    return getattr(vars(processor).get(PARALLEL_ATTRIBUTE), "context_parallel_config", None)


def context_parallel_group(config: Any) -> Any:
    """The process group across which a context-parallel config shards the tokens, with its ranks in token order."""
    return config._flattened_mesh.get_group()


def has_step_cache(block: Any) -> bool:
    return any(hook._is_stateful for hook in getattr(getattr(block, "_diffusers_hook", None), "hooks", {}).values())


def has_fused_projections(transformer: Any) -> bool:
    """Whether `fuse_qkv_projections` has ever replaced the model's processors."""
    return getattr(transformer, "original_attn_processors", None) is not None


def reset_step_cache(transformer: Any) -> None:
    """Clear the tensors that the model's step cache, if it has one, has kept from an earlier run."""
    if getattr(transformer, "is_cache_enabled", False):
        transformer._reset_stateful_cache()


def offload_device(transformer: Any) -> Any:
    """The device to which an offloaded model moves its inputs, or None."""
    return getattr(getattr(transformer, "_hf_hook", None), "execution_device", None)


def is_group_offloaded(model: Any) -> bool:
    hooks = (getattr(getattr(module, "_diffusers_hook", None), "hooks", {}) for module in model.modules())
    return any("group_offloading" in own for own in hooks)


def progress_bar_owners(pipe: Any) -> list[Any]:
    """The objects whose `progress_bar` the denoising loops call: the pipeline, or a modular pipeline's blocks."""
    if hasattr(type(pipe), "progress_bar"):
        return [pipe]
    # In diffusers 0.43, `pipe.blocks` returns a copy and the real blocks are in `_blocks`. 0.36 has only `blocks`.
    own = getattr(pipe, "__dict__", {})
    blocks = getattr(pipe, "sub_blocks", {}).values() or filter(None, [own.get("_blocks", own.get("blocks"))])
    return [owner for block in blocks for owner in progress_bar_owners(block)]


def steps_of_a_chunk(pipe: Any) -> int | None:
    """The steps per chunk if one progress bar spans several video chunks, or None. Valid once denoising has begun."""
    is_chunked = any(base.__name__ == "Cosmos2_5_TransferPipeline" for base in type(pipe).__mro__)
    return len(pipe.scheduler.timesteps) if is_chunked else None


def is_chunk_loop(block: Any) -> bool:
    """Whether this modular block leaves its `progress_bar` unused, and denoises a whole chunk in each `loop_step`."""
    names = "HeliosChunkLoopWrapper", "KandinskyS2VChunkLoopWrapper"
    return any(base.__name__ in names for base in type(block).__mro__)


def steps_in_chunk_loop(pipe: Any, block_state: Any, chunk: int) -> int:
    """The steps per chunk in a chunk loop, summed over a pyramid's stages. Valid once denoising has begun."""
    stages = getattr(block_state, "pyramid_num_inference_steps_list", None)
    if not stages:
        return len(pipe.scheduler.timesteps)
    return sum(stages) * (2 if chunk == 0 and getattr(block_state, "is_amplify_first_chunk", False) else 1)

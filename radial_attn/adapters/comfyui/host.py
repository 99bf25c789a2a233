"""Everything that the node imports from ComfyUI. The imports are lazy, so the package loads without ComfyUI."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def show(text: str) -> None:
    """Write text to ComfyUI's log, and show it under the running sampler node."""
    from comfy_execution.utils import get_executing_context
    from server import PromptServer

    logging.info(text)
    if (running := get_executing_context()) is not None:  # a script may sample with no server
        PromptServer.instance.send_progress_text(text, running.node_id, PromptServer.instance.client_id)


def global_attention() -> Any:
    """The attention that ComfyUI's command line and the GPU select."""
    from comfy.ldm.modules.attention import optimized_attention

    return optimized_attention


def own_allocations() -> AbstractContextManager[Any]:
    """Pause newer ComfyUI's reuse of a forward's allocations, for tensors that we cache across forwards."""
    from comfy import model_prefetch

    return getattr(model_prefetch, "pause_malloc_graph", nullcontext)()

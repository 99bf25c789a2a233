"""All that the node imports from ComfyUI. Each import waits for its first use, so the package loads without it."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def show(text: str) -> None:
    """Write to ComfyUI's log, and under the node that is running, which is a sampler."""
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
    """Newer releases record a forward's allocations and reuse them. A layout's plan must outlive the forward."""
    from comfy import model_prefetch

    return getattr(model_prefetch, "pause_malloc_graph", nullcontext)()

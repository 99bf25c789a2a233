"""Moving a model's weights to a GPU through pinned memory.

A plain `to` lets the driver read ordinary memory on one core, which also takes every page fault of a mapped file.
torch copies into pinned memory on all cores, and the GPU fetches one piece while the next is copied.
"""

import torch
from torch import Tensor, nn

_PIECE_BYTES = 2**26  # two pieces are pinned at a time
_FEWEST_BYTES = 2**20


def upload_weights(module: nn.Module, device: torch.device) -> None:
    """Move the large plain parameters that are on the CPU. The rest is left for `module.to`."""
    for weight in module.parameters() if device.type == "cuda" else ():
        if type(weight) is nn.Parameter and weight.is_cpu and weight.is_contiguous() and weight.nbytes >= _FEWEST_BYTES:
            weight.data = _uploaded(weight.data, device)


def _uploaded(source: Tensor, device: torch.device) -> Tensor:
    target, length = torch.empty_like(source, device=device), _PIECE_BYTES // source.element_size()
    for piece, place in zip(source.view(-1).split(length), target.view(-1).split(length), strict=True):
        pinned = piece.pin_memory()
        torch.cuda.current_stream(device).synchronize()  # or else pinned pieces would pile up behind a slow bus
        place.copy_(pinned, non_blocking=True)
    return target

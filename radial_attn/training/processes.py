"""Setting up a training process: its peers under torchrun, and torch's determinism."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

from radial_attn.generation.ranks import Ranks

_BARRIER_TIMEOUT = timedelta(hours=12)  # one process may have much to put in the cache while the others have nothing


def make_accelerator(device: torch.device, ranks: Ranks) -> Accelerator:
    on_cpus = ranks.count > 1 and device.type == "cpu"
    handlers = [
        InitProcessGroupKwargs(backend="gloo" if on_cpus else None, timeout=_BARRIER_TIMEOUT),
        DistributedDataParallelKwargs(broadcast_buffers=False),
    ]
    # The caller has chosen the device and the precision, whatever accelerate's own configuration says.
    return Accelerator(
        device_placement=False, mixed_precision="no", dynamo_backend="no", cpu=on_cpus, kwargs_handlers=handlers
    )


@contextmanager
def deterministic_if(deterministic: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if deterministic:
            torch.use_deterministic_algorithms(before)

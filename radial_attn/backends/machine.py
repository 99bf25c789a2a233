"""Checks of the GPU and the installed libraries, and helpers that prepare tensors for a device."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from radial_attn.backends.base import Backend, Feature, Problem
from radial_attn.errors import one_line
from radial_attn.kernels.common.launch import SUMMARY_TILE, Reordering, Slope, Summaries, pad_head_dim
from radial_attn.layout import BlockLayout


def arch_of(device: torch.device) -> int:
    """A GPU's compute capability as one number, such as 90; 0 for anything but an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def default_dtype(device: torch.device) -> torch.dtype:
    """The precision that the commands use unless they are given one. A GPU must be the current one."""
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def why_not_ampere(device: torch.device) -> str | None:
    arch = arch_of(device)
    if arch >= 80:
        return None
    return f"it needs an NVIDIA GPU of sm80 (Ampere) or later, not {f'sm{arch}' if arch else f'{device.type!r}'}"


def why_not_half(problem: Problem) -> str | None:
    if problem.dtype in (torch.bfloat16, torch.float16):
        return None
    return f"it takes bfloat16 or float16, not {problem.dtype}"


@functools.cache
def why_no_import(module: str, how_to_get: str) -> str | None:
    try:
        import_module(module)
    except Exception as error:  # a library built for another torch or CUDA can fail in any way
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return f"{module} is not installed; {how_to_get}"
        return f"{module} is installed but does not load ({one_line(error)}); {how_to_get}"
    return None


def why_triton_is_too_old(oldest: tuple[int, int]) -> str | None:
    installed = import_module("triton").__version__
    if tuple(map(int, installed.split(".")[:2])) >= oldest:
        return None
    release = ".".join(map(str, oldest))
    return f"it needs Triton {release} or later for this call, not {installed}; upgrade torch, and Triton with it"


@functools.lru_cache(maxsize=256)
def why_trial_fails(backend: Backend[Any], problem: Problem) -> str | None:
    """Build and launch the backend's kernel on a tiny input, so that a failure shows before any real work."""
    try:
        full = BlockLayout.full(2 * max(128, problem.q_block, problem.kv_block), (problem.q_block, problem.kv_block))
        # Skip a block in the last column. Otherwise Sage and FlashInfer would not call their sparse kernels.
        mask = full.to_dense()
        mask[0, -1] = False
        heads = 1 if Feature.ADAPTIVE in problem.needs else 2
        x = torch.ones(1, full.tokens, heads, problem.head_dim, dtype=problem.dtype, device=problem.device)
        with working_on(problem.device):
            more = _adaptive_arguments(x, full) if Feature.ADAPTIVE in problem.needs else ()
            for layout in (BlockLayout.from_dense(mask, full.tokens, full.block_size), full):
                backend.forward(backend.plan(layout, x, x, 1.0), x, x, x, None, 1.0, *more)
    except torch.OutOfMemoryError:
        raise  # this is not the backend's fault, so it must not be cached
    except Exception as error:
        return f"its kernel does not build or launch here ({one_line(error)})"
    return None


def _adaptive_arguments(x: Tensor, layout: BlockLayout) -> tuple[Summaries, Reordering]:
    """With these, a trial on one head builds the same kernel as an adaptive call."""
    dim, zeros = pad_head_dim(x.shape[3]), functools.partial(x.new_zeros, dtype=torch.float32)
    slope, some = Slope(x.new_zeros((1, dim, dim)), zeros((1, dim)), zeros(1)), x[:, :SUMMARY_TILE]
    order = torch.arange(layout.tokens, dtype=torch.int32, device=x.device)
    summaries = Summaries(some, some, zeros((1, 1, layout.rows, SUMMARY_TILE)), layout.q_block, slope)
    return summaries, Reordering(order[None], torch.empty_like(x))


def upload(array: Tensor, device: torch.device) -> Tensor:
    """Move a plan's array to a device without making the host wait."""
    if device.type == "cuda":
        return array.pin_memory().to(device, non_blocking=True)
    return array.to(device)


def host_lengths(k: Tensor, kv_lengths: Tensor | None) -> list[int]:
    """Each batch item's number of valid keys. Reading `kv_lengths` makes the host wait for the GPU."""
    if kv_lengths is None:
        return [k.shape[1]] * len(k)
    return [min(max(length, 0), k.shape[1]) for length in kv_lengths.tolist()]


def packed(tensor: Tensor) -> Tensor:
    """`tensor`, contiguous and on a 16-byte boundary."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Make `device` current and turn autocast off, as plans and kernels expect."""
    # `torch.autocast` keeps a nesting count that an interrupt can leave raised, and a later training run would then
    # reuse stale casts of its weights. This guard has no such count.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), torch._C._DisableAutocast():
        yield


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

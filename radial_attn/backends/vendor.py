"""Inputs in the form that other libraries' kernels assume."""

import torch
from torch import Tensor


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

"""Moving a plan's arrays to a device without making the host wait."""

import torch
from torch import Tensor


def upload(array: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":
        return array.pin_memory().to(device, non_blocking=True)
    return array.to(device)

"""Even samples of a sequence of tokens."""

import torch
from torch import Tensor

_PERIOD, _STRIDE = 1597, 987  # Fibonacci numbers, whose ratio spreads multiples most evenly


def spread(count: int, among: Tensor | int, device: torch.device | str) -> Tensor:
    """One index from each of `count` equal parts of `range(among)`.

    The offset within each part varies, since a fixed stride can land on the same spot of every frame.
    """
    part = torch.arange(count, device=device)
    return (part * _PERIOD + part * _STRIDE % _PERIOD) * among // (count * _PERIOD)

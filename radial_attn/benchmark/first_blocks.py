"""Running only the first blocks of a transformer, and estimating the time of the others from them."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

FEWEST_BLOCKS = 2  # these reach every compiled graph, since only a stack's first layer may be dense


@contextmanager
def first_blocks(
    model: nn.Module, stacks: Sequence[str], count: int | None, device: torch.device
) -> Iterator[Callable[[], float]]:
    """Keep `count` blocks in each of these module lists, or all of them.

    It yields a function, which gives the seconds that the other blocks would have added to the last forward.
    """
    whole = {name: getattr(model, name) for name in stacks if count and len(getattr(model, name)) > count}
    short = {name: _TimedStack(blocks[:count], device) for name, blocks in whole.items()}
    try:
        for name, blocks in short.items():
            setattr(model, name, blocks)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "radial_attn: the patch was bypassed")  # by the blocks that are left out
            yield lambda: sum(own.seconds_each * (len(whole[name]) - len(own)) for name, own in short.items())
    finally:
        for name, blocks in whole.items():
            setattr(model, name, blocks)


class _TimedStack(nn.ModuleList):
    """It times the loop over its blocks, because a hook on a block would be compiled with it."""

    def __init__(self, blocks: nn.ModuleList, device: torch.device) -> None:
        super().__init__(blocks)
        self.device, self.seconds_each = device, 0.0

    def __iter__(self) -> Iterator[nn.Module]:
        first, *later = super().__iter__()
        yield first  # it may be dense, so it does not stand for the others
        begun = self._now()
        yield from later
        self.seconds_each = (self._now() - begun) / len(later)

    def _now(self) -> float:
        torch.get_device_module(self.device).synchronize(self.device)
        return time.perf_counter()

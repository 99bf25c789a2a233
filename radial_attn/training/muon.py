"""The optimiser of `distill`: Muon (Jordan et al., 2024), with a running average of the weights."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_UPDATE_SIZE = 0.2  # the root mean square of an update at a rate of 1, about as AdamW's is (arXiv 2502.16982)
_AVERAGE_POWER = 8  # a step counts in the average as this power of its number, so mostly the last fifth does


class AveragedMuon(torch.optim.Optimizer):
    """For matrices. Those of one shape are stacked: torch's own Muon takes one at a time, which leaves a GPU idle.

    Averaging removes the noise of the last steps, as a falling rate would, and a run can still be made longer.
    """

    STATE = frozenset({"step", "momentum", "average"})

    def __init__(self, weights: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__(weights, {"lr": learning_rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,), by_shape = self.param_groups, defaultdict(list)
        for weight in group["params"]:
            by_shape[weight.shape].append(weight)
            if not self.state[weight]:
                self.state[weight] = {
                    "step": torch.zeros(()),
                    "momentum": torch.zeros_like(weight),
                    "average": weight.clone(),
                }
        for shape, weights in by_shape.items():
            steps, momenta, averages = (
                [self.state[x][part] for x in weights] for part in ("step", "momentum", "average")
            )
            gradients = [weight.grad for weight in weights]
            torch._foreach_add_(steps, 1)
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            updates = orthogonalised(torch.stack(gradients).lerp_(torch.stack(momenta), _MOMENTUM))
            torch._foreach_add_(weights, updates.unbind(), alpha=-group["lr"] * _UPDATE_SIZE * max(shape) ** 0.5)
            torch._foreach_lerp_(averages, weights, (_AVERAGE_POWER + 1) / (_AVERAGE_POWER + float(steps[0])))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this, the weights hold their averages."""
        latest = {weight: weight.detach().clone() for weight, state in self.state.items() if state}
        try:
            for weight in latest:
                weight.detach().copy_(self.state[weight]["average"])
            yield
        finally:
            for weight, value in latest.items():
                weight.detach().copy_(value)


def orthogonalised(stack: Tensor) -> Tensor:
    """Newton-Schulz steps, which bring each matrix's singular values near 1."""
    is_tall = stack.shape[1] > stack.shape[2]
    wide = stack.mT if is_tall else stack
    wide = wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return (wide.mT if is_tall else wide).contiguous()

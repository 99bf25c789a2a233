"""Muon for a model's hidden matrices and Adam for the rest, on a schedule of time rather than steps."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from radial_attn.training.muon import orthogonalised


class Optimiser:
    """Matrices of one shape are stacked: torch's own Muon takes them one at a time, which leaves a GPU idle."""

    def __init__(self, matrices: list[Tensor], others: Iterable[Tensor], muon_rate: float, adam_rate: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self.groups = [(group, torch.zeros_like(torch.stack(group))) for group in by_shape.values()]
        others = list(others)
        self.weights = matrices + others
        self.adam = torch.optim.Adam(others, betas=(0.9, 0.98), fused=True)
        self.rates, self.steps = (muon_rate, adam_rate), 0

    def step(self, loss: Tensor, progress: float) -> None:
        """One update, at the share `progress` of the run."""
        loss.backward()
        self.steps += 1
        scale = min(self.steps / 30, 1, max(1 - progress, 0) / 0.6)
        torch.nn.utils.clip_grad_norm_(self.weights, 0.5)
        self.adam.param_groups[0]["lr"] = scale * self.rates[1]
        self.adam.step()
        with torch.no_grad():
            for group, momentum in self.groups:
                gradient = torch.stack([matrix.grad for matrix in group])
                update = gradient.lerp(momentum.lerp_(gradient, 0.08), 0.92).flatten(2)
                update = orthogonalised(update.bfloat16()).float() * max(1, update.shape[1] / update.shape[2]) ** 0.5
                torch._foreach_mul_(group, 1 - 0.03 * scale * self.rates[0])
                torch._foreach_add_(group, update.reshape(momentum.shape).unbind(), alpha=-scale * self.rates[0])
        for weight in self.weights:
            weight.grad = None

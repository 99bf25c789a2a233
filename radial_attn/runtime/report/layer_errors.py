"""`LayerErrors`: how far each layer's attention lay from dense attention in a run."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from radial_attn.runtime.report.device_sums import DeviceSums


@dataclass(frozen=True)
class LayerErrors:
    """The relative L2 error of attention's output against dense attention on the same inputs, on sampled queries.

    Attributes:
        layers: The names of the layers in which a sparse call was measured.
        mean: Each one's error, averaged over those calls.
        highest: Each one's error in the call where it was highest.
        rms: The root mean square of the error over all those calls. None in a report of an earlier release.
        calls: Likewise, their number.

    Example:
        >>> LayerErrors(["blocks.0.attn1", "blocks.1.attn1"], mean=[0.02, 0.06], highest=[0.03, 0.08]).summary()
        '0.040 on average; the highest was 0.080, in blocks.1.attn1'
    """

    layers: list[str]
    mean: list[float]
    highest: list[float]
    rms: float | None = None
    calls: int | None = None

    @classmethod
    def of(cls, totals: Iterable["ErrorTotal"], order: Iterable[str]) -> "LayerErrors | None":
        """`order` names every layer. None if no call had a finite error."""
        by_layer: dict[str, list[ErrorTotal]] = {layer: [] for layer in order}
        for total in (finite := [total for total in totals if total.weight]):
            by_layer[total.layer].append(total)
        measured = {layer: own for layer, own in by_layer.items() if own}
        if not measured:
            return None
        mean = [sum(one.total for one in own) / sum(one.weight for one in own) for own in measured.values()]
        highest = [max(one.highest for one in own) for own in measured.values()]
        rms = math.sqrt(sum(one.squares for one in finite) / sum(one.weight for one in finite))
        return cls(list(measured), mean, highest, rms, math.ceil(round(sum(one.weight for one in finite), 3)))

    def summary(self) -> str:
        """One line with the mean error, and the highest with its layer."""
        highest, layer = max(zip(self.highest, self.layers, strict=True))
        return f"{statistics.fmean(self.mean):.3f} on average; the highest was {highest:.3f}, in {layer}"

    def __str__(self) -> str:
        """Each layer's mean error, ten to a line."""
        rows = (self.mean[first : first + 10] for first in range(0, len(self.mean), 10))
        lines = (" ".join(f"{error:.3f}" for error in row) for row in rows)
        return "\n".join([f"against dense attention, from {self.layers[0]} to {self.layers[-1]}", *lines])


class ErrorTotal(NamedTuple):
    """The errors of some calls of one layer. The items of a batch share their call's weight of 1.

    Attributes:
        weight: That of the errors that are finite. The next three fields cover only those.
        not_finite: The number of calls with an error that is not.
    """

    layer: str
    weight: float
    total: float
    squares: float
    highest: float
    not_finite: int


class ErrorSums:
    """Adds up the errors of a run's calls on the device."""

    def __init__(self) -> None:
        self._sums: DeviceSums[tuple[str, ...]] = DeviceSums()
        self._highest: DeviceSums[tuple[str, ...]] = DeviceSums(torch.maximum)

    def add(self, layers: tuple[str, ...], errors: Tensor) -> None:
        """`errors` is float32 `[calls, batch]`, and `layers` has each call's layer."""
        is_finite = errors.isfinite()
        weight, errors = is_finite.float(), errors.where(is_finite, 0)
        means = torch.stack([weight, errors, errors.square()], 1).mean(2)
        self._sums.add(layers, torch.cat([means, 1 - weight.amin(1, keepdim=True)], 1))
        self._highest.add(layers, errors.amax(1))

    def read(self) -> list[ErrorTotal]:
        """A layer may have several. This synchronises with the GPU."""
        sums = [(layer, row) for layers, rows in self._sums.read() for layer, row in zip(layers, rows, strict=True)]
        highest: defaultdict[str, float] = defaultdict(float)
        for layers, errors in self._highest.read():
            for layer, error in zip(layers, errors, strict=True):
                highest[layer] = max(highest[layer], error)
        return [ErrorTotal(layer, row[0], row[1], row[2], highest[layer], round(row[3])) for layer, row in sums]

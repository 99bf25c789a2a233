"""`LayerErrors`: how far each layer's attention lay from dense attention in a run."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerErrors:
    """The relative L2 error of attention's output against dense attention on the same inputs, on sampled queries.

    Attributes:
        layers: The names of the layers that ran sparse.
        mean: Each one's error, averaged over its sparse calls.
        highest: Each one's error in the call where it was highest.

    Example:
        >>> LayerErrors(["blocks.0.attn1", "blocks.1.attn1"], mean=[0.02, 0.06], highest=[0.03, 0.08]).summary()
        '0.040 on average; the highest was 0.080, in blocks.1.attn1'
    """

    layers: list[str]
    mean: list[float]
    highest: list[float]

    @classmethod
    def of(cls, errors: Mapping[str, list[float]]) -> "LayerErrors | None":
        """From the error of each call, by layer. None if no call was measured."""
        calls = errors.values()
        return cls(list(errors), list(map(statistics.fmean, calls)), list(map(max, calls))) if errors else None

    def summary(self) -> str:
        """One line with the mean error, and the highest with its layer."""
        highest, layer = max(zip(self.highest, self.layers, strict=True))
        return f"{statistics.fmean(self.mean):.3f} on average; the highest was {highest:.3f}, in {layer}"

    def __str__(self) -> str:
        """Each layer's mean error, ten to a line."""
        rows = (self.mean[first : first + 10] for first in range(0, len(self.mean), 10))
        lines = (" ".join(f"{error:.3f}" for error in row) for row in rows)
        return "\n".join([f"against dense attention, from {self.layers[0]} to {self.layers[-1]}", *lines])

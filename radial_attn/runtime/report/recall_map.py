"""`RecallMap`: the recall of each layer and head in a run, as numbers, text and a picture."""

import os
import statistics
from dataclasses import dataclass
from operator import add
from pathlib import Path
from typing import NamedTuple

from radial_attn.errors import InputError

Table = list[list[float]]
_BAR = 20  # characters


@dataclass(frozen=True)
class RecallMap:
    """Recall is the share of dense attention's weight that the mask keeps. Each table is `[layer][head]`.

    Attributes:
        layers: The names of the layers that ran sparse.
        mean: The recall, averaged over the layer's sparse calls.
        lowest: The recall in the call where it was lowest.
        density: The share of blocks that the head kept, averaged over the same calls.

    Example:
        >>> RecallMap(["blocks.0.attn1"], mean=[[0.9, 0.7]], lowest=[[0.8, 0.6]], density=[[0.3, 0.3]]).summary()
        '0.800 on average; the lowest was 0.600, in head 1 of blocks.0.attn1'
    """

    layers: list[str]
    mean: Table
    lowest: Table
    density: Table

    def summary(self) -> str:
        """One line with the mean recall, and the lowest with its layer and head."""
        mean = statistics.fmean(value for row in self.mean for value in row)
        lowest, layer, head = min(
            (value, layer, head)
            for layer, row in zip(self.layers, self.lowest, strict=True)
            for head, value in enumerate(row)
        )
        return f"{mean:.3f} on average; the lowest was {lowest:.3f}, in head {head} of {layer}"

    def __str__(self) -> str:
        """A line for each layer: its mean recall as a number and as a bar, and its lowest head."""
        width, lines = max(map(len, self.layers)), []
        for layer, heads in zip(self.layers, self.mean, strict=True):
            mean, lowest = statistics.fmean(heads), min(heads)
            bar = ("#" * round(_BAR * mean)).ljust(_BAR, ".")
            lines.append(f"{layer:<{width}}  {mean:.3f} {bar}  head {heads.index(lowest)} has {lowest:.3f}")
        return "\n".join(lines)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write the heat map of recall as a PNG, with that of density if the heads differ in it."""
        from radial_attn.plotting.figures import save_picture
        from radial_attn.plotting.head_maps import draw_recall

        file = png_path(path)
        save_picture(draw_recall(self.layers, self.mean, self.density, f"Recall is {self.summary()}"), file)


def png_path(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() != ".png":
        raise InputError(f"cannot write {os.fspath(path)!r}: the map is a PNG, so end the name with .png")
    return Path(path)


class _Heads(NamedTuple):
    """One layer's calls so far. Each list has a value for each head."""

    lowest: list[float]
    recall_sum: list[float]
    density_sum: list[float]
    calls: int


class RecallSums:
    """Adds up the recall and the density of each head over a run's sparse calls."""

    def __init__(self) -> None:
        self._layers: dict[str, _Heads] = {}

    def add(self, layer: str, recall: list[float], density: list[float]) -> None:
        if (old := self._layers.get(layer)) is None:
            self._layers[layer] = _Heads(recall, recall, density, 1)
        else:
            sums = list(map(add, old.recall_sum, recall)), list(map(add, old.density_sum, density))
            self._layers[layer] = _Heads(list(map(min, old.lowest, recall)), *sums, old.calls + 1)

    def map(self) -> RecallMap | None:
        """None if no call was measured."""
        layers = self._layers.values()
        mean = [[total / heads.calls for total in heads.recall_sum] for heads in layers]
        density = [[total / heads.calls for total in heads.density_sum] for heads in layers]
        return (
            RecallMap(list(self._layers), mean, [list(heads.lowest) for heads in layers], density) if layers else None
        )

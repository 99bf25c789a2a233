"""`Choices`: what each layer and head ran under a tolerance, as numbers, text and a picture."""

import os
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from radial_attn.masks.checks import Kind
from radial_attn.runtime.report.device_sums import DeviceSums
from radial_attn.runtime.report.recall_map import Table, png_path


@dataclass(frozen=True)
class Choices:
    """What the heads chose in the calls that followed a tolerance. Each table is `[layer][head]`.

    Attributes:
        layers: The names of the layers.
        density: The share of blocks that the head computed exactly, averaged over the calls.
        adaptive: The share of the calls in which it ran adaptive attention.
        radial: The share in which it ran a radial mask.
        dense: The share in which it ran dense.

    Example:
        >>> Choices(["0"], density=[[0.1, 0.7]], adaptive=[[1, 0]], radial=[[0, 0.5]], dense=[[0, 0.5]]).summary()
        '50% adaptive, 25% radial, 25% dense; densities from 0.10 to 0.70, the highest in head 1 of layer 0'
    """

    layers: list[str]
    density: Table
    adaptive: Table
    radial: Table
    dense: Table

    @property
    def shares(self) -> dict[str, float]:
        """The share of all choices that each of `"adaptive"`, `"radial"` and `"dense"` had."""
        return {name: statistics.fmean(x for row in table for x in row) for name, table in self._kinds.items()}

    @property
    def _kinds(self) -> dict[str, Table]:
        return {"adaptive": self.adaptive, "radial": self.radial, "dense": self.dense}

    def summary(self) -> str:
        """One line with the share of each choice, and the range of the heads' densities."""
        rows = zip(self.layers, self.density, strict=True)
        heads = [(density, head, layer) for layer, row in rows for head, density in enumerate(row)]
        highest, head, layer = max(heads, key=lambda entry: entry[0])
        shares = ", ".join(f"{share:.0%} {name}" for name, share in self.shares.items())
        densities = f"densities from {min(heads)[0]:.2f} to {highest:.2f}"
        return f"{shares}; {densities}, the highest in head {head} of layer {layer}"

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write each head's choices and its density as a PNG."""
        from radial_attn.plotting.figures import save_picture
        from radial_attn.plotting.head_maps import draw_choices

        file = png_path(path)
        save_picture(draw_choices(self.layers, self._kinds, self.density, f"Heads ran {self.summary()}"), file)


class ChoiceSums:
    """Adds up the choices of a run's calls on the device."""

    def __init__(self) -> None:
        self._sums: DeviceSums[tuple[str, ...]] = DeviceSums()

    def add(self, layers: tuple[str, ...], density: Tensor, kind: Tensor) -> None:
        """The tensors are `[calls, batch, heads]`, and `layers` has each call's layer."""
        is_kind = kind[..., None] == torch.arange(len(Kind), device=kind.device)
        self._sums.add(layers, torch.cat([is_kind, density[..., None]], 3).mean(1))

    def read(self) -> Choices | None:
        """None if there was no call. This synchronises with the GPU."""
        sums: dict[str, Tensor] = {}
        for layers, rows in self._sums.read():
            for layer, heads in zip(layers, torch.tensor(rows, dtype=torch.float64, device="cpu"), strict=True):
                # Two models may share a runtime and number their layers alike. The later one's heads are then shown.
                sums[layer] = sums[layer] + heads if layer in sums and len(sums[layer]) == len(heads) else heads
        means = [heads / heads[:, :-1].sum(1, keepdim=True).clamp(min=1e-9) for heads in sums.values()]
        columns = -1, Kind.ADAPTIVE, Kind.RADIAL, Kind.DENSE
        return Choices(list(sums), *([heads[:, at].tolist() for heads in means] for at in columns)) if sums else None

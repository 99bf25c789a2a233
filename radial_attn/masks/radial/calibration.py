"""`Calibration`: one run's measured recall, saved so that other runs can choose their masks without measuring."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from torch import Tensor

from radial_attn.errors import InputError, one_line, whole_number
from radial_attn.grid import TokenGrid
from radial_attn.io.tensor_files import read_record, read_tensors, write_tensors
from radial_attn.masks.radial.rule import RadialPattern, check_block_size

CALIBRATION_VERSION = 1
_AGAIN = "save one from a run with min_recall"


@dataclass(frozen=True, eq=False)
class Calibration:
    """docs/mask.md describes the saved form.

    Attributes:
        patterns: The masks that were measured, from sparsest to densest. The tables have one more, for dense attention.
        recall: By the layer's name, `[steps, heads, masks]`. A step in which the layer did not run holds NaN.
    """

    frames: int
    tokens_per_frame: int
    block_size: int
    patterns: tuple[RadialPattern, ...]
    recall: dict[str, Tensor]

    def __post_init__(self) -> None:
        whole_number("frames", self.frames)
        whole_number("tokens_per_frame", self.tokens_per_frame)
        check_block_size(self.block_size)
        for name, table in self.recall.items():
            if table.dim() != 3 or table.shape[2] != len(self.patterns) + 1 or not table.is_floating_point():
                raise InputError(f"the table of {name} does not fit {len(self.patterns)} patterns")
            if not _measured_steps(table):
                raise InputError(f"the table of {name} is empty")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        record = read_record(Path(path), CALIBRATION_VERSION, "calibration", _AGAIN)
        if record is None or "patterns" not in record:
            raise InputError(f"{os.fspath(path)!r} is not a calibration; {_AGAIN}")
        recall = read_tensors(Path(path), "calibration", _AGAIN)
        try:
            patterns = tuple(RadialPattern(**pattern) for pattern in record["patterns"])
            return cls(record["frames"], record["tokens_per_frame"], record["block_size"], patterns, recall)
        except (KeyError, TypeError, InputError) as error:
            raise InputError(f"the calibration {os.fspath(path)!r} is damaged ({one_line(error)}); {_AGAIN}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        record = {"frames": self.frames, "tokens_per_frame": self.tokens_per_frame, "block_size": self.block_size}
        write_tensors(
            Path(path), self.recall, CALIBRATION_VERSION, {**record, "patterns": [*map(asdict, self.patterns)]}
        )

    def check_model(
        self, heads: Mapping[str, int], sparse_layers: Iterable[str], may_be_absent: Callable[[str], bool]
    ) -> None:
        """`heads` has each attention layer's number of heads, by name."""
        for name, table in self.recall.items():
            if may_be_absent(name):
                continue
            if heads.get(name) != table.shape[1]:
                raise InputError(
                    f"the calibration is for another model, with {table.shape[1]} heads at {name}; {_AGAIN} on this one"
                )
        for name in sparse_layers:
            if name not in self.recall:
                raise InputError(f"the calibration has no measurement of {name}; {_AGAIN} in which that layer runs")

    def check_size(self, grid: TokenGrid, block_size: int) -> None:
        # Version 1 files may count VACE's reference pictures among the frames.
        fits = self.frames * self.tokens_per_frame in (grid.video_tokens, grid.video_end)
        if not fits or (grid.tokens_per_frame, block_size) != (self.tokens_per_frame, self.block_size):
            raise InputError(
                f"the calibration is for {self.frames} frames of {self.tokens_per_frame} tokens in blocks of "
                f"{self.block_size}, not {grid.frames} of {grid.tokens_per_frame} in blocks of {block_size}; "
                f"{_AGAIN} at this size"
            )

    def recall_at(self, layer: str, step: int | None, total: int) -> Tensor:
        """`[heads, masks]` from the measured step nearest to this one. If the step is unknown, the lowest of any."""
        table = self.recall[layer]
        measured = _measured_steps(table)
        if step is None:
            return table[measured].amin(0)
        return table[min(measured, key=lambda other: abs(other * total - step * len(table)))]


def _measured_steps(table: Tensor) -> list[int]:
    return table.isfinite().flatten(1).any(1).nonzero()[:, 0].tolist()

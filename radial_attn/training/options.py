"""`TrainingOptions`: what `finetune` is asked for, checked with no model at hand. It imports no torch."""

import os
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from radial_attn.errors import InputError, positive_number, resolve_size, whole_number
from radial_attn.generation.options import Dtype, check_limits, check_numbers, converted


@dataclass(frozen=True)
class TrainingOptions:
    """The keywords of `finetune`. Each is the flag of the same name, and None leaves it to the model's preset."""

    clips: Path
    model: str | None = None
    output: Path = Path("lora")
    cache: Path | None = None
    expert: int | None = None
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    fps: float | None = None
    steps: int = 1000
    batch_size: int | None = None
    learning_rate: float = 1e-4
    rank: int = 32
    flow_shift: float | None = None
    seed: int = 0
    held_out: int | None = None
    save_every: int = 25
    pattern: str = "radial"
    dense_layers: int = 2
    decay_factor: float = 1.0
    block_size: int = 128
    backend: str = "auto"
    compile: bool = False
    device: str | None = None
    dtype: Dtype | None = None
    gradient_checkpointing: bool = True
    tile_vae: bool | None = None
    deterministic: bool = False

    @classmethod
    def of(cls, clips: str | os.PathLike[str], **keywords: Any) -> "TrainingOptions":
        keywords = resolve_size(keywords)
        if unknown := keywords.keys() - {option.name for option in fields(cls)}:
            raise InputError(f"there is no option {min(unknown)!r}; the options are finetune's flags, with underscores")
        return cls(
            converted("clips", clips),
            **{name: converted(name, value) for name, value in keywords.items() if value is not None},
        )

    def __post_init__(self) -> None:
        check_numbers(self, whole_number, "height", "width", "frames", "steps", "batch_size", "rank", "save_every")
        check_numbers(self, partial(whole_number, minimum=0), "seed", "held_out")
        check_numbers(self, positive_number, "fps", "learning_rate", "flow_shift")
        check_limits(self, fps=1000, rank=1024, learning_rate=1, flow_shift=1000)
        if not isinstance(self.pattern, str):
            raise InputError("a LoRA records its mask by name, so pattern must be one, such as 'radial' or 'wan'")

"""What `finetune` and `distill` are asked for, checked with no model at hand. It imports no torch."""

import os
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from radial_attn.errors import InputError, positive_number, resolve_size, whole_number
from radial_attn.generation.options import Dtype, check_limits, check_numbers, converted, of_type

DISTILLED_DENSITY = 0.05


@dataclass(frozen=True, kw_only=True)
class SharedOptions:
    """The keywords of both commands. Each is the flag of the same name, and None leaves it to the model's preset."""

    command: ClassVar[str]

    model: str | None = None
    output: Path = Path("lora")
    cache: Path | None = None
    expert: int | None = None
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    steps: int = 1000
    batch_size: int | None = None
    learning_rate: float = 1e-4
    rank: int = 32
    flow_shift: float | None = None
    seed: int = 0
    held_out: int | None = None
    save_every: int = 25
    pattern: str = "radial"
    density: float | None = None
    dense_layers: int = 2
    decay_factor: float | None = None
    block_size: int = 128
    backend: str = "auto"
    compile: bool = False
    device: str | None = None
    dtype: Dtype | None = None
    gradient_checkpointing: bool = True
    deterministic: bool = False

    @classmethod
    def _converted(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        keywords = resolve_size(keywords)
        if unknown := keywords.keys() - {option.name for option in fields(cls)}:
            raise InputError(
                f"there is no option {min(unknown)!r}; the options are {cls.command}'s flags, with underscores"
            )
        return {name: converted(name, value) for name, value in keywords.items() if value is not None}

    def __post_init__(self) -> None:
        check_numbers(self, whole_number, "height", "width", "frames", "steps", "batch_size", "rank", "save_every")
        check_numbers(self, partial(whole_number, minimum=0), "seed", "held_out")
        check_numbers(self, positive_number, "learning_rate", "flow_shift")
        check_limits(self, rank=1024, learning_rate=1, flow_shift=1000)
        if not isinstance(self.pattern, str):
            raise InputError("a LoRA records its mask by name, so pattern must be one, such as 'radial' or 'adaptive'")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(SharedOptions):
    """The keywords of `finetune`."""

    command = "finetune"

    clips: Path
    fps: float | None = None
    tile_vae: bool | None = None

    @classmethod
    def of(cls, clips: str | os.PathLike[str], **keywords: Any) -> "TrainingOptions":
        return cls(clips=converted("clips", clips), **cls._converted(keywords))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_numbers(self, positive_number, "fps")
        check_limits(self, fps=1000)


@dataclass(frozen=True, kw_only=True)
class DistillOptions(SharedOptions):
    """The keywords of `distill`. Those of the teacher's sampling are checked as `generate` checks them."""

    command = "distill"

    prompt_file: Path
    videos: int = 32
    sampling_steps: int | None = None
    guidance: float | None = None
    guidance_2: float | None = None
    negative_prompt: str | None = None
    steps: int = 500
    learning_rate: float = 3e-4
    pattern: str = "adaptive"
    dense_layers: int = 0

    @classmethod
    def of(cls, prompt_file: str | os.PathLike[str], **keywords: Any) -> "DistillOptions":
        path = Path(of_type("prompt_file", prompt_file, str | os.PathLike, "a path"))
        return cls(prompt_file=path, **cls._converted(keywords))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_numbers(self, whole_number, "videos", "sampling_steps")
        check_limits(self, videos=100_000, sampling_steps=1000)
        if self.pattern == "dense":
            raise InputError("distill teaches sparse attention to match dense attention; give another --pattern")

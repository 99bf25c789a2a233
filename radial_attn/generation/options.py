"""`Options`: the arguments of `generate` and `compare`, with the checks that need neither a model nor torch."""

import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

from radial_attn.errors import InputError, positive_number, resolve_size, true_or_false, whole_number
from radial_attn.io.prompts import Prompt

_LINEARS = ("int8_linears", "fp8_linears", "dequantize")
_MAX_STEPS = 1000  # the timesteps that these models were trained on
# The options that give a file in place of the component of the same name.
COMPONENT_FILES = ("transformer", "transformer_2", "text_encoder", "text_encoder_2", "image_encoder", "vae")


class Offload(str, Enum):
    none = "none"
    model = "model"
    group = "group"
    sequential = "sequential"


class Dtype(str, Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


class Scheduler(str, Enum):
    euler = "euler"
    lcm = "lcm"
    unipc = "unipc"
    dpmpp = "dpmpp"
    dmd = "dmd"
    rcm = "rcm"


_CHOICES: dict[str, type[Enum]] = {"dtype": Dtype, "vae_dtype": Dtype, "offload": Offload, "scheduler": Scheduler}


@dataclass(frozen=True)
class Options:
    """The keywords of `generate`. Each is the flag of the same name, and None leaves it to the model's preset.

    Attributes:
        settings: Those keywords that are settings of `apply`. `pattern` also takes `"radial"` and `"dense"`.
    """

    model: str | None = None
    transformer: str | None = None
    transformer_2: str | None = None
    text_encoder: str | None = None
    text_encoder_2: str | None = None
    image_encoder: str | None = None
    vae: str | None = None
    output: Path | None = None
    negative_prompt: str | None = None
    image: Path | None = None
    last_image: Path | None = None
    video: Path | None = None
    strength: float | None = None
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    fps: float | None = None
    steps: int | None = None
    seed: int = 0
    guidance: float | None = None
    guidance_2: float | None = None
    true_cfg: float | None = None
    flow_shift: float | None = None
    scheduler: Scheduler | None = None
    lora: tuple[str, ...] = ()
    lora_name: tuple[str, ...] = ()
    lora_scale: tuple[float, ...] = (1.0,)
    lora_2: tuple[str, ...] = ()
    lora_2_name: tuple[str, ...] = ()
    lora_2_scale: tuple[float, ...] = ()
    save_calibration: Path | None = None
    query: tuple[int, int, int] | None = None
    choices: bool = False
    device: str | None = None
    dtype: Dtype | None = None
    offload: Offload = Offload.none
    tile_vae: bool | None = None
    vae_dtype: Dtype | None = None
    int8_linears: bool = False
    fp8_linears: bool = False
    dequantize: bool = False
    step_cache: float | None = None
    ring_degree: int = 1
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, **keywords: Any) -> "Options":
        """Convert a caller's keywords. Paths may be strings, and a single LoRA need not be in a list."""
        own = {option.name for option in fields(cls)} - {"settings"}
        given = {name: value for name, value in resolve_size(keywords).items() if value is not None}
        settings = {name: value for name, value in given.items() if name not in own}
        return cls(**{name: converted(name, given[name]) for name in given.keys() & own}, settings=settings)

    def __post_init__(self) -> None:
        check_numbers(self, whole_number, "height", "width", "frames", "steps", "ring_degree")
        check_numbers(self, positive_number, "fps", "guidance", "guidance_2", "true_cfg", "flow_shift", "strength")
        check_numbers(self, positive_number, "step_cache")
        check_numbers(self, partial(whole_number, minimum=0), "seed")
        check_limits(self, seed=2**63 - 1, steps=_MAX_STEPS, strength=1, step_cache=1, fps=1000)
        check_linears(**{name: getattr(self, name) for name in _LINEARS})
        if fault := Prompt(self.negative_prompt or "").fault:
            raise InputError(f"cannot use --negative-prompt: {fault}")
        if self.save_calibration is None:
            return
        if "min_recall" not in self.settings:
            raise InputError(
                "--save-calibration saves what a recall budget measures; give --min-recall too, such as 0.9"
            )
        if "calibration" in self.settings:
            raise InputError(
                "--calibration turns measuring off, so --save-calibration has nothing to save; give one of them"
            )
        if self.save_calibration.suffix != ".safetensors":
            raise InputError(f"cannot write {str(self.save_calibration)!r}: end the name with .safetensors")


def converted(name: str, value: Any) -> Any:
    """Convert an option of `generate` or `finetune` to the type of its field."""
    if name.startswith("lora"):
        items = value if isinstance(value, list | tuple) else [value]
        if name.endswith("scale"):
            return tuple(float(of_type(name, item, numbers.Real, "a number")) for item in items)
        return tuple(os.fspath(of_type(name, item, str | os.PathLike, "a path or a name")) for item in items)
    if name in ("clips", "output", "image", "last_image", "video", "save_calibration", "cache"):
        return Path(of_type(name, value, str | os.PathLike, "a path"))
    if name in COMPONENT_FILES:
        return os.fspath(of_type(name, value, str | os.PathLike, "a path"))
    if name in ("tile_vae", "choices", *_LINEARS, "gradient_checkpointing", "deterministic"):
        return true_or_false(name, value)
    if name == "query":
        if not isinstance(value, list | tuple) or len(value) != 3:
            raise InputError(f"query must be a pixel's x, y and frame, not {value!r}")
        return tuple(whole_number("each part of --query", part, minimum=0) for part in value)
    if name == "negative_prompt":
        return of_type(name, value, str, "one string")
    if choices := _CHOICES.get(name):
        try:
            return choices(str(getattr(value, "value", value)).removeprefix("torch."))
        except ValueError:
            raise InputError(f"{flag_name(name)} takes {', '.join(choices.__members__)}, not {value!r}") from None
    return str(value) if name in ("model", "device") else value


def flag_name(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def of_type(name: str, value: Any, kind: Any, described: str) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {described}, not {type(value).__name__}")
    return value


def check_numbers(options: object, check: Callable[[str, Any], object], *names: str) -> None:
    """Run `check` on each of these options that is not None, and store the plain Python number that it returns."""
    for name in names:
        if (value := getattr(options, name)) is not None:
            vars(options)[name] = check(flag_name(name), value)


def check_linears(**flags: bool) -> None:
    if len(given := [flag_name(name) for name, is_given in flags.items() if is_given]) > 1:
        raise InputError(f"{given[0]} and {given[1]} each choose how linear layers multiply; give one of them")


def check_limits(options: object, **limits: float) -> None:
    for name, most in limits.items():
        if (getattr(options, name) or 0) > most:
            raise InputError(f"{flag_name(name)} must be at most {most}, not {getattr(options, name)}")

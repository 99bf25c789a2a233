"""The settings that training stores in a LoRA's metadata, and that `generate` then uses as defaults."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from radial_attn.errors import InputError, one_line, positive_number, whole_number
from radial_attn.families import Preset
from radial_attn.io.tensor_files import read_record
from radial_attn.runtime import Settings

LORA_VERSION = 1


@dataclass(frozen=True)
class LoraRecord:
    """`attention` holds keywords of `apply`, or None after dense training. `expert` is None unless there are two.

    A `distilled` LoRA only makes up for what that attention skips. Its file alone has that entry.
    """

    attention: dict[str, Any] | None
    height: int
    width: int
    frames: int
    fps: float
    flow_shift: float
    expert: str | None
    distilled: bool = False

    def __post_init__(self) -> None:
        for name in ("height", "width", "frames"):
            whole_number(name, getattr(self, name))
        for name in ("fps", "flow_shift"):
            positive_number(name, getattr(self, name))
        Settings(**self.attention or {})

    @classmethod
    def read(cls, file: Path) -> "LoraRecord | None":
        """None for a LoRA that another tool made."""
        record = read_record(file, LORA_VERSION, "LoRA", "check that the file is whole")
        try:
            known = {field.name for field in fields(cls)}
            return None if record is None else cls(**{name: record[name] for name in record.keys() & known})
        except (TypeError, InputError) as error:
            raise InputError(f"the LoRA {str(file)!r} has damaged radial settings ({one_line(error)})") from error

    @property
    def is_adaptive(self) -> bool:
        return self.attention is not None and not Settings(**self.attention).is_radial

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not False}

    def over(self, preset: Preset) -> Preset:
        """The preset with this LoRA's settings as its defaults."""
        changes: dict[str, Any] = {"height": self.height, "width": self.width, "frames": self.frames, "fps": self.fps}
        if self.attention is not None:
            changes["settings"] = vars(Settings(**self.attention).filled_from(preset.settings))
        return replace(preset, shift=self.flow_shift, **changes)

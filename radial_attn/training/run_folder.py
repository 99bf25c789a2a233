"""The output folder: the LoRA, and the checkpoint from which a run resumes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from radial_attn.errors import InputError
from radial_attn.generation.loading.lora.record import LORA_VERSION, LoraRecord
from radial_attn.generation.options import flag_name
from radial_attn.io.files import check_writable, make_folder
from radial_attn.io.tensor_files import read_record, read_tensors, write_tensors

STATE_VERSION = 1
_AFRESH = "choose another --output to start afresh"
# The entries of a run's identity that are hashes, and so say nothing themselves.
_DIFFERENCES = {
    "model": "another model",
    "teacher": "another model",
    "clips": "other clips or captions",
    "prompts": "other prompts",
}


@dataclass(frozen=True)
class Progress:
    """`loss_before` is the held-out loss of the model with no LoRA."""

    step: int
    loss_before: float | None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lora = path / "pytorch_lora_weights.safetensors"  # the name that diffusers looks for
        self.state_file = path / "state" / "checkpoint.safetensors"

    @contextmanager
    def held(self, cache: Path) -> Iterator[None]:
        """Create the folders, and lock them against other runs. The system frees the lock if this process is killed."""
        make_folder(self.state_file.parent)
        make_folder(cache)
        for file in (self.lora, self.state_file, cache / "trial"):
            check_writable(file)
        try:
            lock = FileLock(self.state_file.with_name("lock")).acquire(timeout=0)
        except Timeout:
            raise InputError(f"another run is using {str(self.path)!r}; wait, or choose another --output") from None
        with lock:
            yield

    def progress(self, identity: dict[str, Any]) -> Progress | None:
        """The progress of an earlier run, or None. Raises if that run's settings differ from `identity`."""
        if not self.state_file.exists():
            if self.lora.exists():
                raise InputError(f"{str(self.lora)!r} has no checkpoint to resume from, and would be lost; {_AFRESH}")
            return None
        record = read_record(self.state_file, STATE_VERSION, "checkpoint", _AFRESH) or {}
        if not {"run", "step", "loss_before"} <= record.keys():
            raise InputError(f"{str(self.state_file)!r} is not a training checkpoint; {_AFRESH}")
        run = {"command": "finetune", **record["run"]}  # the first checkpoints did not name their command
        for name, value in identity.items():
            if (earlier := run.get(name)) != value:
                flag = f"no {flag_name(name)}" if earlier is None else f"{flag_name(name)} {earlier}"
                what = f"radial-attn {earlier}" if name == "command" else _DIFFERENCES.get(name, flag)
                raise InputError(f"the run in {str(self.path)!r} was started with {what}; keep to that, or {_AFRESH}")
        self.load_state()  # find a damaged checkpoint before the model loads
        return Progress(record["step"], record["loss_before"])

    def load_state(self) -> dict[str, Tensor]:
        return read_tensors(self.state_file, "checkpoint", _AFRESH)

    def save_state(self, state: dict[str, Tensor], identity: dict[str, Any], progress: Progress) -> None:
        write_tensors(self.state_file, state, STATE_VERSION, {"run": identity, **asdict(progress)})

    def save_lora(self, weights: dict[str, Tensor], record: LoraRecord, step: int) -> None:
        write_tensors(self.lora, weights, LORA_VERSION, {**record.to_dict(), "steps": step})

"""Safetensors files that carry a versioned JSON record in their metadata."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from radial_attn.errors import InputError, one_line
from radial_attn.files import replacing

_KEY = "radial_attn"


def write_tensors(path: Path, tensors: dict[str, Tensor], version: int, record: dict[str, Any]) -> None:
    metadata = {"format": "pt", _KEY: json.dumps({"version": version, **record}, sort_keys=True)}
    try:
        with replacing(path) as draft:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, draft, metadata)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write {str(path)!r} ({one_line(error)}); check that the disk has room") from error


def read_record(path: Path, version: int, kind: str, fix: str) -> dict[str, Any] | None:
    """The record without its version, or None if the file is another tool's. `kind` and `fix` word a refusal."""
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
        if text is None:
            return None
        record = dict(json.loads(text))
        found = record.pop("version")
    except (OSError, SafetensorError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"cannot read the {kind} {str(path)!r} ({one_line(error)}); {fix}") from error
    if found != version:
        raise InputError(
            f"the {kind} {str(path)!r} is in format {found!r} and this release reads {version}; upgrade radial-attn"
        )
    return record

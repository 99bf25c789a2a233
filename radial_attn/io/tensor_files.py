"""Safetensors files that carry a versioned JSON record and a checksum in their metadata.

safetensors is imported on use, because a `Runtime` needs torch alone.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radial_attn.errors import InputError, one_line
from radial_attn.io.files import replacing

_KEY, _CHECKSUM_KEY = "radial_attn", "radial_attn.sha256"


def write_tensors(path: Path, tensors: dict[str, Tensor], version: int, record: dict[str, Any]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps({"version": version, **record}, sort_keys=True)
    try:
        with replacing(path) as draft:
            save_file(tensors, draft, {"format": "pt", _KEY: text, _CHECKSUM_KEY: _checksum(tensors)})
    except SafetensorError as error:
        raise InputError(f"cannot write {str(path)!r} ({one_line(error)}); check that the disk has room") from error


def read_record(path: Path, version: int, kind: str, fix: str) -> dict[str, Any] | None:
    """The record without its version, or None if the file is another tool's. `kind` and `fix` go in errors."""
    from safetensors import SafetensorError, safe_open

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


def read_tensors(path: Path, kind: str, fix: str) -> dict[str, Tensor]:
    """Copy the tensors out of the file, and verify its checksum if it has one."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - it is no dict
            checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read the {kind} {str(path)!r} ({one_line(error)}); {fix}") from error
    if checksum not in (None, _checksum(tensors)):
        raise InputError(f"the {kind} {str(path)!r} is damaged: its content does not match its checksum; {fix}")
    return tensors


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()

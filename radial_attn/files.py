"""Writing files so that a failure never damages what is already there, and telling files apart."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from radial_attn.errors import InputError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now if `replacing(path)` would fail later. Leaves nothing behind."""
    _reserve_draft(path)[1].unlink()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft file with `path`'s suffix, which takes `path`'s place only if the block finishes."""
    target, draft = _reserve_draft(path)
    try:
        mode = draft.stat().st_mode
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        else:
            draft.chmod(mode)  # some writers swap in a private temporary file of their own
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, version: int, record: dict[str, Any]) -> None:
    text = json.dumps({"version": version, **record}, indent=2, ensure_ascii=False)
    try:
        with replacing(path) as draft:
            draft.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}") from error


def file_sha256(path: str | os.PathLike[str]) -> str:
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        while chunk := file.read(2**24):
            digest.update(chunk)
    return digest.hexdigest()


def _reserve_draft(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The file that `path` leads to, and a new empty file beside it."""
    refusal = f"cannot write {os.fspath(path)!r}"
    try:
        target = Path(path).resolve()
        if target.exists() and not target.is_file():
            kind = "a folder" if target.is_dir() else "not a regular file"
            raise InputError(f"{refusal}: it is {kind}; give a file name")
        if not target.parent.is_dir():
            raise InputError(f"{refusal}: the folder {str(target.parent)!r} does not exist; create it first")
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError(f"{refusal}: the file is read-only; choose another name")
        draft = target.with_name(f".draft-{secrets.token_hex(6)}{Path(path).suffix}")
        draft.touch(exist_ok=False)
    except OSError as error:
        raise InputError(f"{refusal}: {error.strerror}; choose another place") from error
    return target, draft

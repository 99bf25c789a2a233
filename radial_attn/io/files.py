"""Atomic file writes, checks on output paths, and unique default names."""

import hashlib
import itertools
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from radial_attn.errors import InputError

_DRAFT = re.compile(r"\.draft-[0-9a-f]{12}")


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now if `replacing(path)` would fail later. Also delete the temporary files that killed runs left there."""
    with _draft_for(path) as (target, _):
        _clear_abandoned_drafts(target.parent)


def check_no_overlap(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Raise if an output is the same file as an input or another output. `outputs` is keyed by flag."""
    seen: dict[object, str] = {_identity(path): "an input" for path in inputs if path is not None}
    for flag, path in outputs.items():
        if path is None:
            continue
        if (other := seen.get(_identity(path))) is not None:
            raise InputError(f"{str(path)!r} is also {other}, and would be lost; choose another {flag}")
        seen[_identity(path)] = f"the {flag}"


@contextmanager
def output_path(given: Path | None, default: str, beside: Iterable[str] = ()) -> Iterator[Path]:
    """Yield `given`, or else the first free name of `default`, `default` with `-2` added to its stem, and so on.

    A name is taken if it exists, if its stem exists with a suffix from `beside`, or if another run has reserved it.
    This run reserves the name until the block ends.
    """
    if given is not None:
        yield given
        return
    from filelock import Timeout

    first = Path(default)
    endings = first.suffix, *beside
    for number in itertools.count(1):
        path = first if number == 1 else first.with_stem(f"{first.stem}-{number}")
        lock = path.with_name(f".draft-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}")
        with ExitStack() as reservation:
            try:
                reservation.enter_context(_locked(lock))
            except Timeout:
                continue
            except (OSError, NotImplementedError):
                pass  # the folder has no locks, or is read-only, which `check_writable` will say
            if not any(os.path.lexists(path.with_name(path.stem + ending)) for ending in endings):
                yield path
                return


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary "draft" file with `path`'s suffix, and move it to `path` only if the block succeeds."""
    with _draft_for(path) as (target, draft):
        mode = draft.stat().st_mode  # safetensors replaces the draft with a private file of its own
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.chmod(target.stat().st_mode if target.exists() else mode)
        draft.replace(target)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {str(folder)!r}: {error.strerror}; choose another") from error


def write_json(path: Path, version: int, record: dict[str, Any]) -> None:
    text = json.dumps({"version": version, **record}, indent=2, ensure_ascii=False)
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. Raises `OSError` or `ValueError`."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ValueError("it holds no JSON object")
    return content


def file_sha256(path: str | os.PathLike[str]) -> str:
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        while chunk := file.read(2**24):
            digest.update(chunk)
    return digest.hexdigest()


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


@contextmanager
def _draft_for(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """Yield `path` with links resolved, and a new locked draft file beside it. An `OSError` becomes an `InputError`."""
    refusal = f"cannot write {os.fspath(path)!r}"
    with ExitStack() as stack:
        try:
            target = Path(os.path.realpath(path))
            if target.is_symlink():
                raise InputError(f"{refusal}: it is a link that leads back to itself; remove it, or give another name")
            if target.exists() and not target.is_file():
                kind = "a folder" if target.is_dir() else "not a regular file"
                raise InputError(f"{refusal}: it is {kind}; give a file name")
            if not target.parent.is_dir():
                raise InputError(f"{refusal}: the folder {str(target.parent)!r} does not exist; create it first")
            if target.exists() and not os.access(target, os.W_OK):
                raise InputError(f"{refusal}: the file is read-only; choose another name")
            stem = target.with_name(f".draft-{secrets.token_hex(6)}")
            with suppress(OSError, NotImplementedError):  # where there are no locks, no draft is cleared either
                stack.enter_context(_locked(stem))
            draft = stem.with_name(stem.name + Path(path).suffix)
            draft.touch(exist_ok=False)
            stack.callback(draft.unlink, missing_ok=True)
            yield target, draft
        except OSError as error:
            raise InputError(f"{refusal}: {error.strerror or error}; choose another place") from error


@contextmanager
def _locked(stem: Path) -> Iterator[None]:
    """Hold a draft's lock, which the system frees if this process is killed."""
    from filelock import FileLock

    lock = stem.with_name(f"{stem.name}-lock")
    held = FileLock(lock).acquire(timeout=0)
    try:
        with held:
            yield
    finally:
        lock.unlink(missing_ok=True)


def _clear_abandoned_drafts(folder: Path) -> None:
    for path in list(folder.glob(".draft-*")):
        if stem := _DRAFT.match(path.name):
            # A draft whose lock is held raises a Timeout, which is an OSError.
            with suppress(OSError, NotImplementedError), _locked(folder / stem[0]):
                path.unlink()

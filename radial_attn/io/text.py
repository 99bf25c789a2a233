"""Reading text files in UTF-8, UTF-16 or UTF-32, with any line endings."""

import json
import re
import unicodedata
from pathlib import Path

from radial_attn.errors import InputError

MAX_CHARACTERS = 100_000  # of one prompt
_MAX_BYTES, _MAX_LINES = 2**26, 1_000_000  # of one file
_LINE = re.compile(r"[^\r\n]*(?:\r{0,2}\n|\r)|[^\r\n]+")  # Windows turns a program's own CR LF into CR CR LF
_DOCUMENTS = ("PK\x03\x04", "{\\rtf", "%PDF")


def read_lines(path: Path, refusal: str, content: str) -> list[str]:
    """A file's lines, with their endings. Errors start with `refusal`, and say that the file should hold `content`."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InputError(f"{refusal}: it is over {_MAX_BYTES >> 20} MiB; give a text file with {content}")
        # Legacy code pages are refused, because a wrong guess would spend GPU time on a garbled prompt.
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{refusal}: {error.strerror}; give a text file with {content}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{refusal}: line {line} is not valid Unicode; save the text as UTF-8") from error
    if "\0" in text or text.startswith(_DOCUMENTS):
        raise InputError(f"{refusal}: it is not plain text; save it as UTF-8 with {content}")
    if max(text.count("\n"), text.count("\r")) > _MAX_LINES:
        raise InputError(f"{refusal}: it is over the limit of {_MAX_LINES:,} lines; split it into several files")
    lines = _LINE.findall(text.replace("\ufeff", "").rstrip("\x1a"))  # old Windows tools end a file with Ctrl-Z
    for number, one in enumerate(lines, 1):
        if len(words := one.rstrip("\r\n")) > MAX_CHARACTERS:
            raise InputError(f"{refusal}: line {number} {too_long(words)}")
    return lines


def tidy(text: str) -> str:
    """The text on one line, with single spaces and NFC normalisation."""
    return unicodedata.normalize("NFC", " ".join(text.replace("\u200b", "").split()))


def too_long(text: str) -> str:
    return f"has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}; shorten it"

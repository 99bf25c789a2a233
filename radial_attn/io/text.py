"""Reading prompt files and captions, in whatever way an editor or a spreadsheet saved them."""

import csv
import json
import re
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from radial_attn.errors import InputError

MAX_CHARACTERS = 100_000  # of one prompt
_MAX_BYTES, _MAX_LINES, _MAX_PROMPTS = 2**26, 1_000_000, 100_000  # of one file
_LINE = re.compile(r"[^\r\n]*(?:\r{0,2}\n|\r)|[^\r\n]+")  # Windows turns a program's own CR LF into CR CR LF
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")
_UNDECODED = re.compile(r"[\ud800-\udfff]")
_DOCUMENTS = ("PK\x03\x04", "{\\rtf", "%PDF")


@dataclass(frozen=True)
class Prompt:
    text: str
    line: int = 1

    @property
    def fault(self) -> str | None:
        """Why this cannot go to a model, or None."""
        if len(self.text) > MAX_CHARACTERS:
            return f"it {_too_long(self.text)}"
        if _UNDECODED.search(self.text):
            return "it is not valid UTF-8; save the text as UTF-8"
        if found := _CONTROL.search(self.text):
            return f"it holds the control character U+{ord(found[0]):04X}; remove that, or save the text as UTF-8"
        return None


def read_prompts(path: Path, content: str = "one prompt a line") -> list[Prompt]:
    """The lines that are not blank. One that is damaged comes back with a `fault`, so that the others can run."""
    refusal = f"cannot read {str(path)!r}"
    lines = read_lines(path, refusal, content)
    entries = list(islice(_entries(lines), _MAX_PROMPTS + 1))
    if not entries:
        raise InputError(f"{refusal}: it is empty; write {content}")
    if len(entries) > _MAX_PROMPTS:
        raise InputError(f"{refusal}: it is over the limit of {_MAX_PROMPTS:,} prompts; split it into several files")
    for entry in entries:
        if len(entry.lines) > 1 and path.suffix.lower() not in (".csv", ".tsv"):
            _check_joined_lines(entry, path)
    return [Prompt(entry.text, entry.number) for entry in entries]


def read_caption(path: Path) -> str:
    """A file that holds one prompt, over any number of lines. Quotes are part of it, unless they wrap all of it."""
    refusal = f"cannot use the caption {str(path)!r}"
    if not path.is_file():
        raise InputError(f"{refusal}: it is a broken link or not a regular file")
    lines = read_lines(path, refusal, "what the clip shows")
    if len(text := "".join(lines)) > MAX_CHARACTERS:
        raise InputError(f"{refusal}: it {_too_long(text)}")
    entries = list(_entries(lines))
    caption = Prompt(" ".join(e.text for e in entries) if all(e.is_quoted for e in entries) else tidy(text))
    if not caption.text:
        raise InputError(f"{refusal}: it is empty; write what the clip shows")
    if caption.fault:
        raise InputError(f"{refusal}: {caption.fault}")
    return caption.text


def read_lines(path: Path, refusal: str, content: str) -> list[str]:
    """A text file's lines, each with its own ending. `refusal` and `content` word an error."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InputError(f"{refusal}: it is over {_MAX_BYTES >> 20} MiB; give a text file with {content}")
        # This knows UTF-8, UTF-16 and UTF-32 alone. A guess at a legacy code page would spend GPU time on nonsense.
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
            raise InputError(f"{refusal}: line {number} {_too_long(words)}")
    return lines


def tidy(text: str) -> str:
    """The text on one line, with single spaces and composed characters."""
    return unicodedata.normalize("NFC", " ".join(text.replace("\u200b", "").split()))


def _too_long(text: str) -> str:
    return f"has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}; shorten it"


@dataclass(frozen=True)
class _Entry:
    """A prompt's tidy text, the `lines` of the file that hold it, and the `number` of the first."""

    text: str
    number: int
    lines: list[str]
    is_quoted: bool = False


def _entries(lines: list[str]) -> Iterator[_Entry]:
    start = 0
    while start < len(lines):
        entry = _entry_at(lines, start)
        if entry.text:
            yield entry
        start += len(entry.lines)


def _entry_at(lines: list[str], start: int) -> _Entry:
    """A spreadsheet quotes a cell that holds a comma, a quote or a line break. Anything else is one line, as it is."""
    if (text := tidy(lines[start])).startswith('"'):
        # Tidy lines hold no tab, so a row has one cell.
        reader = csv.reader((f"{tidy(lines[i])}\n" for i in range(start, len(lines))), delimiter="\t", strict=True)
        with suppress(csv.Error):
            return _Entry(tidy(next(reader)[0]), start + 1, lines[start : start + reader.line_num], is_quoted=True)
    return _Entry(text, start + 1, lines[start : start + 1])


def _check_joined_lines(entry: _Entry, path: Path) -> None:
    """Two stray quotes look like one cell of several lines, so say how such lines are read, or refuse them."""
    # A spreadsheet doubles the quotes in a cell, and on Windows it ends a row with CR LF but a cell's line with LF.
    if '"' in entry.text or ("\r" in entry.lines[-1] and "\r" not in entry.lines[0]):
        return
    last = entry.number + len(entry.lines) - 1
    quote = f"the quote that opens line {entry.number} of {str(path)!r} is closed only on line {last}"
    fix = "if these lines are separate prompts, remove the opening quote, or close it on its own line"
    if entry.text[-1].isdigit():
        raise InputError(
            f'{quote}, in {entry.text[-30:]}", where it may mean inches; {fix}; if they are one, put it on one line'
        )
    warnings.warn(f"{quote}, so they make one prompt; {fix}", stacklevel=2)

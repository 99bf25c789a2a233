"""Reading prompt files and captions, including those that a spreadsheet exported with quoted cells."""

import csv
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from radial_attn.errors import InputError
from radial_attn.io.text import MAX_CHARACTERS, read_lines, tidy, too_long

_MAX_PROMPTS = 100_000  # in one file
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")
_UNDECODED = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class Prompt:
    text: str
    line: int = 1

    @property
    def fault(self) -> str | None:
        """Why this cannot go to a model, or None."""
        if len(self.text) > MAX_CHARACTERS:
            return f"it {too_long(self.text)}"
        if _UNDECODED.search(self.text):
            return "it is not valid UTF-8; save the text as UTF-8"
        if found := _CONTROL.search(self.text):
            return f"it holds the control character U+{ord(found[0]):04X}; remove that, or save the text as UTF-8"
        return None


def read_prompts(path: Path, content: str = "one prompt a line") -> list[Prompt]:
    """One prompt for each non-blank line. An invalid line is returned with a `fault`, so that the others can run."""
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
    """Read a whole file as one prompt. Quotes are kept, unless they wrap all of it."""
    refusal = f"cannot use the caption {str(path)!r}"
    if not path.is_file():
        raise InputError(f"{refusal}: it is a broken link or not a regular file")
    lines = read_lines(path, refusal, "what the clip shows")
    if len(text := "".join(lines)) > MAX_CHARACTERS:
        raise InputError(f"{refusal}: it {too_long(text)}")
    entries = list(_entries(lines))
    caption = Prompt(" ".join(e.text for e in entries) if all(e.is_quoted for e in entries) else tidy(text))
    if not caption.text:
        raise InputError(f"{refusal}: it is empty; write what the clip shows")
    if caption.fault:
        raise InputError(f"{refusal}: {caption.fault}")
    return caption.text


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
    """Warn or raise if a multi-line quoted cell might really be separate prompts with two stray quotes."""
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

"""Reading prompt files and captions, in whatever way an editor or a spreadsheet saved them."""

import codecs
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from radial_attn.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MAX_BYTES = 2**26
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")
_UNDECODED = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class Prompt:
    text: str
    line: int = 1

    @property
    def fault(self) -> str | None:
        """Why this cannot go to a model, or None."""
        if _UNDECODED.search(self.text):
            return "it is not valid UTF-8; save the text as UTF-8"
        if found := _CONTROL.search(self.text):
            return f"it holds the control character U+{ord(found[0]):04X}; remove that, or save the text as UTF-8"
        return None


def read_prompts(path: Path) -> list[Prompt]:
    """The lines that are not blank. One that is damaged comes back with a `fault`, so that the others can run."""
    return _read_lines(path, f"cannot read prompts from {str(path)!r}", "one prompt a line")


def read_caption(path: Path) -> str:
    """A file that holds one prompt, over any number of lines."""
    refusal = f"cannot use the caption {str(path)!r}"
    if not path.is_file():
        raise InputError(f"{refusal}: it is a broken link or not a regular file")
    caption = Prompt(_clean(" ".join(line.text for line in _read_lines(path, refusal, "what the clip shows"))))
    if caption.fault or not caption.text:
        raise InputError(f"{refusal}: {caption.fault or 'it is empty'}")
    return caption.text


def _read_lines(path: Path, refusal: str, content: str) -> list[Prompt]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InputError(f"{refusal}: it is over {_MAX_BYTES >> 20} MiB; give a text file with {content}")
        text = _decode(data)
    except OSError as error:
        raise InputError(f"{refusal}: {error.strerror}; give a text file with {content}") from error
    except UnicodeError as error:
        raise InputError(f"{refusal}: it is not plain text; save it as UTF-8 with {content}") from error
    lines = re.split(r"\r*\n|\r", text.rstrip("\x1a"))  # old Windows tools end a file with Ctrl-Z
    prompts = [Prompt(clean, number) for number, line in enumerate(lines, 1) if (clean := _clean(line))]
    if not prompts:
        raise InputError(f"{refusal}: it is empty; write {content}")
    return prompts


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) / 8:  # UTF-16 with no mark: the high bytes of Latin letters are zero
        text = data.decode("utf-16-le" if odd > even else "utf-16-be")
        if "\0" in text:
            raise UnicodeError
        return text
    if data.startswith((b"PK\x03\x04", b"{\\rtf", b"%PDF", b"\xd0\xcf\x11\xe0")):  # an office document
        raise UnicodeError
    # Legacy code pages cannot be told apart, and a wrong guess would spend GPU time on a garbled prompt.
    return data.decode("utf-8", errors="surrogateescape")


def _clean(line: str) -> str:
    line = " ".join(line.replace("\ufeff", "").replace("\u200b", "").split())
    if cell := _QUOTED_CELL.fullmatch(line):  # a spreadsheet quotes a cell that holds a comma or a quote
        line = cell[1].replace('""', '"').strip()
    return unicodedata.normalize("NFC", line)

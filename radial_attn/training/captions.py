"""Reading a folder's captions from `metadata.csv`, or from `videos.txt` and `prompt.txt`, as other trainers do."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from radial_attn.errors import InputError
from radial_attn.io.prompts import Prompt, read_prompts
from radial_attn.io.text import read_lines, tidy

_VIDEO_COLUMNS = ("video", "file_name", "filename", "video_path", "path", "file")
_CAPTION_COLUMNS = ("prompt", "text", "caption")
_PROMPT_LISTS = ("prompt.txt", "prompts.txt")


def listed_captions(files: list[Path]) -> tuple[dict[str, Prompt], set[Path]]:
    """Return the captions that the list files among `files` give, keyed by `key_of(video)`, and those list files."""
    captions: dict[str, Prompt] = {}
    lists: set[Path] = set()
    by_name = {(path.parent, path.name.lower()): path for path in files}
    for (folder, name), path in by_name.items():
        prompts = next((by_name[folder, other] for other in _PROMPT_LISTS if (folder, other) in by_name), None)
        if name == "metadata.csv":
            rows = _table(path)
        elif name == "videos.txt" and prompts is not None:
            rows = _paired_lines(path, prompts)
            lists.add(prompts)
        else:
            continue
        lists.add(path)
        for video, caption in rows:
            if captions.setdefault(key_of(folder / video.replace("\\", "/")), caption).text != caption.text:
                raise InputError(f"line {caption.line} of {str(path)!r} gives {video!r} a second caption; keep one")
    return captions, lists


def key_of(video: Path) -> str:
    """A normalised path. NFC is needed because macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", os.path.abspath(video))  # noqa: PTH100 - links must not be followed


def _paired_lines(video_list: Path, prompt_list: Path) -> list[tuple[str, Prompt]]:
    videos, prompts = read_prompts(video_list, "one video's path a line"), read_prompts(prompt_list)
    if len(videos) != len(prompts):
        raise InputError(
            f"{str(video_list)!r} lists {len(videos)} videos and {prompt_list.name!r} {len(prompts)} captions; "
            "give each video one line in both"
        )
    return [(video.text, prompt) for video, prompt in zip(videos, prompts, strict=True)]


class _Row(NamedTuple):
    """A row of a table, the `lines` of the file that hold it, and the `number` of the first."""

    cells: list[str]
    number: int
    lines: list[str]


def _table(path: Path) -> list[tuple[str, Prompt]]:
    refusal, content = f"cannot read captions from {str(path)!r}", "the columns video and prompt"
    lines = [line.rstrip("\r\n") + "\n" for line in read_lines(path, refusal, content)]
    for delimiter in ",;\t":  # a spreadsheet's delimiter depends on its locale
        rows = list(_rows(lines, delimiter, refusal))
        for above, (cells, _, _) in enumerate(rows):
            header = [tidy(cell).lower().replace(" ", "_") for cell in cells]
            columns = [[header.index(n) for n in names if n in header] for names in (_VIDEO_COLUMNS, _CAPTION_COLUMNS)]
            if all(columns):
                body = [row for row in rows[above + 1 :] if any(row.cells) and row.cells != cells]
                for row in body:
                    _check_quotes(row, delimiter, path.parent, refusal)
                return [_entry(row, len(header), columns[0][0], columns[1][0], refusal) for row in body]
    raise InputError(
        f"{refusal}: no row names both a column of videos ({', '.join(_VIDEO_COLUMNS)}) and one of captions "
        f"({', '.join(_CAPTION_COLUMNS)}); add such a header"
    )


def _rows(lines: list[str], delimiter: str, refusal: str) -> Iterator[_Row]:
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            yield _Row([cell.strip() for cell in cells], start + 1, lines[start : reader.line_num])
            start = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{refusal}: line {start + 1} is damaged, or leaves a quote open ({error}); mend it"
        ) from error


def _check_quotes(row: _Row, delimiter: str, folder: Path, refusal: str) -> None:
    """Raise if a quote inside a caption was parsed as CSV quoting, which drops it or swallows the next rows."""
    fix = 'put the whole caption in double quotes, and write each quote inside it twice, as in "a 27"" monitor"'
    inner_rows = [line for cell in row.cells if "\n" in cell for line in cell.split("\n") if delimiter in line]
    for name in (cell.strip() for line in inner_rows for cell in line.split(delimiter)):
        if os.path.isfile(folder / name.replace("\\", "/")):  # noqa: PTH113 - Path's raises if the name is too long
            raise InputError(f"{refusal}: a quote on line {row.number} takes {name!r} into the caption; {fix}")
    unpadded = [re.sub(rf'"\s+(?={delimiter}|$)', '"', line) for line in row.lines]
    try:
        list(csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise InputError(f"{refusal}: a quote on line {row.number} does not wrap a whole cell; {fix}") from error


def _entry(row: _Row, width: int, video: int, caption: int, refusal: str) -> tuple[str, Prompt]:
    if any(row.cells[width:]):
        raise InputError(
            f"{refusal}: line {row.number} has more cells than the header; put its caption in double quotes"
        )
    cells = row.cells + [""] * width
    return cells[video], Prompt(tidy(cells[caption]), row.number)

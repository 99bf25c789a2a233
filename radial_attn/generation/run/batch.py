"""The videos of a batch: each one's prompt, seed and file, and the record that says that it is finished."""

import hashlib
import json
import logging
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from radial_attn.io.files import file_sha256, output_path, read_json, write_json
from radial_attn.io.prompts import Prompt
from radial_attn.io.video_reader import plays_to_its_end

logger = logging.getLogger(__name__)
SETTINGS_VERSION = 1
_LONGER_NAME = re.compile(r"(.+-[0-9a-f]{10})-[0-9a-f]{6}")


@dataclass(frozen=True)
class BatchItem:
    """One video.

    Attributes:
        settings: The values that are hashed into its file name.
        conditions: Other values that affect the video, such as the precision and the model's weights.
    """

    prompt: Prompt
    seed: int
    path: Path
    settings: dict[str, Any]
    conditions: dict[str, Any]

    def read_record(self) -> dict[str, Any] | None:
        """The video's JSON record, or None if either file is missing. The record is written after the video."""
        try:
            record = read_json(self.path.with_suffix(".json")) if self.path.exists() else {}
        except (OSError, ValueError):
            return None
        return record if record.get("prompt") == self.prompt.text else None

    def agrees_with(self, record: dict[str, Any]) -> bool:
        """Whether the record states no condition that differs from this video's."""
        return all(record.get(name, value) == value for name, value in self.conditions.items())

    def claim(self) -> bool:
        """Return whether an earlier run finished this video, and if so add any missing keys to its record.

        Otherwise, a playable file at this path is renamed to `.bak`, so that it is not overwritten.
        """
        if not self.path.is_file():
            return False
        if (record := self.read_record()) is not None and self._is_the_video_of(record):
            if not record.keys() >= {"video_sha256", *self.conditions}:
                self.write_record(record)
            return True
        if plays_to_its_end(self.path):  # it may be the user's own edit
            with output_path(None, f"{self.path}.bak") as kept:
                self.path.rename(kept)
            logger.warning("%r matches no record, and is made again; the old file is now %r", str(self.path), kept.name)
        else:
            logger.warning("%r is damaged, and is made again", str(self.path))
        return False

    def _is_the_video_of(self, record: dict[str, Any]) -> bool:
        digest = record.get("video_sha256")
        return plays_to_its_end(self.path) if digest is None else digest == file_sha256(self.path)

    def write_record(self, outcome: dict[str, Any]) -> None:
        record = {**self.settings, **outcome, **self.conditions, "video_sha256": file_sha256(self.path)}
        write_json(self.path.with_suffix(".json"), SETTINGS_VERSION, record)


def batch_items(
    prompts: list[Prompt], seed: int, folder: Path, shared: dict[str, Any], conditions: dict[str, Any]
) -> list[BatchItem]:
    """One item for each prompt, named after its first words and a hash of its settings.

    Editing the prompt file therefore regenerates only the changed lines. If a video of that name was made under other
    `conditions`, it is kept, and the new one gets a second hash in its name.
    """
    longer_names = defaultdict(list)
    for path in sorted(folder.glob("*.mp4")):
        if found := _LONGER_NAME.fullmatch(path.stem):
            longer_names[found[1]].append(path)
    items, repeats = [], Counter[str]()
    for prompt in prompts:
        settings = {"prompt": prompt.text, "seed": seed + repeats[prompt.text], **shared}
        repeats[prompt.text] += 1
        name = f"{_first_words(prompt.text) or 'video'}-{_digest(settings)[:10]}"
        item = BatchItem(prompt, settings["seed"], folder / f"{name}.mp4", settings, conditions)
        items.append(_placed(item, longer_names[name]))
    return items


def _placed(item: BatchItem, longer_names: list[Path]) -> BatchItem:
    """Point the item at an existing video with the same conditions, or else at an unused name."""
    for candidate in (item, *(replace(item, path=path) for path in longer_names)):
        if (record := candidate.read_record()) is not None and item.agrees_with(record):
            return candidate
    if item.read_record() is None:
        return item
    return replace(item, path=item.path.with_stem(f"{item.path.stem}-{_digest(item.conditions)[:6]}"))


def _first_words(text: str) -> str:
    """The start of a prompt, in letters that a file's name can hold on this system."""
    words, encoding = "-".join(re.findall(r"\w+", text.lower()))[:40], sys.getfilesystemencoding()
    return words.encode(encoding, "ignore").decode(encoding).strip("-")


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()

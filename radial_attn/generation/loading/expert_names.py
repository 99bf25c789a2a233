"""Guessing from a file's name which of Wan 2.2's experts it is for, since other tools' files do not record that."""

import re
import warnings
from pathlib import Path

_NOISE_LEVEL = re.compile(r"(?i:(high|low)[-_ ]?noise)|(?<![A-Z])(HIGH|LOW)(?![A-Z])|-(high|low)-\d+P")


def warn_of_a_swap(file: Path, expert: str, flag: str) -> None:
    """Warn if the name says that the file is for the other expert. `flag` is the first expert's, such as `--lora`."""
    for name in (file.name, file.parent.name):
        if levels := {"".join(found).lower() for found in _NOISE_LEVEL.findall(name)}:
            other = "low" if expert == "transformer" else "high"
            if levels == {other}:
                warnings.warn(
                    f"by its name, {str(file)!r} is for the {other}-noise expert; {flag} goes on the high-noise "
                    f"one, and {flag}-2 on the low-noise one",
                    stacklevel=2,
                )
            return

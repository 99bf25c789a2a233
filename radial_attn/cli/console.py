"""The commands' progress messages and tables."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Print warnings, and what the package logs, as plain lines."""
    logger, handler = logging.getLogger("radial_attn"), _Handler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("" if record.levelno == logging.INFO else f"{record.levelname.lower()}: ") + record.getMessage())


def _show_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    say(f"warning: {str(message).removeprefix('radial_attn: ')}")


def table(title: str, rows: Sequence[Sequence[str]], skipped: Mapping[str, str]) -> str:
    lines = map(table_row, rows)
    return "\n".join([title, *lines, *(f"  {name:<16}not run: {reason}" for name, reason in skipped.items())])


def table_row(cells: Sequence[str], first: int = 16, others: int = 14) -> str:
    """One line of a table whose columns have these widths."""
    return f"  {cells[0]:<{first}}" + "".join(f" {cell:>{others}}" for cell in cells[1:])

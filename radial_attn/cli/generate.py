"""`radial-attn generate`."""

import inspect
import time
from typing import Any

from radial_attn.cli.options import Options


def generate(**flags: Any) -> None:
    """Make a video with radial attention.

    Sizes and settings that are not given come from the model's preset. With no --model, a small built-in one runs.
    """
    started = time.perf_counter()
    from radial_attn.cli.generation import run

    run(Options(**flags), started)


# Typer reads the flags from the signature, and they are declared once, as the fields of `Options`.
generate.__signature__ = inspect.signature(Options)  # type: ignore[attr-defined]
generate.__annotations__ = dict(Options.__annotations__)

"""`radial-attn finetune`."""

import inspect
from typing import Any

from radial_attn.cli.tuning.options import Options


def finetune(**flags: Any) -> None:
    """Train a LoRA that lets Wan or HunyuanVideo make longer video.

    CLIPS is a folder of videos, each with its caption in a .txt file of the same name. After an interruption, the same
    command carries on.
    """
    from radial_attn.cli.tuning.course import run

    run(Options(**flags))


finetune.__signature__ = inspect.signature(Options)  # type: ignore[attr-defined]
finetune.__annotations__ = dict(Options.__annotations__)

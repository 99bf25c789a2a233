"""The small trained Wan-architecture pipeline that runs when no model is given. models/demo makes it."""

from dataclasses import replace
from pathlib import Path

from radial_attn.cli.checkpoint import Checkpoint, read_checkpoint

FOLDER = Path(__file__).with_name("demo_model")
NOTICE = (
    "The built-in model is a small demonstration: it draws a red, green, blue, yellow, purple or white ball, square or "
    "ring, and ignores other words. Pass --model for anything else."
)


def open_model(model: str | None) -> Checkpoint:
    """The checkpoint that `--model` names, or the built-in one."""
    if model is not None:
        return read_checkpoint(model)
    checkpoint = read_checkpoint(str(FOLDER))
    # 33 latent frames of 256 tokens, as trained: enough for `auto` to run sparse on a GPU as well as on a CPU.
    preset = replace(checkpoint.preset, name="the built-in model", height=256, width=256, frames=129, fps=24)
    return replace(checkpoint, preset=replace(preset, steps=8, guidance=1.0, shift=8.0))

"""The small trained Wan-architecture pipeline that runs when no model is given. models/demo trains it."""

from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("model")
NOTICE = (
    "The built-in model is a small demonstration: it draws a red, green, blue, yellow, purple or white ball, square or "
    "ring, and ignores other words. Pass --model for anything else."
)
# 33 latent frames of 256 tokens, as trained: enough for `auto` to run sparse on a CPU.
DEFAULTS: dict[str, Any] = {
    "name": "the built-in model", "height": 256, "width": 256, "frames": 129, "fps": 24,
    "steps": 8, "guidance": 1.0, "shift": 8.0,
}  # fmt: skip

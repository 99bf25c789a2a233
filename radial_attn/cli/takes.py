"""The videos that a command asks for: each one's prompt, seed and file, and in a batch its settings file."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from radial_attn.cli.options import Options
from radial_attn.cli.prompts import Prompt, read_prompts
from radial_attn.cli.video_out import ENCODER_FLAGS, check_video_output
from radial_attn.errors import InputError
from radial_attn.files import check_writable, write_json

SETTINGS_VERSION = 1
_BUILT_IN_PROMPT = "a red ball"


@dataclass(frozen=True)
class Take:
    """`settings` is what a batch writes beside the video; None for a single prompt."""

    prompt: Prompt
    seed: int
    path: Path
    settings: dict[str, Any] | None = None

    @property
    def finished(self) -> bool:
        """A video appears only when whole, and its settings after it."""
        return self.settings is not None and self.path.is_file() and self.path.with_suffix(".json").is_file()

    def write_settings(self, outcome: dict[str, Any]) -> None:
        if self.settings is not None:
            write_json(self.path.with_suffix(".json"), SETTINGS_VERSION, {**self.settings, **outcome})


def given_prompts(options: Options) -> list[Prompt]:
    if options.prompt_file is not None:
        if options.prompt is not None:
            raise InputError("--prompt and --prompt-file each say what to make; give one of them")
        return read_prompts(options.prompt_file)
    prompt = Prompt(_BUILT_IN_PROMPT if options.prompt is None and options.model is None else options.prompt or "")
    if not prompt.text.strip():
        raise InputError("there is no prompt; give --prompt or --prompt-file")
    if prompt.fault:
        raise InputError(f"cannot use --prompt: {prompt.fault}")
    return [prompt]


def output_path(options: Options) -> Path:
    return options.output or Path("output.mp4" if options.prompt_file is None else "videos")


def check_output(options: Options) -> None:
    """Raise unless the videos can be written. A batch's folder is created."""
    output = output_path(options)
    if options.prompt_file is not None:
        if output.suffix.lower() in ENCODER_FLAGS and not output.is_dir():
            raise InputError(f"with --prompt-file, --output names a folder, not a video such as {output.name!r}")
        try:
            output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {str(output)!r}: {error.strerror}; choose another") from error
        output /= "trial.mp4"
    check_video_output(output, options.fps or 16)
    if any(given and given.resolve() == output.resolve() for given in (options.video, options.image)):
        raise InputError(f"{str(output)!r} is also an input, and would be lost; choose another --output")
    if options.save_calibration is not None:
        check_writable(options.save_calibration)


def batch_takes(prompts: list[Prompt], seed: int, folder: Path, shared: dict[str, Any]) -> list[Take]:
    """One take a prompt, named after its words and all its settings.

    So an edit to the prompt file redoes only the lines that it changed, and other settings never pass for these.
    """
    takes, repeats = [], Counter[str]()
    for prompt in prompts:
        settings = {"prompt": prompt.text, "seed": seed + repeats[prompt.text], **shared}
        repeats[prompt.text] += 1
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:10]
        words = "-".join(re.findall(r"\w+", prompt.text.lower()))[:40].strip("-")
        takes.append(Take(prompt, settings["seed"], folder / f"{words or 'video'}-{digest}.mp4", settings))
    return takes

"""The prompts of `distill`: checking them, holding some out, and giving each teacher's video its own."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

from radial_attn.errors import InputError
from radial_attn.generation.ranks import Ranks
from radial_attn.io.prompts import Prompt, read_prompts
from radial_attn.training.dataset import held_out_count

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Take:
    """One video of a prompt. Each `number` starts from other noise."""

    prompt: Prompt
    number: int = 0

    @property
    def key(self) -> tuple[str, int]:
        return self.prompt.text, self.number


def read_takes(path: Path, videos: int, held_out: int | None, ranks: Ranks) -> tuple[list[Take], list[Take], int]:
    """The videos to train on, those to hold out, and the number of different prompts in the file.

    Prompts are in the order of their hashes. So the order of the lines changes nothing, and a long file is sampled
    evenly. A repeated prompt counts once, or it could be both held out and trained on.
    """
    lines = read_prompts(path)
    if faults := [f"line {prompt.line} of {str(path)!r}: {prompt.fault}" for prompt in lines if prompt.fault]:
        for fault in faults[:-1] if ranks.leads else ():
            logger.error("cannot use %s", fault)
        raise InputError(f"cannot use {faults[-1]}")
    different = {prompt.text: prompt for prompt in reversed(lines)}.values()
    prompts = sorted(different, key=lambda prompt: hashlib.sha256(prompt.text.encode()).digest())
    count = held_out_count(held_out, len(prompts), "prompts")
    rest = prompts[count:]
    training = [Take(rest[video % len(rest)], video // len(rest)) for video in range(videos)]
    return training, [Take(prompt) for prompt in prompts[:count]], len(prompts)

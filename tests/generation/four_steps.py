"""What the tests of the four-step recipes share."""

import gc
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.published import hub_folder

RECIPES = Path(__file__).parents[2] / "models"
CAP = 22 * 2**30  # a 24 GB card also holds the CUDA context and a desktop


@contextmanager
def gpu_memory_capped(cap=CAP):
    """Torch may reserve this many bytes, and counts its peaks afresh."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def command_line(recipe, folder):
    """By flag, the values that a recipe's script gives `radial-attn generate`."""
    (folder / "radial-attn").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    (folder / "radial-attn").chmod(0o755)
    environment = {**os.environ, "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    words = subprocess.check_output([RECIPES / recipe / "run.sh"], env=environment, text=True).splitlines()
    assert words[0] == "generate"
    return dict(zip(words[1::2], words[2::2], strict=True))


def in_hub_cache(cache, source):
    """Where the Hub's client keeps the file `hf://OWNER/REPOSITORY/FILE`."""
    owner, name, file = source.removeprefix("hf://").split("/", 2)
    path = hub_folder(cache, f"{owner}/{name}") / file
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def warnings_of(result):
    """A command's warnings, but for the verdict that a tolerance gains nothing on random weights."""
    return re.findall("warning: (?!the verdict on the tolerance is dense).*", result.err)

from pathlib import Path

import pytest

from tests.cli.conftest import captioned_clips, cli, finetune, generate, media, offline, saved, words  # noqa: F401


@pytest.fixture
def distill(cli, saved):  # noqa: F811
    """`distill` on a tiny model and three prompts. Its `words` gives the command line."""
    Path("prompts.txt").write_text("a cat\na dog\na fox\n")
    small = "--device cpu --size 128x128x21 --videos 2 --sampling-steps 2 --steps 2 --rank 2 --learning-rate 0.01"

    def line(*flags, model="wan"):
        folder = saved(model) if isinstance(model, str) else model
        return words("distill --prompt-file prompts.txt", small, "--model", folder, *flags)

    def run(*flags, **inputs):
        return cli(line(*flags, **inputs))

    run.words = line
    return run

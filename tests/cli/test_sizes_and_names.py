"""What all commands share: two ways to give a size, its limits, and default names that replace nothing."""

import json
from pathlib import Path

import pytest

from radial_attn.training.options import TrainingOptions

COMMANDS = ("generate", "compare", "finetune clips", "mask", "estimate --model hunyuan", "bench --model hunyuan")


def test_a_size_is_the_same_both_ways(cli, generate):
    assert generate(size="--size 32x48x9 --width 48").frames.shape == (9, 32, 48, 3)
    assert "wan2.1-1.3b, 32x48x9" in cli("mask --size 32X48X9").out
    for flags in ("--size 480x832x129", "--height 480 --width 832"):
        assert cli("estimate --model hunyuan --no-gpu --pattern adaptive --json e.json", flags).status == 0
        assert json.loads(Path("e.json").read_bytes())["size"] == [480, 832, 129]
    options = TrainingOptions.of("clips", size="32x64x5")
    assert (options.height, options.width, options.frames) == (32, 64, 5)


@pytest.mark.parametrize("command", [*COMMANDS, "fidelity"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--size 32x32x5 --frames 9", "--size 32x32x5 and --frames 9 disagree"),
        ("--size 25600x25600x3200", "its height must be at most 16,384"),
        ("--size 16000x16000x3201", "pixels in all is over the limit"),
        ("--frames 1" + "0" * 400, "its frames must be at most 1,000,000"),
        ("--width 0", "--width must be a whole number"),
    ],
    ids=["conflict", "side", "pixels", "frames", "zero"],
)
def test_a_bad_size_is_blamed_in_every_command(cli, command, flags, cause):
    cli(command, flags).assert_refused(cause)


@pytest.mark.parametrize(
    "line",
    [
        "estimate --model hunyuan --pattern adaptive --size 4096x4096x1001",
        "bench --model hunyuan --size 4096x4096x1001",
        "bench --pattern adaptive --shape 9000x9000",
    ],
)
def test_too_many_tokens_are_refused_where_no_mask_is_built(cli, line):
    cli(line).assert_refused("over the limit of 8,000,000")


def test_too_many_heads_are_refused(cli):
    cli(f"bench --shape small --heads {10**20}").assert_refused("--heads must be at most 4,096")


def test_a_second_run_gets_a_free_name_and_a_named_file_is_replaced(generate, cli):
    generate()
    first = Path("output.mp4").read_bytes()
    assert "Wrote output-2.mp4" in generate("--seed 1").out and Path("output.mp4").read_bytes() == first
    Path("output-3-query.png").write_text("precious")
    assert "Wrote output-4-query.png" in generate("--pattern adaptive --dense-steps 0 --query 0,0,0").out
    generate("--seed 1 -o output.mp4")
    assert Path("output.mp4").read_bytes() == Path("output-2.mp4").read_bytes() != first

    Path("mask.png").write_text("precious")
    assert "Wrote mask-2.png" in cli("mask --size 32x32x5").out and Path("mask.png").read_text() == "precious"
    assert "Wrote mask.png" in cli("mask --size 32x32x5 -o mask.png").out


@pytest.mark.parametrize("flag", ["--prompt", "--negative-prompt"])
def test_a_huge_prompt_is_refused(generate, flag):
    generate([flag, "cat " * 25_001]).assert_refused(f"{flag}: it has 100,004 characters, over the limit of 100,000")

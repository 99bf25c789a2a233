"""`generate` in two gloo processes on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from radial_attn.io.video_reader import Video

FLAGS = "--height 112 --width 112 --frames 17 --block-size 64 --dense-steps 0 --dense-layers 0 --guidance 1"
FAILING_RANK = """
import os, sys
from radial_attn.cli import main
from radial_attn.generation import api as generation

render = generation.render

def fail_on_one_rank(pipe, job, prompt, *args, **kwargs):
    if os.environ["RANK"] == "1" and prompt == "dog":
        pipe.transformer.blocks[1].register_forward_pre_hook(lambda *_: bytearray(2**60))
    return render(pipe, job, prompt, *args, **kwargs)

generation.render = fail_on_one_rank
sys.exit(main())
"""


def torchrun(program, model, flags):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    words = f"{launcher} --local-addr 127.0.0.1 {program} generate --backend reference --steps 2 {FLAGS} {flags}"
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    command = [sys.executable, *words.split(), "--model", model]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_two_processes_write_one_video_like_that_of_one_process(generate, saved):
    done = torchrun(
        "-m radial_attn", saved("wan"), "--prompt cat -o two.mp4 --use_sequence_parallel --ulysses_degree 2"
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1 and list(Path().iterdir()) == [Path("two.mp4")]
    generate(FLAGS, "-o one.mp4")
    generate(FLAGS, "-o other.mp4 --seed 1")
    two, one, other = (Video.open(Path(f"{name}.mp4")).read(99, 16).astype(int) for name in ("two", "one", "other"))
    assert np.abs(two - one).mean() < 0.25 * np.abs(other - one).mean()  # the encoder magnifies rounding


@pytest.mark.slow
def test_a_failing_rank_ends_the_job(cli, saved):
    Path("failing.py").write_text(FAILING_RANK)
    Path("prompts.txt").write_text("cat\ndog\nbird\n")
    done = torchrun("failing.py", saved("wan"), "--prompt-file prompts.txt --ring-degree 2")
    assert done.returncode != 0 and "error: the machine ran out of memory" in done.stderr
    assert [path.name[:3] for path in Path("videos").iterdir()] == ["cat", "cat"]


def test_a_ring_that_cannot_run_is_refused_before_the_weights_load(generate, monkeypatch):
    generate("--ring-degree 2").assert_refused("does not divide the number of processes, which is 1")
    for name, value in {"RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    generate("--ring-degree 2 --quality fast").assert_refused("does not run under ring attention")

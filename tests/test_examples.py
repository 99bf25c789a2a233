"""Every script in examples/ runs, and those that show the API use public names alone."""

import ast
import json
import re
import runpy
import sys
import warnings
from importlib import import_module
from pathlib import Path

import pytest
import torch
from PIL import Image

from radial_attn.cli import main
from tests import tiny
from tests.benchmark.test_fidelity import CLIP, encoder  # noqa: F401

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = sorted(path.stem for path in EXAMPLES.glob("*.py"))
SHORT = {"num_inference_steps": 2, "guidance_scale": 1.0}
BENCH = "--heads", "1", "--seconds", "0.01", "--only", "reference"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def script(name, *words, run_name="__main__"):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=run_name)

    return script


def rows_of(text):
    """The numbers of each line that starts with a name, by that name. A later line replaces an earlier one."""
    found = re.findall(r"^ *([a-z]+(?:[ -][a-z]+)?(?:[ -]0\.\d)?)  +((?:(?:[\d.]+|nan|inf) *)+)", text, re.MULTILINE)
    return {name.strip(): [float(number) for number in numbers.split()] for name, numbers in found}


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_example_is_run_here_and_imports_public_names(name):
    assert f"test_{name}" in globals()
    if name in ("distill_vjepa", "quality_time", "ring_scaling"):  # benchmarks of the package's own parts
        return
    for node in ast.walk(ast.parse((EXAMPLES / f"{name}.py").read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("radial_attn"):
            assert node.module.count(".") <= 1
            assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)


@pytest.mark.parametrize(("page", "count"), [("attention", None), ("runtime", 1)])  # test_hosts.py runs the others
def test_the_listings_of_a_page_run_in_order(page, count):
    text = (EXAMPLES.parent / "docs" / f"{page}.md").read_text(encoding="utf-8")
    names = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such short clips may run dense, and say so
        exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[:count]), names)
    assert names["out"].shape == names["q"].shape and names["out"].isfinite().all()


def test_draw_mask(run):
    with pytest.raises(SystemExit, match="0"):
        run("draw_mask", "--frames", 17)
    assert Image.open("mask.png").width > 300


def test_key_cache(run, capsys):
    run("key_cache", 8, 32, "--tokens-per-frame", 256, "--new-frames", 1, "--heads", 1, "--calls", 1)
    short, long = (line.split() for line in capsys.readouterr().out.splitlines()[1:])
    assert (short[0], long[0]) == ("8", "32") and float(long[1]) < float(short[1]) < 1


def test_ring_scaling(run, capsys):
    run("ring_scaling", "--frames", 12, "--tokens-per-frame", 128, "--heads", 2, "--gpus", 2, 4, "--node", 2)
    one, ulysses, hybrid = (line.split() for line in capsys.readouterr().out.splitlines()[1:])
    assert [row[:2] for row in (one, ulysses, hybrid)] == [["1", "1"], ["2", "1"], ["4", "2"]]
    assert float(ulysses[5]) == 0 < float(hybrid[5]) and not torch.distributed.is_initialized()


def test_own_tensors(run):
    names = run("own_tensors")
    assert names["layout"].density < 0.7 and (names["out"] - names["expected"]).abs().max() < 0.01


@pytest.mark.slow
def test_wan_pipeline(run, capsys):
    tiny.wan().save_pretrained("wan")
    run("wan_pipeline", run_name="imported")["main"]("wan", "cpu", height=256, width=256, num_frames=97, **SHORT)
    sparse, calls = re.search(r"(\d+) of (\d+) calls ran sparse", capsys.readouterr().out).groups()
    assert Path("fox.mp4").stat().st_size > 0 and 0 < int(sparse) < int(calls)


def test_plot_lengths(run):
    assert main(["bench", "--shape", "4x256", "--shape", "8x256", *BENCH, "--json", "times.json"]) == 0
    assert len(json.loads(Path("times.json").read_bytes())["results"]) == 2
    run("plot_lengths", "times.json")
    assert Image.open("lengths.png").size == (1100, 440)


@pytest.mark.slow
def test_quality_builtin(run, capsys):
    size = {"height": 256, "width": 256, "frames": 33, "steps": 2, "backend": "reference"}
    run("quality_builtin", run_name="imported")["main"]([0], Path(), ["far-field", "calibrated", "fast"], **size)
    rows = rows_of(capsys.readouterr().out)
    assert rows["dense"][0] == float("inf") > rows["far-field"][0] > rows["plain"][0]
    assert rows["fast-fixed"][3] == pytest.approx(rows["fast"][3], abs=0.02) and rows["fast"][3] < 0.95


@pytest.mark.slow
def test_distill_builtin(run, capsys):
    flags = "--seeds 1 --frames 1 --sampling-steps 1 --videos 1 --held-out 1 --steps 1 --learning-rate 0.003"
    run("distill_builtin", "run", *flags.split())
    without, with_lora = rows_of(capsys.readouterr().out)["mean"]
    assert without != with_lora and all(10 < psnr < 100 for psnr in (without, with_lora))


@pytest.mark.slow
def test_distill_vjepa(run, capsys, encoder):  # noqa: F811
    flags = "--size 64 64 4 --span 5 --steps 2 --learning-rate 0.001"
    run("distill_vjepa", "--videos", CLIP, CLIP, "--encoder", encoder, *flags.split())
    before, after = re.search(r"(\S+) before, (\S+) after", capsys.readouterr().out).groups()
    assert 0 < float(after) < float(before)


@pytest.mark.slow
def test_quality_time(run, capsys):
    run("quality_time", "small", "--seconds", 0.001)
    rows = rows_of(capsys.readouterr().out)
    assert {"plain", "far field", "measure", "budget", "both"} <= rows.keys()
    assert all(ms > 0 for ms, *_ in rows.values())

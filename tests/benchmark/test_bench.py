"""`bench` and `doctor` report what they ran. No test here depends on how long anything takes."""

import json
import runpy
from dataclasses import replace
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from radial_attn import InputError, apply, radial_layout
from radial_attn.backends import BACKENDS, Problem
from radial_attn.benchmark import denoising, first_blocks
from radial_attn.benchmark.accuracy import relative_error
from radial_attn.benchmark.denoising import VARIANTS, measure_model
from radial_attn.benchmark.self_test import adaptive_agrees
from radial_attn.cli import main
from radial_attn.families import PRESETS
from radial_attn.masks.adaptive.usual import usual_densities
from tests import oracle
from tests.benchmark.presets import TINY, tiny_preset
from tests.contract import DEVICE, INTERPRETER_NOISE


@pytest.mark.parametrize(("flags", "products"), [((), 2), (("--backward",), 7)])
def test_the_table_and_the_json_agree(tmp_path, capsys, flags, products):
    path = tmp_path / "bench.json"
    rows = "--only", "reference", "--only", "sage"
    options = "--shape", "9x200+30", "--heads", "2", "--dtype", "float32", "--seconds", "0.01"
    assert main(["bench", *options, *rows, *flags, "--json", str(path)]) == 0
    report, text = json.loads(path.read_text()), capsys.readouterr().out
    (result,) = report["results"]
    dense, reference = result["timings"]
    assert (report["version"], dense["contender"], reference["contender"]) == (1, "dense", "reference")
    assert result["density"] == radial_layout(9, 200, 30).density
    assert reference["speedup"] == dense["ms"] / reference["ms"]
    assert reference["tflops"] / dense["tflops"] == pytest.approx(reference["speedup"] * result["density"])
    assert dense["tflops"] * dense["ms"] * 1e9 == pytest.approx(2 * products * 1830**2 * 2 * 128)
    assert max(dense["error"], reference["error"]) < 1e-5
    assert f"{reference['ms']:.2f}" in text
    assert f"not run: {result['skipped']['sage']}" in text


@pytest.mark.parametrize("more", [[], ["--backward"]], ids=["forward", "backward"])
def test_the_adaptive_pattern(tmp_path, capsys, more):
    flags = "--shape 4x256+30 --heads 1 --pattern adaptive --density 0.25 --seconds 0.01 --only reference --only flex"
    assert main(["bench", *flags.split(), *more, "--json", str(tmp_path / "bench.json")]) == 0
    (result,), text = json.loads((tmp_path / "bench.json").read_text())["results"], capsys.readouterr().out
    assert result["density"] == pytest.approx(1 - 8 * 6 / 81) and result["skipped"].keys() == {"flex"}
    assert 0.1 < result["timings"][1]["error"] < 1 and f"summarising take {result['choosing_ms']:.2f} ms" in text


def test_a_tolerance_is_timed_beside_its_ceiling_alone(tmp_path, capsys):
    def run(flags):
        words = f"bench --shape 4x256 --heads 1 --tolerance 0.03 --seconds 0.001 --only reference {flags}".split()
        assert main([*words, "--json", str(tmp_path / "bench.json")]) == 0
        (result,) = json.loads((tmp_path / "bench.json").read_text())["results"]
        return result, {timing["contender"]: timing["ms"] for timing in result["timings"]}

    result, ms = run("")
    assert (result["density"], list(ms), result["check_ms"]) == (1, ["dense", "reference"], None)
    result, ms = run("--density 0.25")
    assert result["density"] <= 0.25 and list(ms) == ["dense", "reference", "reference alone"]
    assert f"{result['check_ms'] / ms['dense']:.2%} of a dense call" in capsys.readouterr().out


def test_the_error_notices_a_wrong_mask():
    layout = radial_layout(12, 128, pattern="hunyuan")
    q, k, v = torch.randn(3, 1, layout.tokens, 3, 8, generator=torch.Generator().manual_seed(0))
    out = oracle.attention(q, k, v, layout)[0]
    assert relative_error(out, q, k, v, layout) < 1e-5
    assert relative_error(out, q, k, v, None) > 0.1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--shape huge", "unknown shape"),
        ("--shape 0x5", "frames must be"),
        ("--shape 9000x9000", "over the limit"),
        ("--tolerance 0.03 --backward", "no gradients"),
        ("--pattern adaptive --decay-factor 1", "decay_factor"),
        ("--tolerance -1", "tolerance is a relative error"),
        ("--tolerance 0.03 --pattern wan", "tolerance does not apply"),
        ("--heads 0", "--heads"),
        ("--seconds nan", "--seconds"),
        ("--only cudnn", "unknown row"),
        ("--json no/folder.json", "does not exist"),
        ("--size 480x832x81", "goes with --model"),
        ("--steps 4", "goes with --model"),
        ("--model hunyuan --steps 0", "--steps must be"),
        ("--model wan", "unknown preset"),
        ("--model hunyuan --size 480x832", "HEIGHTxWIDTHxFRAMES"),
        ("--model hunyuan --size 481x832x9", "multiples of 16"),
        ("--model hunyuan --shape wan", "leave out --shape"),
        ("--model hunyuan --blocks 1", "--blocks must be"),
        ("--shape small --blocks 4", "go with --model"),
        ("--shape small --warmup-density 0.5", "go with --model"),
    ],
)
def test_bad_flags_get_one_line(arguments, cause, capsys):
    assert main(["bench", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_level_of_quality_has_its_own_warm_up(monkeypatch):
    monkeypatch.setitem(VARIANTS, "fast", VARIANTS["fast"]._replace(compiled=False))
    preset = tiny_preset("wan2.1-14b", steps=5, guidance=1.0)
    handles = []
    monkeypatch.setattr(denoising, "apply", lambda *a, **k: handles.append(apply(*a, **k)) or handles[0])
    result = measure_model(preset, ["fast"], torch.device("cpu"), torch.bfloat16, print)
    _, fast = result.runs
    assert (result.dense_steps, fast.warmup_steps, fast.backend) == (2, 1, "reference")
    assert fast.denoising_s == pytest.approx(fast.dense_s + 4 * fast.sparse_s)
    settings = handles[0].report().settings
    usual = [
        usual_densities(own.tolerance, preset.grid().video_tokens).mean for own in (settings, settings.in_warmup())
    ]
    assert [fast.ceiling, fast.warmup_ceiling] == [settings.density, settings.warmup_density] == usual


@pytest.mark.filterwarnings("ignore:radial_attn. attention ran dense")
def test_given_ceilings_replace_the_usual_ones_and_a_few_blocks_run(monkeypatch):
    handles = []
    monkeypatch.setattr(denoising, "apply", lambda *a, **k: handles.append(apply(*a, **k)) or handles[-1])
    monkeypatch.setitem(VARIANTS, "fast", VARIANTS["fast"]._replace(compiled=False))
    preset, ceilings = replace(tiny_preset("wan2.1-14b"), frames=5), {"density": 0.9, "warmup_density": 0.95}
    result = measure_model(preset, ["fast"], torch.device("cpu"), torch.float32, print, 2, **ceilings)
    settings, fast = handles[0].report().settings, result.runs[1]
    assert [fast.ceiling, fast.warmup_ceiling] == [settings.density, settings.warmup_density] == [0.9, 0.95]
    assert result.blocks == 2


@pytest.mark.parametrize(("count", "measured"), [(2, 52 + 7), (4, 56 + 7), (None, 68 + 7)])
def test_the_blocks_that_are_left_out_count_as_those_after_the_first(monkeypatch, count, measured):
    clock, model = [0], torch.nn.Module()
    monkeypatch.setattr(first_blocks, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    for name, costs in {"long": [50] + [2] * 9, "short": [3, 4]}.items():
        model.add_module(name, torch.nn.ModuleList(torch.nn.Dropout() for _ in costs))
        for block, cost in zip(getattr(model, name), costs, strict=True):
            block.cost = cost
    with first_blocks.first_blocks(model, ["long", "short"], count, torch.device("cpu")) as left_out:
        for block in chain(model.long, model.short):
            clock[0] += block.cost
    assert (clock[0], clock[0] + left_out(), len(model.long)) == (measured, 68 + 7, 10)


@pytest.mark.parametrize(("name", "forwards"), [("wan2.1-14b", 2), ("hunyuan", 1)])
def test_denoising_time_weights_the_two_forwards_by_the_schedule(name, forwards):
    preset = tiny_preset(name)
    result = measure_model(preset, ["exact", "int8-compiled", "fast-fp8"], torch.device("cpu"), torch.bfloat16, print)
    stock, exact = result.runs
    assert (result.dense_steps, exact.backend, list(result.skipped)) == (12, "reference", ["int8-compiled", "fast-fp8"])
    assert stock.denoising_s == pytest.approx(forwards * 50 * stock.dense_s)
    assert exact.denoising_s == pytest.approx(forwards * (12 * exact.dense_s + 38 * exact.sparse_s))
    assert exact.speedup == stock.denoising_s / exact.denoising_s


def test_the_quality_settings_are_timed_in_a_sparse_forward(monkeypatch):
    sizes = {"num_layers": 2, "num_attention_heads": 1, "attention_head_dim": 16, **TINY["wan2.1-14b"]}
    preset = PRESETS["wan2.1-14b"]
    small = replace(preset, config={**preset.config, **sizes}, height=128, width=256, frames=33)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quality_time.py"))
    forward, shapes = BACKENDS["reference"].forward, []
    monkeypatch.setattr(BACKENDS["reference"], "forward", lambda *call: shapes.append(call[1].shape) or forward(*call))
    times = example["milliseconds"](example["forward_calls"](small, "reference"), seconds=1e-4)
    assert list(times) == ["plain", "far field", "measure"] and min(times.values()) > 0
    assert set(shapes) == {(1, 9 * 128, 1, 16), (1, 256, 1, 16)}  # the whole call, and the sample that measures it


def test_a_model_without_inputs_is_refused_by_name():
    with pytest.raises(InputError, match=r"mochi; choose from .*wan2\.1"):
        measure_model(PRESETS["mochi"], [], torch.device("cpu"), torch.float32, print)


def test_doctor_accounts_for_every_backend(capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    verdicts = dict(line.split(maxsplit=1) for line in text.splitlines() if line.startswith("  "))
    assert list(verdicts) == list(BACKENDS)
    assert verdicts["reference"].startswith("ok")
    assert all(verdict.startswith(("ok", "unavailable: ")) for verdict in verdicts.values())
    assert torch.__version__ in text


def test_doctor_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(BACKENDS["reference"], "forward", lambda plan, q, *_: (q * torch.nan, None))
    assert main(["doctor"]) == 1
    assert "reference   FAILED: error nan against float32" in capsys.readouterr().out


def test_doctor_notices_an_error_of_one_percent(capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    forward = BACKENDS["reference"].forward

    def slightly_wrong(*arguments):
        out, lse = forward(*arguments)
        return out * 1.01, lse

    monkeypatch.setattr(BACKENDS["reference"], "forward", slightly_wrong)
    assert main(["doctor"]) == 1
    assert "reference   FAILED: error 1.0e-02" in capsys.readouterr().out


def test_doctor_notices_a_tolerance_that_does_not_hold(capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    forward = BACKENDS["reference"].forward

    def wrong_in_that_check(plan, q, *rest, **more):  # the others have another length
        return forward(plan, q * (0.3 if q.shape[1] == 2048 else 1), *rest, **more)

    monkeypatch.setattr(BACKENDS["reference"], "forward", wrong_in_that_check)
    assert main(["doctor"]) == 1
    assert "reference   FAILED: it does not hold a tolerance" in capsys.readouterr().out


@INTERPRETER_NOISE
def test_doctor_notices_wrong_adaptive_attention(monkeypatch):
    backend, problem = BACKENDS["triton"], Problem(DEVICE, torch.float16, 128)
    if reason := backend.why_not(problem):
        pytest.skip(reason)
    q, k, v = torch.randn(3, 1, 600, 1, 128, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.float16)
    assert adaptive_agrees(backend, q, k, v, 0.01)
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda plan, q, *rest, **more: forward(plan, q * 1.1, *rest, **more))
    assert not adaptive_agrees(backend, q, k, v, 0.01)

"""`estimate` follows the runtime's schedule, and its arithmetic agrees with what `bench` has measured."""

import json
from dataclasses import replace

import pytest
import torch

from radial_attn import InputError, Runtime
from radial_attn.backends import BACKENDS
from radial_attn.benchmark.estimate import measured
from radial_attn.benchmark.estimate.calculated import CalculatedCosts
from radial_attn.benchmark.estimate.schedule import estimate
from radial_attn.benchmark.estimate.workload import Workload
from radial_attn.cli import main
from radial_attn.families import PRESETS
from radial_attn.masks.adaptive.usual import usual_densities
from radial_attn.runtime import Settings
from tests.benchmark.presets import tiny_preset

CPU = torch.device("cpu")


@pytest.fixture
def run(tmp_path):
    def results(flags):
        assert main(["estimate", "--no-gpu", *flags.split(), "--json", str(tmp_path / "estimate.json")]) == 0
        return {row["setting"]: row for row in json.loads((tmp_path / "estimate.json").read_text())["results"]}

    return results


@pytest.mark.parametrize(
    ("model", "stock", "patched"),  # seconds from docs/performance.md
    [
        ("hunyuan --size 768x1280x117", 1451, {"": 536, "--compile": 452}),
        ("wan2.1-14b --size 768x1280x69", 1019, {"": 628, "--compile": 529}),
    ],
)
def test_the_calculation_lands_near_what_bench_measured(run, model, stock, patched):
    for flags, seconds in patched.items():
        rows = run(f"--model {model} --pattern radial {flags}")
        assert [row["seconds"] for row in rows.values()] == pytest.approx([stock, seconds], rel=0.06)


@pytest.mark.parametrize(
    ("model", "measured"),  # seconds that `bench` measured: stock, then each pair of densities, and the last with fp8
    [("hunyuan", [1568, 485, 332, 274, 228]), ("wan2.1-14b", [1222, 622, 491, 441, 336])],
)
def test_so_does_that_of_adaptive_attention(run, model, measured):
    flags = f"--model {model} --compile --pattern adaptive --dense-steps 0.2 --density"
    densities = "0.3", "0.15 --warmup-density 0.5", "0.1 --warmup-density 0.3", "0.1 --warmup-density 0.3 --fp8-linears"
    runs = [run(f"{flags} {own}") for own in densities]
    calculated = [runs[0]["stock"], *(rows["adaptive"] for rows in runs)]
    assert [row["seconds"] for row in calculated] == pytest.approx(measured, rel=0.07)


@pytest.mark.parametrize(
    ("model", "measured"),  # milliseconds for the mean block on an H200, without its self-attention
    [("wan2.1-14b", {None: 98.1, "int8": 47.8, "fp8": 45.8}), ("hunyuan", {None: 70.5, "int8": 31.4})],
)
def test_so_does_that_of_eager_blocks_in_8_bits(model, measured):
    costs = CalculatedCosts(Workload.of(PRESETS[model]))
    assert {linears: 1e3 * costs.rest(False, linears) for linears in measured} == pytest.approx(measured, rel=0.07)


def test_int8_linears_save_time_and_weights(run):
    plain, rounded = (run(f"--model wan2.1-1.3b --quality fast {flag}") for flag in ("", "--int8-linears"))
    assert rounded["fast"]["seconds"] < plain["fast"]["seconds"]
    assert rounded["stock"]["seconds"] == plain["stock"]["seconds"]
    assert rounded["fast"]["memory_gib"]["weights"] < plain["fast"]["memory_gib"]["weights"]


def test_with_no_setting_it_shows_the_preset_and_every_level(run, capsys):
    rows = run("--model wan2.2-a14b --steps 4 --guidance 1")
    assert list(rows) == ["stock", "radial", "best", "balanced", "fast"]
    assert 1 < rows["best"]["speedup"] < rows["balanced"]["speedup"] < rows["fast"]["speedup"]
    text = capsys.readouterr().out
    assert f"{rows['fast']['speedup']:.2f}x" in text and "calculated for an H200" in text
    assert run("--model wan2.2-a14b --steps 8")["stock"]["seconds"] == pytest.approx(4 * rows["stock"]["seconds"])


def test_a_tolerance_gets_a_range_which_a_ceiling_clips(run, capsys):
    usual, flags = usual_densities(0.02, 75_600), "--model wan2.1-14b --tolerance 0.02"
    stock, row = run(flags).values()
    slow, quick = row["speedup_range"]
    assert [row["density"], *row["density_range"]] == [usual.mean, usual.low, usual.high]
    assert slow < row["speedup"] < quick and stock["speedup_range"] is None
    text = capsys.readouterr().out
    assert f"{slow:.2f}x to {quick:.2f}x" in text and "V-JEPA 2" in text
    capped = run(f"{flags} --density {usual.mean}")["tolerance 0.02"]
    assert capped["density_range"] == [usual.low, usual.mean] and slow < capped["speedup_range"][0] < row["speedup"]


def test_auto_counts_on_int8_where_the_tolerance_has_room(run):
    auto, hopper = (run(f"--model hunyuan --backend {backend}") for backend in ("auto", "hopper"))
    assert auto["balanced"]["seconds"] < hopper["balanced"]["seconds"] and auto["best"] == hopper["best"]


def test_a_clip_that_is_too_short_gains_nothing_and_says_why(run, capsys):
    assert run("--model wan2.1-1.3b --size 480x832x5 --quality fast")["fast"]["speedup"] == pytest.approx(1)
    assert "too small to gain" in capsys.readouterr().out


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_has_an_estimate(name):
    work = Workload.of(PRESETS[name])
    stock, fast = estimate(work, CalculatedCosts(work), {"fast": Settings(quality="fast")})
    assert stock.attention_seconds < stock.seconds and (fast.speedup > 1 or fast.note)


class CountedCosts:
    """A second for a dense call, so that seconds count FLOPs."""

    device = CPU
    dense_backend = "native"

    def backend(self, name):
        return BACKENDS["reference"]

    def has_int8(self, problem):
        return False

    def rest(self, compiled, linears):
        return 0

    def stock(self):
        return 1

    def dense(self, settings):
        return 1

    def sparse(self, settings, selector):
        return selector.density if settings.tolerance is None else settings.density


@pytest.mark.parametrize(
    "settings",
    [
        {"pattern": "radial"},
        {"pattern": "radial", "dense_steps": 1.0},
        {"pattern": "adaptive", "warmup_density": 0.3, "dense_steps": 0.2, "dense_layers": 2, "dense_last_steps": 1},
        {"pattern": "adaptive", "warmup_density": 0.95, "dense_steps": 1},  # `auto` runs this warm-up dense
        {"quality": "fast", "density": 0.0625, "warmup_density": 0.125},  # noise takes all that a ceiling allows
        {"pattern": "adaptive", "warmup_density": 0.4, "dense_steps": 2},
    ],
)
@pytest.mark.filterwarnings("ignore:radial_attn")
def test_it_counts_the_calls_that_the_runtime_makes(settings):
    work = Workload.of(replace(tiny_preset("wan2.1-14b", steps=4), width=64))
    runtime, x = Runtime("wan2.1-14b", **settings), torch.randn(1, work.grid.tokens, 1, 16)
    for step in range(4):
        runtime.set_step(step, 4)
        for layer in work.depths:
            runtime.attention(x, x, x, layer=layer, grid=work.grid)
    _, row = estimate(work, CountedCosts(), {"given": Settings(**settings)})
    assert 1 / row.speedup == pytest.approx(1 - runtime.report().saved_share, abs=1e-6)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_auto_keeps_a_dense_backend_that_is_faster(backend):
    costs, work = CountedCosts(), Workload.of(replace(tiny_preset("wan2.1-14b", steps=4), width=64))
    costs.dense_backend, costs.sparse = "sage", lambda settings, selector: 1.5
    _, row = estimate(work, costs, {"given": Settings(pattern="adaptive", backend=backend)})
    assert (row.speedup == 1 and "sage is faster" in row.note) if backend == "auto" else row.speedup < 1


@pytest.mark.parametrize("name", ["wan2.1-14b", "hunyuan"])
@torch.no_grad()
def test_timing_takes_a_short_clip_and_few_heads_and_scales_them_up(name, monkeypatch):
    preset = tiny_preset(name)
    work = Workload.of(replace(preset, config={**preset.config, "num_attention_heads": 2}, frames=29))
    monkeypatch.setattr(measured, "_BLOCK_NUMBERS", 2 * 256 * work.width)
    monkeypatch.setattr(measured, "_ATTENTION_NUMBERS", work.grid.tokens * work.head_dim)
    shapes = []

    def clock(calls, device, seconds):
        out = calls["call"]()
        shapes.append((out[0] if isinstance(out, tuple) else out).shape[1:])
        return {"call": 1e3 * (5 if len(shapes[-1]) == 2 else 1)}  # a block takes 5 s, and an attention call 1

    monkeypatch.setattr(measured, "interleaved_medians", clock)
    costs, text = measured.MeasuredCosts(work, CPU, torch.float32, "native", 0.01), preset.text_tokens
    assert costs.rest(False, None) == pytest.approx((5 - 1) * (2048 + text) / (512 + text))
    assert shapes[:2] == [(512 + text, 2, 16), (512, 32)]
    stock, row = estimate(work, costs, {"fast": Settings(quality="fast", backend="reference")})
    assert costs.stock() == 2 and shapes[-1] == (2048 + text, 1, 16) and row.seconds == pytest.approx(stock.seconds)
    with pytest.raises(InputError, match="cannot run the attention backend 'sag'"):
        measured.MeasuredCosts(work, CPU, torch.float32, "sag", 0.01).stock()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wan2.1-14b", "hunyuan"])
def test_timing_fits_in_8_gb(name, capsys):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert main(["estimate", "--model", name, "--quality", "balanced"]) == 0
    assert "timed on" in capsys.readouterr().out and torch.cuda.max_memory_allocated() - before < 7e9


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "give --model"),
        ("--model wan", "unknown preset"),
        ("--model hunyuan --size 481x832x9", "multiples of 16"),
        ("--model hunyuan --guidance nan", "--guidance"),
        ("--model hunyuan --quality good", "quality must be"),
        ("--model hunyuan --dense-steps half", "--dense-steps takes"),
        ("--model hunyuan --int8-linears --fp8-linears", "give one of them"),
        ("--model hunyuan --backend reference", "no measured rate"),
        ("--model hunyuan --dense-backend sage", "where a block is timed"),
    ],
)
def test_bad_flags_get_one_line(flags, cause, capsys):
    assert main(["estimate", "--no-gpu", *flags.split()]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]

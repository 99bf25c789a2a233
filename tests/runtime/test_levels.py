"""`quality=`: the density and the warm-up of each level, and what overrides them."""

import json
import pickle

import pytest
import torch

import radial_attn
from radial_attn import InputError, Runtime, TokenGrid, adaptive_attention
from radial_attn.backends import BACKENDS
from radial_attn.cli import main
from radial_attn.runtime import Settings
from tests import tiny
from tests.adapters.oracle import generate
from tests.runtime.plug_ins import Quantizing

GRID = TokenGrid(16, 512)


def densities(tokens=75_600, **settings):
    sized = Runtime("wan2.1-14b", **settings).settings.at_size(tokens)
    return sized.density, sized.warmup_density


def test_each_level_has_its_densities():
    assert [densities(quality=level) for level in ("fast", "balanced", "best")] == [(0.1, 0.3), (0.15, 0.5), (0.3, 1)]


def test_a_short_video_gets_more_density():
    assert densities(16_384, quality="fast") == (0.2, 0.6)
    assert densities(256, quality="fast") == (1, 1)


@pytest.mark.parametrize(("total", "warmup"), [(4, 1), (8, 2), (50, 10)])
def test_the_warm_up_is_a_fifth_of_the_run(total, warmup):
    assert Runtime("wan2.1-14b", quality="fast").settings.warmup_steps(total) == range(warmup)


def test_a_setting_overrides_its_part():
    assert densities(4096, quality="fast", density=0.05) == (0.05, 1)
    assert densities(quality="fast", density=0.4) == (0.4, 0.4)  # the warm-up is never the sparser
    assert densities(quality="best", warmup_density=0.6) == (0.3, 0.6)
    assert densities(quality="fast", dense_steps=0) == (0.1, None)
    assert Settings(quality="fast", dense_steps=1.0).at_size(75_600).always_dense
    radial, preset = Runtime("wan2.1-14b", quality="fast", pattern="wan").settings, Runtime("wan2.1-14b").settings
    assert (radial.at_size(4096).density, radial.decay_factor, radial.dense_steps) == (None, preset.decay_factor, 0.2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quality": "high"}, "'fast', 'balanced', 'best'"),
        ({"quality": ["fast"]}, "'fast', 'balanced', 'best'"),
        ({"quality": "fast", "far_field": True}, "far_field belongs to the radial mask"),
        ({"quality": "fast", "min_recall": 0.9}, "min_recall belongs to the radial mask"),
    ],
)
def test_what_does_not_fit_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        Runtime(**settings)


def test_a_run_of_four_steps():
    runtime = pickle.loads(pickle.dumps(Runtime(quality="fast", backend="reference")))
    q, k, v = torch.randn(3, 1, GRID.tokens, 1, 16, generator=torch.Generator().manual_seed(0))
    for step, density in enumerate([0.849, 0.283]):
        runtime.set_step(step, 4)
        assert torch.equal(runtime.attention(q, k, v, layer=1, grid=GRID), adaptive_attention(q, k, v, density))
    assert "quality fast" in str(runtime.report())


@pytest.mark.parametrize("quality", ["fast", "best"])
def test_the_warm_up_is_not_quantized(monkeypatch, quality):
    monkeypatch.setattr("radial_attn.backends.BACKENDS", {**BACKENDS, "quantizing": Quantizing()})
    runtime = Runtime(quality=quality, backend="quantizing")
    routes = runtime.routes(TokenGrid(64, 1024), torch.device("cpu"), torch.float32, 16, False, False)
    backends = []
    for step in range(2):
        runtime.set_step(step, 4)
        backends.append(runtime.start_call(routes, "1", 1)[0].backend)
    assert backends == ["reference" if quality == "fast" else "stock", "quantizing"]


@pytest.mark.parametrize(("quantize_dense", "dense"), [(False, "stock"), (True, "quantizing")])
def test_dense_steps_and_layers_are_quantized_only_on_request(monkeypatch, quantize_dense, dense):
    monkeypatch.setitem(BACKENDS, "quantizing", Quantizing())
    runtime = Runtime(backend="quantizing", dense_steps=1, dense_last_steps=1, quantize_dense=quantize_dense)
    routes = runtime.routes(TokenGrid(16, 256), torch.device("cpu"), torch.float32, 16, False, False)
    backends = [[runtime.start_call(routes, "", depth)[0].backend for depth in (0, 1)] for _ in runtime.steps("abc")]
    assert backends == [[dense, dense], [dense, "quantizing"], [dense, dense]]
    assert ("quantize_dense" in runtime.report().to_dict()["settings"]) == quantize_dense


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_quantize_dense_needs_an_8_bit_backend(backend):
    with pytest.raises(InputError, match="name int8 or sage"):
        Runtime(backend=backend, quantize_dense=True)


def test_apply_takes_it():
    pipe = tiny.wan()
    with radial_attn.apply(pipe, quality="fast", density=0.25, backend="reference") as handle:
        generate(pipe, steps=4)
    assert (handle.report().sparse_steps, handle.report().settings.pattern) == (3, "adaptive")


@pytest.mark.parametrize(("more", "pattern"), [([], "adaptive"), (["--pattern", "radial"], "wan")])
def test_the_command_takes_it(tmp_path, more, pattern):
    (tmp_path / "prompts.txt").write_text("a red ball")
    size = ["--height", "64", "--width", "64", "--frames", "5", "--steps", "1", "--backend", "reference"]
    files = ["--prompt-file", str(tmp_path / "prompts.txt"), "-o", str(tmp_path / "videos")]
    assert main(["generate", "--quality", "best", *more, *size, *files]) == 0
    (record,) = (tmp_path / "videos").glob("*.json")
    attention = json.loads(record.read_bytes())["attention"]
    assert (attention["pattern"], attention["dense_steps"]) == (pattern, 0.2)

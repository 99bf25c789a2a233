"""`quality=` and `tolerance=`: what each stands for, what overrides them, and when they are the default."""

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
from tests.adapters.oracle import generate, inputs_for
from tests.runtime.plug_ins import Quantizing


def aims(**settings):
    """The tolerance and the density after the warm-up, and the same in it unless it is dense."""
    own = Runtime("wan2.1-14b", **settings).settings
    return [(one.tolerance, one.density) for one in (own, own.in_warmup()) if one is not None]


def test_each_level_has_its_tolerances():
    assert aims(quality="fast") == [(0.045, None), (0.045 / 4, None)]
    assert aims(quality="balanced") == aims() == aims(tolerance=0.03) == [(0.03, None), (0.03 / 4, None)]
    assert aims(quality="best") == [(0.012, None)]


@pytest.mark.parametrize(("total", "warmup"), [(4, 1), (8, 2), (50, 10)])
def test_the_warm_up_is_a_fifth_of_the_run(total, warmup):
    assert Runtime("wan2.1-14b", quality="fast").settings.warmup_steps(total) == range(warmup)


def test_a_setting_overrides_its_part():
    assert aims(quality="fast", tolerance=0.08) == [(0.08, None), (0.02, None)]
    assert aims(quality="fast", tolerance=0) == [(0, None)]
    assert aims(tolerance=0.08, density=0.1, warmup_density=0.4) == [(0.08, 0.1), (0.02, 0.4)]
    assert aims(quality="best", warmup_density=0.6) == [(0.012, None), (0.003, 0.6)]
    assert aims(warmup_density=1) == aims(dense_steps=0) == [(0.03, None)]
    assert aims(pattern="adaptive") == [(None, 0.15)]
    assert aims(pattern="adaptive", density=0.2, warmup_density=0.4) == [(None, 0.2), (None, 0.4)]
    assert Settings(quality="fast", dense_steps=1.0).always_dense
    radial = Runtime("wan2.1-14b", quality="fast", pattern="wan").settings
    assert (radial.tolerance, radial.density, radial.decay_factor, radial.dense_steps) == (None, None, 0.2, 0.2)


@pytest.mark.parametrize(
    "settings",
    [
        {"pattern": "radial"},
        {"density": 0.3},
        {"decay_factor": 0.5},
        {"block_size": 64},
        {"far_field": True},
        {"min_recall": 0.9},
        {"backend": "sage"},
    ],
)
def test_a_fixed_masks_setting_gets_the_presets_mask(settings):
    own = Runtime("hunyuan", **settings).settings
    assert own == Runtime("hunyuan", **{**settings, "pattern": "hunyuan"}).settings
    assert (own.quality, own.tolerance, own.dense_steps) == (None, None, 0.24)


@pytest.mark.parametrize(("gradients", "causal"), [(True, None), (False, 512)])
def test_what_only_a_fixed_mask_can_do_brings_it_in_for_good_unless_a_method_is_named(gradients, causal):
    x = torch.randn(1, 2048, 1, 8, generator=torch.Generator().manual_seed(0))
    q, plain, grid = x.clone().requires_grad_(gradients), TokenGrid(16, 128), TokenGrid(16, 128, causal=causal)
    settings = {"preset": "hunyuan", "backend": "reference", "dense_steps": 0}
    runtime, radial = pickle.loads(pickle.dumps(Runtime(**settings))), Runtime(pattern="radial", **settings)
    runtime.attention(x, x, x, layer=0, grid=plain)
    assert runtime.report().method == "adaptive" and runtime.layout is None
    for queries, own in ((q, grid), (x, plain)):
        assert torch.equal(*(one.attention(queries, x, x, layer=0, grid=own) for one in (runtime, radial)))
    assert runtime.report() == radial.report() and runtime.layout == radial.layout
    for named in ({"quality": "balanced"}, {"tolerance": 0.03}):
        with pytest.raises(InputError, match=r"has no gradients|does not support causal chunks"):
            Runtime(**named, **settings).attention(q, x, x, layer=0, grid=grid)


def test_apply_takes_the_radial_mask_only_for_a_forward_that_needs_gradients():
    model = tiny.wan_transformer().requires_grad_(False)
    inputs, settings = {**inputs_for(model), "return_dict": False}, {"backend": "reference", "dense_steps": 0}
    with radial_attn.apply(model, pattern="radial", **settings):
        (want,) = model(**inputs)
    handle = radial_attn.apply(model, **settings)
    model(**inputs)
    assert handle.report().settings.quality == "balanced"
    inputs["encoder_hidden_states"].requires_grad_()
    (got,) = model(**inputs)
    assert handle.report().method == "radial" and got.requires_grad
    torch.testing.assert_close(got, want)


def test_a_level_in_an_earlier_releases_pickle_runs_its_tolerance():
    state = Runtime(quality="fast").__getstate__()
    del state["fallback"]
    settings = {name: value for name, value in state["settings"].items() if name != "tolerance"}
    (old := Runtime.__new__(Runtime)).__setstate__({**state, "version": 2, "settings": settings})
    assert old.settings == Runtime(quality="fast").settings


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quality": "high"}, "'fast', 'balanced', 'best'"),
        ({"quality": ["fast"]}, "'fast', 'balanced', 'best'"),
        ({"quality": "fast", "far_field": True}, "far_field belongs to the radial mask"),
        ({"quality": "fast", "min_recall": 0.9}, "min_recall belongs to the radial mask"),
        ({"tolerance": 0.03, "decay_factor": 0.5}, "decay_factor belongs to the radial mask, and tolerance"),
        ({"tolerance": 0.03, "pattern": "radial"}, "tolerance does not apply to the pattern 'radial'"),
        *(({"tolerance": bad}, "tolerance is a relative error") for bad in (-0.1, float("nan"), "0.03", True)),
    ],
)
def test_what_does_not_fit_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        Runtime(**settings)


def test_a_run_of_four_steps():
    runtime = pickle.loads(pickle.dumps(Runtime(quality="fast", backend="reference")))
    grid, generator = TokenGrid(8, 256), torch.Generator().manual_seed(0)
    centres = 2 * torch.randn(16, 16, generator=generator).repeat(128, 1)[None, :, None]
    q, k, v = 0.4 * centres + 0.3 * torch.randn(3, 1, grid.tokens, 1, 16, generator=generator)
    wanted = [adaptive_attention(q, k, v, tolerance=tolerance, grid=grid) for tolerance in (0.045 / 4, 0.045)]
    assert not torch.equal(*wanted)
    for step, want in enumerate(wanted):
        runtime.set_step(step, 4)
        assert torch.equal(runtime.attention(q, k, v, layer=1, grid=grid), want)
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
    settings = {"dense_steps": 1, "dense_last_steps": 1, "quantize_dense": quantize_dense}
    runtime = Runtime(pattern="radial", backend="quantizing", **settings)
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
    assert (handle.report().sparse_steps, handle.report().settings.tolerance) == (4, 0.045)


@pytest.mark.parametrize(("more", "pattern"), [([], "adaptive"), (["--pattern", "radial"], "wan")])
def test_the_command_takes_it(tmp_path, more, pattern):
    (tmp_path / "prompts.txt").write_text("a red ball")
    size = ["--height", "64", "--width", "64", "--frames", "5", "--steps", "1", "--backend", "reference"]
    files = ["--prompt-file", str(tmp_path / "prompts.txt"), "-o", str(tmp_path / "videos")]
    assert main(["generate", "--quality", "best", *more, *size, *files]) == 0
    (record,) = (tmp_path / "videos").glob("*.json")
    attention = json.loads(record.read_bytes())["attention"]
    assert (attention["pattern"], attention["dense_steps"]) == (pattern, 0.2)

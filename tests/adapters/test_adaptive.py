"""`pattern="adaptive"` in pipelines and in `Runtime`, its warm-up, and the error that `measure` reports."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import radial_attn
from radial_attn import BackendError, InputError, Runtime, TokenGrid, adaptive_attention
from tests import tiny
from tests.adapters.cases import CASES
from tests.adapters.oracle import ADAPTIVE, adapted, assert_same, distance, forward, generate, inputs_for, untimed
from tests.runtime.plug_ins import BestBlocks

GRID = TokenGrid(8, 128)


def noise(seed=0):
    return torch.randn(3, 1, GRID.tokens, 2, 16, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", CASES)
def test_every_family(name):
    build, arguments, _ = CASES[name]
    pipe = build()
    with radial_attn.apply(pipe, **ADAPTIVE) as handle:
        got = generate(pipe, **arguments)
    report = handle.report()
    assert report.sparse_calls == report.calls > 0 and 0.2 < report.density < 0.65
    with adapted(report.grid):
        assert_same(got, generate(pipe, **arguments), 2e-5)


def test_compiled_blocks_with_a_warm_up_and_measuring(graphs):
    pipe, settings = tiny.wan(), {**ADAPTIVE, "dense_steps": 1, "warmup_density": 0.5, "measure": True}
    with radial_attn.apply(pipe, **settings) as eager:
        want = generate(pipe, steps=3)
    handle = radial_attn.apply(pipe, compile=True, **settings)
    assert_same(generate(pipe, steps=3), want)
    assert (graphs.frame_count, dict(counters["graph_break"])) == (2, {})
    assert untimed(handle) == untimed(eager)


def test_the_warm_up_runs_at_its_own_density():
    runtime = Runtime(**{**ADAPTIVE, "dense_steps": 1, "dense_last_steps": 1}, warmup_density=0.5)
    for step, density in enumerate([0.5, 0.25, 0.25, 1]):
        runtime.set_step(step, 4)
        got = runtime.attention(*noise(), layer=0, grid=GRID)
        torch.testing.assert_close(got, adaptive_attention(*noise(), density))
    report = runtime.report()
    assert (report.sparse_steps, report.density, report.saved_share) == (3, pytest.approx(1 / 3), 0.5)
    assert pickle.loads(pickle.dumps(runtime)).settings == runtime.settings


def test_the_density_has_a_default_whatever_the_preset():
    settings = Runtime("hunyuan", pattern="adaptive").settings
    assert (settings.density, settings.decay_factor) == (0.15, None)
    assert Runtime("hunyuan", pattern="radial").settings.pattern == "hunyuan"


@pytest.mark.parametrize(
    "settings",
    [
        {"pattern": "adaptive", "density": 0.25},
        {"pattern": "wan", "block_size": 64},
        {"pattern": "wan", "block_size": 64, "far_field": True},
        {"pattern": "wan", "block_size": 64, "min_recall": 0.5},
        {"pattern": BestBlocks()},
    ],
    ids=["adaptive", "radial", "far field", "budget", "device layout"],
)
def test_the_reported_error_is_each_layers_own_against_dense(settings):
    runtime, errors = Runtime(**settings, measure=True, backend="reference", dense_steps=0, dense_layers=0), {}
    for step in range(2):
        runtime.set_step(step, 2)
        for layer in range(2):
            q, k, v = noise(step)
            v = v + layer / 4  # which any mask gets right
            dense = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
            errors[layer, step] = distance(runtime.attention(q, k, v, layer=layer, grid=GRID), dense)
    report = runtime.report()
    assert report.error.layers == ["0", "1"] and errors[0, 0] > 2 * errors[1, 0]
    for layer in range(2):
        assert report.error.mean[layer] == pytest.approx((errors[layer, 0] + errors[layer, 1]) / 2, rel=0.1)
        assert report.error.highest[layer] > report.error.mean[layer]
    assert 0.2 < min(map(min, report.recall.mean)) < 0.9
    assert report.to_dict()["error"]["mean"] == report.error.mean and report.error.summary() in str(report)


def test_measuring_changes_nothing_and_is_off_by_default():
    model = tiny.hunyuan_transformer()
    with radial_attn.apply(model, **ADAPTIVE) as plain:
        want = forward(model, text=(3, 20))
    with radial_attn.apply(model, measure=True, **ADAPTIVE) as measured:
        assert torch.equal(forward(model, text=(3, 20)), want)
    assert plain.report().recall is None and len(measured.report().recall.layers) == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"decay_factor": 0.5, "density": None}, "decay_factor"),
        ({"min_recall": 0.9, "density": None}, "min_recall"),
        ({"far_field": True}, "far_field does not apply"),
        ({"block_size": 64}, "block_size=64 does not apply"),
        ({"warmup_density": 0.5}, "dense_steps, which are 0"),
        ({"warmup_density": 2, "dense_steps": 1}, "warmup_density"),
        ({"warmup_density": 0.5, "dense_steps": 1, "pattern": "wan"}, "warmup_density does not apply"),
        ({"backend": "sage"}, "'sage'.*adaptive"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused_by_name(settings, cause):
    with pytest.raises((InputError, BackendError), match=cause):
        Runtime(**{**ADAPTIVE, **settings})


def test_gradients_are_refused_under_a_tolerance():
    model = tiny.wan_transformer()
    radial_attn.apply(model, **ADAPTIVE, tolerance=0.03)
    with pytest.raises(InputError, match=r"^tolerance has no gradients; replace it by the pattern 'adaptive'"):
        model(**inputs_for(model))

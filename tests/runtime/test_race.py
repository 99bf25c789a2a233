"""`auto` against the dense attention that the user has set. The clock is scripted, but for the last test's."""

from unittest import mock

import pytest
import torch

import radial_attn
from radial_attn import Runtime, TokenGrid
from radial_attn.masks.adaptive.mask import AdaptiveSelector
from radial_attn.masks.adaptive.usual import usual_densities
from radial_attn.runtime import race
from radial_attn.runtime.race import HostAttention
from tests import tiny
from tests.adapters.oracle import forward

GRID, CPU = TokenGrid(24, 128), torch.device("cpu")
ADAPTIVE = {"pattern": "adaptive", "density": 0.2, "warmup_density": 0.4, "dense_steps": 1}


@pytest.fixture
def clock(monkeypatch):
    """Takes the milliseconds of the host's call, the sparse one and the warm-up's. Each call is really made."""

    def script(*times):
        left = list(times)
        monkeypatch.setattr(race, "can_time_on", lambda device: True)
        monkeypatch.setattr(race, "least_time", lambda call, device: (call(), left.pop(0))[1])
        return left

    return script


def routes_of(runtime, attend=lambda q, k, v: v, gradients=False):
    return runtime.routes(GRID, CPU, torch.float32, 32, gradients, False, HostAttention("sage", 2, attend))


@pytest.mark.parametrize("warmup_time", [9, 11])
def test_a_warm_up_that_loses_runs_dense_and_each_size_is_timed_once(clock, warmup_time):
    left, runtime, state = clock(10, 5, warmup_time), Runtime(**ADAPTIVE), torch.get_rng_state()
    routes = routes_of(runtime)
    assert routes.sparse.is_sparse and (routes.warmup is None) == (warmup_time > 10)
    assert routes_of(runtime) is routes and not left and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("settings", [ADAPTIVE, {"decay_factor": 0.1}, {"min_recall": 0.9, "block_size": 64}])
def test_sparse_calls_that_lose_run_dense_and_say_why(clock, settings):
    clock(10, 12)
    runtime = Runtime(**settings)
    with pytest.warns(UserWarning, match="ran dense because sage is faster here .* 1.20 times as long. Name a backend"):
        routes = routes_of(runtime)
    runtime.set_step(3, 4)
    assert runtime.start_call(routes, "5", 5)[0].selector is None


def test_a_tolerance_is_timed_at_its_usual_density_and_runs_with_no_ceiling(clock, monkeypatch):
    clock(10, 5, 9)
    densities, attend = [], AdaptiveSelector.attend

    def noting(selector, call):
        attended = attend(selector, call)
        densities.append(float(attended.density))
        return attended

    monkeypatch.setattr(AdaptiveSelector, "attend", noting)
    routes = routes_of(Runtime(tolerance=0.1))
    usual = [usual_densities(tolerance, GRID.tokens).mean for tolerance in (0.1, 0.025)]
    assert len(densities) == 2 and all(ran <= most + 0.01 < 1 for ran, most in zip(densities, usual, strict=True))
    assert (routes.sparse.settings.density, routes.warmup.settings.density) == (None, None)


def test_auto_runs_dense_where_the_method_says_that_it_gains_nothing(monkeypatch):
    monkeypatch.setattr(AdaptiveSelector, "why_no_gain", lambda *_: "it is too short")
    with pytest.warns(UserWarning, match="ran dense because it is too short"):
        assert not routes_of(Runtime()).sparse.is_sparse
    assert routes_of(Runtime(backend="reference")).sparse.is_sparse


@pytest.mark.parametrize("backend, gradients", [("reference", False), ("auto", True)])
def test_a_named_backend_and_training_are_not_timed(clock, backend, gradients):
    left = clock(10, 12)
    assert routes_of(Runtime(backend=backend, density=0.5), gradients=gradients).sparse.is_sparse and len(left) == 2


def test_a_host_that_cannot_make_the_call_does_not_win(clock):
    clock(10, 12)
    assert routes_of(Runtime(**ADAPTIVE), mock.Mock(side_effect=ValueError("no masks"))).sparse.is_sparse


@pytest.mark.parametrize("build", [tiny.wan_transformer, tiny.hunyuan_transformer])
def test_the_backend_that_was_set_in_diffusers_is_the_one_to_beat(clock, build, monkeypatch):
    monkeypatch.setattr("radial_attn.backends.reference.Reference.why_no_gain", lambda *_: None)
    left, model = clock(10, 12), build()
    model.set_attention_backend("_native_math")
    try:
        want = forward(model)
        handle = radial_attn.apply(model, dense_steps=0, block_size=64)
        with pytest.warns(UserWarning, match="your attention backend _native_math is faster"):
            assert torch.equal(forward(model), want)
        assert not left and not handle.report().sparse_calls
    finally:
        model.set_attention_backend("native")  # some releases also make it the default of all models


@pytest.mark.gpu
def test_it_runs_on_the_gpu_s_own_clock(monkeypatch):
    times, least_time = [], race.least_time
    monkeypatch.setattr(race, "least_time", lambda *call: times.append(least_time(*call)) or times[-1])
    host, device = HostAttention("a copy", 4, lambda q, k, v: v.clone()), torch.device("cuda", 0)
    runtime = Runtime(**ADAPTIVE)
    runtime.warn = mock.Mock()
    routes = runtime.routes(TokenGrid(21, 1560), device, torch.bfloat16, 128, False, False, host)
    assert min(times) > 0 and bool(routes.no_gain) == runtime.warn.called == (times[1] >= times[0])

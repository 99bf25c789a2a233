"""The choice among the portable kernel's builds, and each of those builds against float64."""

from unittest import mock

import pytest
import torch

from radial_attn.backends import tuning
from radial_attn.kernels.configs import PORTABLE, Build
from tests.contract import INTERPRETER_NOISE, available, lengths, scattered, subjects

pytest.importorskip("triton")
BUILDS = PORTABLE[0].builds
EVERY_BUILD = sorted({build for config in PORTABLE.values() for build in config.builds + config.int8_builds})


def test_the_fastest_is_timed_once_and_again_under_other_conditions(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert tuning.fastest(BUILDS, "RTX 4090", lambda build: build != BUILDS[1]) == BUILDS[1]
    assert tuning.fastest(BUILDS, "RTX 4090", mock.Mock(side_effect=AssertionError)) == BUILDS[1]
    assert tuning.fastest(BUILDS, "RTX 3090", lambda build: build != BUILDS[0]) == BUILDS[0]
    assert tuning.fastest(BUILDS[::-1], "RTX 3090", lambda build: build != BUILDS[1]) == BUILDS[1]


@pytest.fixture(params=subjects("triton", "portable-int8", float32=()))
def portable(request, monkeypatch):
    monkeypatch.setattr("radial_attn.backends.portable.arch_of", lambda device: 89)
    return available(request, monkeypatch)


@INTERPRETER_NOISE
@pytest.mark.parametrize("build", EVERY_BUILD, ids=lambda build: "-".join(map(str, build)))
def test_every_build_is_right_at_a_ragged_end(portable, build, monkeypatch):
    monkeypatch.setattr("radial_attn.backends.portable.build_for", lambda *_: build)
    portable.check(*portable.inputs(300, heads=1, dim=128, batch=2), scattered(300), kv_lengths=lengths(7, 280))


@INTERPRETER_NOISE
def test_a_long_call_takes_a_build_that_agrees_with_the_first(portable, tmp_path, monkeypatch):
    """The second build is the fastest here, but its turns do not divide a tile, so it misses keys."""
    builds, layout = (Build(4, 2, 64), Build(4, 2, 32, turn=24), Build(4, 2, 32)), scattered(128, block=64)
    times = {builds[0]: 3, builds[1]: 1, builds[2]: 2}
    monkeypatch.setitem(PORTABLE, 0, PORTABLE[0]._replace(builds=builds, int8_builds=builds))
    changes = {"_TOKENS": 128, "_HEADS": 1, "_chosen": {}, "can_time_on": lambda device: True}
    for name, value in (changes | {"least_time": lambda call, *_, **__: times[call.args[-1]]}).items():
        monkeypatch.setattr(tuning, name, value)
    monkeypatch.setattr(tuning._Trial, "conditions", lambda trial: str(tmp_path))
    portable.check(*portable.inputs(128, heads=1, dim=32), layout)
    assert list(tuning._chosen.values()) == [builds[2]]


@pytest.mark.gpu
def test_the_first_long_call_chooses_and_a_new_process_would_not(portable, monkeypatch):
    monkeypatch.setattr(tuning, "_chosen", {})
    inputs, layout = portable.inputs(8200, heads=1, dim=128), scattered(8200)
    first = portable.check(*inputs, layout)
    assert len(tuning._chosen) == 1
    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setattr(tuning._Trial, "time_of", mock.Mock(side_effect=AssertionError))
    assert torch.equal(portable.run(*inputs, layout), first)

"""The choice among the portable kernel's builds, and each of those builds against float64."""

from unittest import mock

import pytest
import torch

from radial_attn.backends import tuning
from radial_attn.kernels.configs import GLUON_BUILD, PORTABLE, Build
from tests.contract import INTERPRETER_NOISE, available, lengths, scattered, subjects

pytest.importorskip("triton")
BUILDS = PORTABLE[0].builds
# The Gluon builds, and the plain one in 8 bits, are subjects of the contract suite.
EVERY_BUILD = sorted({build for config in PORTABLE.values() for build in config.builds} - {GLUON_BUILD})
IN_16_BITS = pytest.mark.parametrize("portable", subjects("triton", float32=()), indirect=True)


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
@IN_16_BITS
@pytest.mark.parametrize("build", EVERY_BUILD, ids=lambda build: "-".join(map(str, build)))
def test_every_build_is_right_at_a_ragged_end(portable, build, monkeypatch):
    monkeypatch.setattr("radial_attn.backends.portable.build_for", lambda *_: build)
    portable.check(*portable.inputs(300, heads=1, dim=128, batch=2), scattered(300), kv_lengths=lengths(7, 280))


@pytest.fixture
def choose(portable, tmp_path, monkeypatch):
    """Makes a call that counts as long, with builds that take the given times, and returns the one that was chosen."""

    def chosen(times, dim=32):
        builds = tuple(times)
        monkeypatch.setitem(PORTABLE, 0, PORTABLE[0]._replace(builds=builds, int8_builds=builds))
        changes = {"_TOKENS": 128, "_HEADS": 1, "_chosen": {}, "can_time_on": lambda device: True}
        for name, value in (changes | {"least_time": lambda call, *_, **__: times[call.args[-1]]}).items():
            monkeypatch.setattr(tuning, name, value)
        monkeypatch.setattr(tuning._Trial, "conditions", lambda trial, builds: str(tmp_path))
        portable.check(*portable.inputs(128, heads=1, dim=dim), scattered(128, block=64))
        (build,) = tuning._chosen.values()
        return build

    return chosen


@INTERPRETER_NOISE
@IN_16_BITS
@pytest.mark.parametrize(
    ("broken", "reason"),
    [(Build(4, 2, 32, turn=24), "gives a wrong result"), (Build(4, 2, 24), "does not compile")],
    ids=["its turns do not divide a tile", "its step is no power of two"],
)
def test_a_broken_build_is_passed_over_with_a_warning(choose, broken, reason):
    with pytest.warns(UserWarning, match=reason):
        assert choose({Build(4, 2, 64): 3, broken: 1, Build(4, 2, 32): 2}) == Build(4, 2, 32)


@INTERPRETER_NOISE
@pytest.mark.filterwarnings("error:radial_attn passes over")
@pytest.mark.parametrize(("dim", "triton"), [(32, "3.6.0"), (64, "3.5.1")])
def test_the_gluon_build_is_not_tried_where_it_cannot_run(choose, dim, triton, monkeypatch):
    monkeypatch.setattr("triton.__version__", triton)
    assert choose({Build(4, 2, 64): 2, GLUON_BUILD: 1}, dim) == Build(4, 2, 64)


@INTERPRETER_NOISE
def test_a_triton_that_cannot_load_the_gluon_build_runs_another(choose, tmp_path, monkeypatch):
    (tmp_path / "of_another_gluon.py").write_text("from triton import renamed")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tuning, "_GLUON", "of_another_gluon")
    monkeypatch.setattr("triton.__version__", "4.0.0")
    with pytest.warns(UserWarning, match="cannot import name 'renamed'"):
        assert choose({Build(4, 2, 64): 2, GLUON_BUILD: 1}, dim=64) == Build(4, 2, 64)


@pytest.mark.gpu
def test_the_gluon_build_is_chosen_where_it_is_the_fastest(choose):
    pytest.importorskip("triton", minversion="3.6")
    assert choose({Build(4, 2, 64): 2, GLUON_BUILD: 1}, dim=64) == GLUON_BUILD


@pytest.mark.gpu
def test_the_first_long_call_chooses_and_a_new_process_would_not(portable, monkeypatch):
    monkeypatch.setattr(tuning, "_chosen", {})
    inputs, layout = portable.inputs(8200, heads=1, dim=128), scattered(8200)
    first = portable.check(*inputs, layout)
    assert len(tuning._chosen) == 1
    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setattr(tuning._Trial, "time_of", mock.Mock(side_effect=AssertionError))
    assert torch.equal(portable.run(*inputs, layout), first)

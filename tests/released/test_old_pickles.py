"""Pickles that name moved classes load whole. `freeze_f7a5772.py` and `freeze_results.py` made these files."""

import gzip
import io
import json
import pickle
import sys
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest
import torch

import radial_attn
from radial_attn.families import FAMILIES
from radial_attn.old_pickles import MOVED
from tests.adapters.oracle import assert_same, distance
from tests.released.freeze_f7a5772 import BUILDERS, one_rank, own_grid, sample

DATA = Path(__file__).parents[1] / "data"
MODELS = [*(f"f7a5772/{build.__name__}.pt.gz" for build in BUILDERS), "d786f8c/sharded.pt.gz"]


def load(name):
    path = DATA / name
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return torch.load(io.BytesIO(data), weights_only=False) if ".pt" in path.suffixes else pickle.loads(data)


def test_a_fixture_names_each_moved_name(monkeypatch):
    spies = {}
    for old in MOVED:
        module = sys.modules[f"radial_attn.{old}"]
        monkeypatch.setattr(module, "__getattr__", spies.setdefault(old, mock.Mock(wraps=module.__getattr__)))
    for path in DATA.rglob("*"):
        if {".pt", ".pickle"} & set(path.suffixes):
            load(path)
    named = {(old, *call.args) for old, spy in spies.items() for call in spy.call_args_list}
    assert not {(old, name) for old, names in MOVED.items() for name in names} - named


def test_no_old_module_hides_a_present_one():
    paths = [Path(radial_attn.__file__).parent.joinpath(*old.split(".")) for old in MOVED]
    assert not [path for path in paths if path.with_suffix(".py").exists() or (path / "__init__.py").exists()]


@pytest.mark.parametrize("name", MODELS)
def test_a_patched_model_runs_as_it_did_and_can_be_saved_again_and_unpatched(name):
    saved = load(name)
    patched, want = saved["patched"], saved["output"]
    again = pickle.dumps(patched)
    assert b"old_pickles" not in again
    with one_rank():
        assert_same(sample(patched), want, 1e-5)
        assert_same(sample(pickle.loads(again)), want, 1e-5)

    radial_attn.apply(patched).remove()
    assert distance(sample(patched), want) > 1e-4
    assert b"radial_attn" not in pickle.dumps(patched)


def test_a_users_family_is_kept_although_it_has_the_name_of_a_built_in_one():
    assert own_grid.__name__.encode() in pickle.dumps(load("f7a5772/own_family.pt.gz")["patched"])


def test_the_report_and_layout_of_f7a5772_hold_what_they_held():
    saved = load("f7a5772/values.pickle")
    report, now = saved["report"], saved["report"].to_dict()
    for name, then in saved["record"].items():
        if isinstance(then, dict):
            assert then.items() <= now[name].items(), name
        elif name != "version":
            assert then == now[name], name
    assert report.recall.summary() in str(report)
    assert saved["layout"] == radial_attn.radial_layout(13, 88, 0, "wan", 0.2, 64)


def test_the_results_of_d786f8c_hold_what_they_held():
    saved = load("d786f8c/results.pickle.gz")
    video, batch, comparison, training = (saved[name] for name in ("video", "batch", "comparison", "training"))
    assert video.frames.shape == (5, 32, 32, 3) and video.sound.rate == 8000
    assert video.seconds.total == video.total_seconds
    assert len(batch.made) == 1 and training.steps == 2
    assert comparison.trials[0].scores.psnr == comparison.scores.psnr
    for result in (video, comparison, training):
        assert repr(result) and str(result.report) and json.dumps(result.report.to_dict())
    q = torch.randn(1, 256, 1, 8)
    assert radial_attn.sparse_attention(q, q, q, saved["device_layout"]).shape == q.shape


def test_the_families_of_d786f8c_find_their_functions():
    families = load("d786f8c/results.pickle.gz")["families"]
    assert "WanTransformer3DModel" in families
    for name, family in families.items():
        assert all(hasattr(preset, field.name) for preset in family.presets for field in fields(preset))
        assert (family.grid, family.loading) == (FAMILIES[name].grid, FAMILIES[name].loading)

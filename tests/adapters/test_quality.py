"""`far_field`, `measure`, `min_recall` and calibrations, on tiny real models."""

import contextlib
import copy
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file

import radial_attn
from radial_attn import BackendError, InputError
from radial_attn.masks import fixed
from radial_attn.masks.radial import budget
from radial_attn.masks.radial.calibration import Calibration
from tests import tiny
from tests.adapters.cases import CASES
from tests.adapters.oracle import SPARSE, assert_same, distance, forward, generate, inputs_for, layout

pytestmark = pytest.mark.filterwarnings("ignore:radial_attn. min_recall")
SAVED = Path(__file__).parents[1] / "data" / "calibration_v1.safetensors"


def uneven(**config):
    """A Wan transformer whose first head looks at itself and its neighbours, while the second looks everywhere."""
    model = tiny.wan_transformer(**config)
    with torch.no_grad():
        for attention in (block.attn1 for block in model.blocks):
            attention.to_k.load_state_dict(attention.to_q.state_dict())
            attention.norm_q.weight.view(2, -1)[0] = 8
            attention.norm_q.weight.view(2, -1)[1] = 0.1
    return model


@contextlib.contextmanager
def true_recalls():
    """Each sparse call's recall by head, over every query, worked out from the mask that the call really ran."""
    found = []

    def watching(attention):
        def watched(q, k, v, masks, kv_lengths, scale, backend, far_field, choice=None, **options):
            kept = masks.to_token_mask() if choice is None else masks.to_token_mask()[choice]
            weights = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * scale).softmax(-1)
            found.append((weights * kept).sum(-1).mean(-1).amin(0))
            chosen = {} if choice is None else {"choice": choice}
            return attention(q, k, v, masks, kv_lengths, scale, backend, far_field=far_field, **chosen, **options)

        return watched

    with (
        mock.patch.object(fixed, "sparse_attention", watching(fixed.sparse_attention)),
        mock.patch.object(budget, "refined_attention", watching(budget.refined_attention)),
    ):
        yield found


def test_the_far_field_is_that_of_sparse_attention_and_nearer_to_dense():
    model, stock = tiny.wan_transformer(), F.scaled_dot_product_attention
    dense = forward(model)

    def attention(query, key, value, **options):
        if query.shape != key.shape:
            return stock(query, key, value, **options)
        inputs = (t.transpose(1, 2) for t in (query, key, value))
        return radial_attn.sparse_attention(*inputs, layout(), far_field=True).transpose(1, 2)

    with mock.patch.object(F, "scaled_dot_product_attention", attention):
        want = forward(model)
    with radial_attn.apply(model, **SPARSE):
        plain = forward(model)
    handle = radial_attn.apply(model, far_field=True, **SPARSE)
    assert_same(forward(model), want)
    assert distance(want, dense) < distance(plain, dense) / 1.5
    assert "with the far field" in str(handle.report())


def test_measuring_changes_nothing_and_finds_each_heads_recall(tmp_path):
    model, settings = uneven(num_layers=3), {**SPARSE, "dense_layers": 1}
    with radial_attn.apply(model, **settings) as handle:
        want = forward(model)
    assert handle.report().recall is None and 0 < handle.report().attention_share < 1  # with its dense layer
    handle = radial_attn.apply(model, measure=True, **settings)
    with true_recalls() as true:
        assert torch.equal(forward(model), want)
    report = handle.report()
    assert report.recall.layers == ["blocks.1.attn1", "blocks.2.attn1"]
    torch.testing.assert_close(torch.tensor(report.recall.mean), torch.stack(true), atol=0.03, rtol=0)
    assert report.recall.density == [[layout().density] * 2] * 2
    assert re.search(r"blocks\.2\.attn1  0\.6\d\d #{12,14}\.{6,8}  head 1 has 0\.3", str(report))
    assert json.loads(json.dumps(report.to_dict()))["recall"] == report.to_dict()["recall"]
    report.recall.draw(tmp_path / "map.png")
    assert Image.open(tmp_path / "map.png").width > 300
    with pytest.raises(InputError, match=r"end the name with \.png"):
        report.recall.draw(tmp_path / "map.jpg")


@pytest.mark.parametrize("budget", [0.5, 0.8])
def test_a_budget_is_met_on_all_queries_with_tight_masks_for_local_heads(budget):
    model, preset = uneven(), layout(frames=7, frame=256)
    handle = radial_attn.apply(model, min_recall=budget, **SPARSE)
    with true_recalls() as true:
        forward(model, frames=7, rows=16, columns=16)
    report = handle.report()
    assert len(true) == 2 and torch.stack(true).min() > budget - 0.03
    densities = torch.tensor(report.recall.density)
    assert densities[:, 0].max() < preset.density and densities[:, 1].min() > budget - 0.01
    assert report.density == pytest.approx(float(densities.mean()))
    assert report.saved_share == pytest.approx(1 - report.density)
    assert f"{min(map(min, report.recall.lowest)):.3f}" in str(report)


@pytest.mark.parametrize("name", ["wan-experts", "wan-vace", "hunyuan", "hunyuan15", "mochi", "cogvideox", "ltx"])
@pytest.mark.slow
def test_every_family_takes_a_budget_the_far_field_and_a_calibration(name, tmp_path):
    build, arguments, _ = CASES[name]
    pipe, settings = build(), {**SPARSE, "dense_steps": 1, "far_field": True}
    dense = generate(pipe, **arguments)
    with radial_attn.apply(pipe, min_recall=1.0, **settings) as handle:
        with pytest.warns(UserWarning, match="keeps nearly every block"):
            assert_same(generate(pipe, **arguments), dense)
        handle.save_calibration(tmp_path / "saved")
    with radial_attn.apply(pipe, min_recall=0.5, **settings):
        live = generate(pipe, **arguments)
    with radial_attn.apply(pipe, min_recall=0.5, calibration=tmp_path / "saved", measure=True, **settings) as handle:
        assert_same(generate(pipe, **arguments), live)
    report = handle.report()
    assert not torch.equal(live, dense) and report.density < 0.9 and min(map(min, report.recall.lowest)) > 0.47
    assert any(layer.startswith("transformer_2.") for layer in report.recall.layers) == (name == "wan-experts")


def test_a_calibration_repeats_its_run_without_measuring_and_serves_one_with_no_warm_up(tmp_path):
    pipe, file, run = tiny.wan(), tmp_path / "saved", {"guidance_scale": 1.0, "steps": 4}
    pipe.transformer = uneven()
    schedule = {**SPARSE, "dense_steps": 2, "dense_layers": 1, "min_recall": 0.6}
    with radial_attn.apply(pipe, **schedule) as live:
        want = generate(pipe, **run)
    live.save_calibration(file)
    with radial_attn.apply(pipe, calibration=file, **schedule) as handle:
        assert torch.equal(generate(pipe, **run), want)
    assert handle.report().recall is None and handle.report().density == live.report().density
    with radial_attn.apply(pipe, calibration=file, min_recall=0.6, **SPARSE), true_recalls() as true:
        generate(pipe, steps=2, seed=7, prompt="a dog")
    assert len(true) == 8 and torch.stack(true).min() > 0.57


def test_a_calibration_follows_the_nearest_measured_step():
    table = torch.tensor([0.1, torch.nan, torch.nan, 0.4, 0.5, 0.05]).view(6, 1, 1)
    calibration = Calibration(13, 88, 64, (), {"layer": table})
    assert [calibration.recall_at("layer", step, 3).item() for step in range(3)] == pytest.approx([0.1, 0.4, 0.5])
    assert calibration.recall_at("layer", None, 0).item() == pytest.approx(0.05)


def test_format_1_still_loads():
    model = uneven()
    with radial_attn.apply(model, min_recall=0.6, calibration=SAVED, **SPARSE), true_recalls() as true:
        forward(model)
    assert 0.57 < torch.stack(true).min() < 0.9


def test_a_calibration_that_does_not_fit_is_refused(tmp_path):
    model = tiny.wan_transformer()

    def refused(cause, file, target=model):
        with pytest.raises(InputError, match=cause):
            radial_attn.apply(target, min_recall=0.9, calibration=file, **SPARSE)
        assert not hasattr(target, "_radial_attn_patch")

    refused("another model", SAVED, tiny.wan_transformer(num_attention_heads=3))
    refused("no measurement of blocks.2.attn1", SAVED, tiny.wan_transformer(num_layers=3))
    refused("cannot read the calibration", tmp_path / "absent")
    (tmp_path / "cut").write_bytes(SAVED.read_bytes()[:-9])
    refused("cannot read the calibration", tmp_path / "cut")
    layout().save(tmp_path / "layout")
    refused("is not a calibration", tmp_path / "layout")
    for cause, record in [("upgrade", {"version": 2}), ("is damaged", {"version": 1, "patterns": [{"sink": 3}]})]:
        save_file({}, tmp_path / "odd", {"radial_attn": json.dumps(record)})
        refused(cause, tmp_path / "odd")

    radial_attn.apply(model, min_recall=0.9, calibration=shutil.copy(SAVED, tmp_path / "gone"), **SPARSE)
    (tmp_path / "gone").unlink()
    assert forward(model).isfinite().all()
    with pytest.raises(InputError, match="for 13 frames of 88 tokens in blocks of 64, not 9 of 88"):
        forward(model, frames=9)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"min_recall": 0}, "above 0"),
        ({"min_recall": 90}, "at most 1"),
        ({"min_recall": float("nan")}, "finite"),
        ({"min_recall": 0.9, "decay_factor": 0.5}, "leave out decay_factor"),
        ({"min_recall": 0.9, "density": 0.5}, "leave out decay_factor and density"),
        ({"min_recall": 0.9, "calibration": {}}, "must be the path"),
        ({"calibration": SAVED}, "give min_recall too"),
        ({"measure": 1}, "True or False"),
        ({"far_field": "yes"}, "True or False"),
        ({"far_field": True, "backend": "sage"}, "does not take far_field"),
        ({"min_recall": 0.9, "backend": "flashinfer"}, "does not take min_recall"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(BackendError if "backend" in settings else InputError, match=cause):
        radial_attn.apply(tiny.wan_transformer(), **settings)


def test_there_is_no_calibration_without_a_budget_and_a_run(tmp_path):
    model = tiny.wan_transformer()
    unused, measuring = radial_attn.apply(model, min_recall=0.9), radial_attn.apply(model, measure=True, **SPARSE)
    forward(model)
    for handle in (unused, measuring):
        with pytest.raises(InputError, match="nothing was measured"):
            handle.save_calibration(tmp_path / "saved")


def test_only_measuring_goes_with_gradients():
    model = tiny.wan_transformer()
    model.enable_gradient_checkpointing()
    for setting, value in [("far_field", True), ("min_recall", 0.9)]:
        radial_attn.apply(model, **{setting: value}, **SPARSE)
        with pytest.raises(InputError, match=f"{setting} has no gradients"):
            model(**inputs_for(model))
    gradients = []
    for measure in (False, True):
        handle = radial_attn.apply(model, measure=measure, **SPARSE)
        loss = model(**inputs_for(model)).sample.square().mean()
        gradients += torch.autograd.grad(loss, model.blocks[0].attn1.to_q.weight)
    assert torch.equal(*gradients) and len(handle.report().recall.layers) == 2


def test_a_new_size_starts_a_new_map_and_a_copy_measures_by_itself():
    model = uneven()
    handle = radial_attn.apply(model, measure=True, **SPARSE)
    forward(model)
    forward(twin := copy.deepcopy(model), frames=5)
    assert handle.report().recall.density[0][0] == layout().density
    forward(model, frames=9)
    assert handle.report().recall.density[0][0] == layout(frames=9).density
    assert twin._radial_attn_patch.runtime.report().grid.frames == 5


def test_scores_that_are_not_finite_run_dense_and_are_reported():
    model = tiny.wan_transformer()
    with torch.no_grad():
        model.blocks[1].attn1.to_q.bias[0] = torch.nan
    handle = radial_attn.apply(model, min_recall=0.5, measure=True, **SPARSE)
    with pytest.warns(UserWarning, match="not finite"):
        assert forward(model).isnan().all()
    assert handle.report().recall.layers == ["blocks.0.attn1"] and "not finite" in str(handle.report())

"""The node's side of its contract with ComfyUI, against a stand-in."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

import radial_attn
from radial_attn import InputError, TokenGrid
from radial_attn.adapters.comfyui import NODE_CLASS_MAPPINGS
from radial_attn.adapters.comfyui.schedule import PLACES, Schedule
from tests.comfyui import stand_in
from tests.comfyui.sampling import FRAME, FRAMES, RADIAL, SHAPE, VIDEO, Node, patched
from tests.comfyui.server import ROOT
from tests.comfyui.stand_in import HEADS, Patcher, attention, sigmas


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    return stand_in.install(monkeypatch)


def under_mask(model, grid):
    ends = {"text_first": grid.text_first, "leading_tokens": grid.leading_tokens}
    blocks = radial_attn.radial_layout(grid.frames, FRAME, grid.text_tokens, "hunyuan", **ends).to_dense()
    block = torch.arange(grid.tokens) // 128
    assert not blocks.all()
    return attention(*model.qkv.flatten(3), HEADS, blocks[block][:, block])


def sparse_forwards(forwards):
    """The first layer is always dense, and both layers get the same tensors."""
    return [not torch.equal(first, second) for first, second in forwards]


@pytest.mark.parametrize(
    ("kind", "conditions", "grid"),
    [
        ("WanModel", {}, TokenGrid(FRAMES, FRAME)),
        ("WanModel", {"reference_latent": torch.zeros(1, 4, 16, 32)}, TokenGrid(FRAMES, FRAME, leading_tokens=FRAME)),
        ("WanModel_S2V", {"reference_latent": torch.zeros(1, 4, 1, 16, 32)}, TokenGrid(FRAMES, FRAME, 200)),
        ("SCAILWanModel", {"reference_latent": torch.zeros(1, 4, 2, 16, 32)}, TokenGrid(FRAMES, FRAME, 9, False, 256)),
        ("HunyuanVideo", {}, TokenGrid(FRAMES, FRAME, 24, text_first=True)),
        ("LTXVModel", {"keyframe_idxs": torch.zeros(1, 3, FRAME, 2)}, TokenGrid(FRAMES - 1, FRAME, FRAME // 4)),
        ("MiniMaxH3Model", {"latent_shapes": [SHAPE, (1, 32, 2, 20)]}, TokenGrid(FRAMES, FRAME, 64, text_first=True)),
    ],
)
def test_it_finds_the_video_among_the_tokens(kind, conditions, grid):
    model = Patcher(kind, grid.tokens, batch=2)
    shape = (1, 1, 99) if "latent_shapes" in conditions else SHAPE
    warmup, later = patched(model, **RADIAL).sample(shape, sigmas(2), **conditions)
    assert all(torch.equal(out, attention(*model.qkv.flatten(3), HEADS)) for out in (*warmup, later[0]))
    torch.testing.assert_close(later[1], under_mask(model, grid))


def test_heads_first_and_a_scale():
    model = Patcher("Kandinsky5", VIDEO, skip_reshape=True, skip_output_reshape=True, scale=0.5)
    out = patched(model, density=0.25, backend="reference").sample(SHAPE, sigmas(2))[1][1]
    torch.testing.assert_close(out, radial_attn.adaptive_attention(*model.qkv, 0.25, scale=0.5).transpose(1, 2))


def test_quality_alone_runs_adaptive_attention_and_the_sampler_shows_the_report(seen, caplog):
    with caplog.at_level("INFO"):
        patched(Patcher("WanModel", 3 * VIDEO), "fast").sample((1, 4, 3 * FRAMES, 16, 32), sigmas(2))
    [(text, node, client)] = seen.shown
    assert (node, client, caplog.messages) == ("7", "client", [text])
    assert text.startswith("Adaptive attention on Wan: 2 of 4 calls")
    assert "adaptive, quality fast" in text
    assert "2 calls ran dense in the first layers (dense_layers=1)" in text
    patched(Patcher("WanModel", VIDEO), "best", backend="reference").sample(SHAPE, sigmas(2))
    assert "1 call ran dense in the warm-up (dense_steps=0.2)" in seen.shown[1][0]


def test_chained_samplers_share_one_schedule(seen):
    model, levels = patched(Patcher("WanModel", VIDEO), dense_last_steps=0.2, **RADIAL), sigmas(5)
    assert sparse_forwards(model.sample(SHAPE, levels[:3])) == [False, True]
    assert sparse_forwards(model.sample(SHAPE, levels[2:])) == [True, True, False]
    assert "1 call ran dense in the last steps" in seen.shown[1][0]
    assert "2 of 3 sparse" in seen.shown[1][0]


def test_forwards_within_a_step_belong_to_it(seen):
    levels = sigmas(3)
    asked = [levels[0], 0.01 * levels[0] + 0.99 * levels[1], levels[1], levels[1], levels[0]]
    forwards = patched(Patcher("WanModel", VIDEO), **RADIAL).sample(SHAPE, levels, asked)
    assert sparse_forwards(forwards) == [False, False, True, True, False]
    assert "2 of 10 calls" in seen.shown[0][0]
    assert "1 of 2 sparse" in seen.shown[0][0]


def test_rounding_moves_no_step_into_the_warm_up():
    for steps in range(1, 101):
        levels = sigmas(steps)[:-1].tolist()
        schedule = Schedule(levels, stand_in.percent_to_sigma)
        assert [schedule.place(sigma) < PLACES / 5 for sigma in levels] == [5 * i < steps for i in range(steps)]


def test_the_given_model_is_unchanged_and_a_second_node_replaces_the_first(seen):
    model = Patcher("WanModel", VIDEO)
    first = patched(model, **RADIAL)
    second = patched(first, dense_steps=0, **RADIAL)
    assert (model.wrappers, model.options) == ({}, {})
    for each, expected in ((second, [True, True]), (first, [False, True]), (model, [False, False])):
        assert sparse_forwards(each.sample(SHAPE, sigmas(2))) == expected
    assert len(seen.shown) == 2


def test_another_nodes_attention_gets_every_other_call_with_its_keywords(seen):
    model, calls = patched(Patcher("WanModel", VIDEO, unknown=3), **RADIAL), []

    def other(func, q, k, v, **keywords):
        calls.append((q.shape[1] == k.shape[1] == VIDEO, keywords.get("unknown"), seen.is_paused))
        return func(q, k, v, **keywords)

    model.options["optimized_attention_override"] = other
    assert sparse_forwards(model.sample(SHAPE, sigmas(2))) == [False, True]
    assert sorted(calls, key=str) == 8 * [(False, None, False)] + 3 * [(True, 3, False)]


@pytest.mark.parametrize("is_boolean", [False, True])
def test_padding_before_the_video_has_no_effect(is_boolean):
    visible = (torch.arange(24 + VIDEO) < 10) | (torch.arange(24 + VIDEO) >= 24)
    mask = visible if is_boolean else (visible.float() - 1) * torch.finfo().max
    model = Patcher("HunyuanVideo", 24 + VIDEO, batch=2, skip_reshape=True, mask=mask[None, None])
    out = patched(model, density=0.25, backend="reference").sample(SHAPE, sigmas(2))[1][1]
    expected = radial_attn.adaptive_attention(*model.qkv[:, :, visible], 0.25, leading=10)
    torch.testing.assert_close(out[:, visible], expected.flatten(2))


@pytest.mark.parametrize(
    "mask",
    [
        torch.zeros(1, 1, VIDEO + 8).index_fill(2, torch.tensor(VIDEO), -0.7),
        torch.zeros(1, 1, VIDEO + 8).index_fill(2, torch.tensor(0), -torch.inf),
        torch.ones(VIDEO + 8, VIDEO + 8).tril().bool(),
    ],
    ids=["weights", "hides the video", "causal"],
)
def test_any_other_mask_runs_dense_and_says_so(mask, seen):
    forwards = patched(Patcher("LTXVModel", VIDEO + 8, mask=mask), **RADIAL).sample(SHAPE, sigmas(2))
    assert sparse_forwards(forwards) == [False, False]
    assert "4 calls ran dense because the model weights or masks its attention" in seen.shown[0][0]


@pytest.mark.filterwarnings("ignore:radial_attn")
@pytest.mark.parametrize(
    ("shape", "tokens", "reason"),
    [
        (SHAPE, VIDEO, "the clip is too small to gain"),
        ((1, 4, 1, 8, 12), 24, "4 calls ran dense because the video has no more tokens than its conditioning"),
        ((1, 4, 64, 64), VIDEO, "4 calls ran dense because the latent is a picture"),
    ],
)
def test_what_cannot_gain_runs_dense_and_says_so(shape, tokens, reason, seen):
    assert not any(sparse_forwards(patched(Patcher("Kandinsky5", tokens)).sample(shape, sigmas(2))))
    assert "0 of 4 calls ran sparse" in seen.shown[0][0]
    assert reason in seen.shown[0][0]


def test_calls_that_another_node_takes_are_reported(seen):
    model = patched(Patcher("WanModel", VIDEO), **RADIAL)
    model.layers = 0
    model.sample(SHAPE, sigmas(2))
    assert "4 calls never reached this node" in seen.shown[0][0]


def test_measure_reports_the_error(seen):
    patched(Patcher("WanModel", VIDEO), measure=True, **RADIAL).sample(SHAPE, sigmas(2))
    assert re.search(r"error +.*\d", seen.shown[0][0])


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("Flux", {}, "tokens of Flux; bypass the node"),
        ("WanModel", {"decay_factor": 0.5}, "decay_factor does not apply"),
        ("WanModel", {"dense_steps": 1}, "cover the whole denoising"),
        ("WanModel", {"pattern": "wan", "warmup_density": 0.5}, "warmup_density does not apply"),
        ("WanModel", {"pattern": "wan", "tolerance": 0.03}, "tolerance does not apply"),
        ("WanModel", {"tolerance": False}, "tolerance is a relative error"),
    ],
)
def test_the_node_refuses_before_any_sampling(kind, settings, message):
    with pytest.raises(InputError, match=message):
        patched(Patcher(kind, 8), **settings)


def test_the_example_workflow_holds_the_defaults_in_order():
    workflow = json.loads((ROOT / "example_workflows" / "radial_attention_wan2.1.json").read_bytes())
    [values] = (node["widgets_values"] for node in workflow["nodes"] if node["type"] in NODE_CLASS_MAPPINGS)
    inputs = Node.INPUT_TYPES()
    defaults = [options["default"] for _, options in (inputs["required"]["quality"], *inputs["optional"].values())]
    assert values == defaults[: len(values)]


def test_a_saved_workflow_keeps_its_density_and_a_tolerance_makes_that_a_ceiling(seen):
    saved = ["adaptive", 0.25, 0, 0.2, 0, 1, 0, False, "reference", False]  # from before the node had a tolerance
    for values in (saved, [*saved, 0.05]):
        inputs = dict(zip(Node.INPUT_TYPES()["optional"], values, strict=False))
        patched(Patcher("WanModel", VIDEO), **inputs).sample(SHAPE, sigmas(2))
    assert "tolerance" not in seen.shown[0][0].partition("verdict")[0] and "1 of 2 sparse" in seen.shown[0][0]
    assert "tolerance 0.05" in seen.shown[1][0] and "the ceiling density=0.25 bound" in seen.shown[1][0]


def test_the_registry_gets_the_packages_version_and_installs_nothing():
    assert f'\nversion = "{radial_attn.__version__}"' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    assert not {"requirements.txt", "install.py"} & {path.name for path in ROOT.iterdir()}


LOAD = """
import os, runpy, sys, torch
sys.modules.update(dict.fromkeys("accelerate diffusers einops filelock peft safetensors transformers triton".split()))
root = os.path.dirname(sys.argv[1])
count = sys.path.count(root)
assert "RadialAttention" in runpy.run_path(sys.argv[1])["NODE_CLASS_MAPPINGS"] and sys.path.count(root) == count
print(sys.modules["radial_attn"].__file__)
sys.modules["radial_attn"] = torch
runpy.run_path(sys.argv[1])
"""


def test_the_root_loads_the_package_beside_it_with_torch_alone_and_refuses_another(tmp_path):
    command = [sys.executable, "-c", LOAD, ROOT / "__init__.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.strip() == str(ROOT / "radial_attn" / "__init__.py"), done.stderr
    assert "another custom node has loaded a package named radial_attn" in done.stderr


@pytest.mark.slow
def test_python_beside_a_clone_named_like_the_package_gets_the_package(tmp_path):
    (clone := tmp_path / "radial_attn").mkdir()
    shutil.copy(ROOT / "__init__.py", clone)
    shutil.copytree(ROOT / "radial_attn", clone / "radial_attn")
    code = "import radial_attn; print(radial_attn.Runtime.__module__, radial_attn.__file__)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.strip() == f"radial_attn.runtime.runtime {clone / 'radial_attn' / '__init__.py'}", done.stderr

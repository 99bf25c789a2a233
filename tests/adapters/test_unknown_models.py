"""Every video transformer of the installed diffusers against the table in docs/models.md, and models with no family."""

import copy
import inspect
import re
from pathlib import Path

import diffusers
import pytest
import torch
from torch._dynamo.utils import counters

import radial_attn
from radial_attn import InputError, TokenGrid
from radial_attn.families import FAMILIES
from radial_attn.families.refusals import REFUSALS
from tests import tiny
from tests.adapters.cases import CASES, Homemade
from tests.adapters.newer_cases import NEWER_CASES
from tests.adapters.oracle import (
    ADAPTIVE,
    FRAMES,
    SPARSE,
    adapted,
    assert_same,
    distance,
    forward,
    generate,
    layout,
    masked,
    untimed,
)
from tests.adapters.unknown_cases import (
    SEARCHED,
    SMALL,
    VIDEO,
    build,
    given,
    noise,
)
from tests.tiny import WIDTH

pytestmark = pytest.mark.filterwarnings("ignore:radial_attn.*is not built in")
PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
# By class: the model's name, its patterns, its presets and the rest of its row.
TABLE = {
    row[1].strip("`"): (row[0], *row[2:])
    for line in PAGE.splitlines()
    if len(row := [cell.strip() for cell in line.split("|")[1:-1]]) == 5 and row[1].startswith("`")
}
INSTALLED = [name for name in dir(diffusers) if re.search(r"Transformer(3D|Temporal)Model$|OmniTransformer$", name)]


@torch.no_grad()
def output(model, inputs):
    return model(**inputs, return_dict=False)[0]


def test_the_table_has_every_video_transformer_of_diffusers():
    assert sorted(TABLE) == sorted(INSTALLED) == sorted([*FAMILIES, *SEARCHED, *REFUSALS])


def test_the_table_names_each_familys_presets():
    for name, family in FAMILIES.items():
        _, patterns, presets, _ = TABLE[name]
        assert (patterns, re.findall("`(.*?)`", presets)) == ("both", [preset.name for preset in family.presets])


@pytest.mark.slow
def test_every_family_has_a_pipeline_under_test():
    builders = {name.split("-i2v")[0]: case[0] for name, case in {**CASES, **NEWER_CASES}.items()}
    assert {type(build().transformer).__name__ for build in builders.values()} == set(FAMILIES)


@pytest.mark.parametrize("name", SEARCHED)
def test_adaptive_attention_finds_the_self_attention_and_says_so(name):
    config, inputs, others, paths = SEARCHED[name]
    model, grid = build(name, config), TokenGrid(1, VIDEO - others, others, leading_tokens=others)
    dense = output(model, inputs)
    with adapted(grid):
        want = output(model, inputs)
    with pytest.raises(InputError, match="With adaptive attention, which is the default"):
        radial_attn.apply(model, pattern="radial")
    said = f"{name} is not built in, and its self-attention was found in 2 layers at {paths}"
    with radial_attn.apply(model, **ADAPTIVE) as handle, pytest.warns(UserWarning, match=re.escape(said)):
        assert_same(output(model, inputs), want, min(2e-5, distance(dense, want) / 30))
    report = handle.report()
    assert (report.sparse_calls, report.calls, report.notes, TABLE[name][1]) == (2, 2, (said,), "adaptive")
    assert (report.grid.video_start, report.grid.video_end) == (others, VIDEO)
    assert torch.equal(output(model, inputs), dense)


@pytest.mark.parametrize("name", REFUSALS)
def test_the_others_are_refused_with_the_reason_in_the_table(name):
    model, (_, patterns, _, reason) = torch.nn.Module.__new__(getattr(diffusers, name)), TABLE[name]
    torch.nn.Module.__init__(model)
    assert patterns == "refused"
    for settings in ({}, {"quality": "balanced"}):
        with pytest.raises(InputError, match=re.escape(f": {reason[0].lower()}{reason[1:]};")):
            radial_attn.apply(model, **settings)


# For models that take more than a few lines to run, the code that each one's reason rests on.
@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("AnyFlowFARTransformer3DModel", "requires the 'flex' attention backend"),
        ("Cosmos3OmniTransformer", r"q_gen.unsqueeze\(0\),\s+all_k"),
        ("Kandinsky6SRTransformer3DModel", "backend=AttentionBackendName.FLEX"),
        ("SanaWMLTX2RefinerTransformer3DModel", r"key = torch.cat\(\[\*prefix_k_parts, key\]"),
        ("SanaWMTransformer3DModel", r"class SanaWMSoftmaxAttention\(nn.Module\)"),
        ("WanAnimate2Transformer3DModel", "backend=AttentionBackendName.FLEX"),
    ],
)
def test_a_reason_still_holds(name, code):
    assert re.search(code, inspect.getsource(inspect.getmodule(getattr(diffusers, name))))


CAPTIONED = {**SMALL, "cross_attention_dim": 32, "caption_channels": WIDTH}


@pytest.mark.parametrize(
    ("name", "config", "inputs", "cause"),
    [
        (
            "SanaVideoTransformer3DModel",
            {**CAPTIONED, "num_cross_attention_heads": 2, "cross_attention_head_dim": 16},
            given(), "SanaLinearAttnProcessor.* does not call torch's",
        ),
        (
            "LatteTransformer3DModel",
            {**CAPTIONED, "patch_size": 2, "sample_size": 16, "video_length": FRAMES, "norm_type": "ada_norm_single"},
            given(hidden_states=noise(4, FRAMES, 16, 16)), "the video has 832 tokens.* has 64 queries and 64 keys",
        ),
    ],
)  # fmt: skip
def test_the_search_comes_to_the_same_reason(monkeypatch, name, config, inputs, cause):
    monkeypatch.setattr(radial_attn.families, "REFUSALS", {})
    model = build(name, config)
    radial_attn.apply(model, **ADAPTIVE)
    with pytest.raises(InputError, match=f"(?s)was not found: {cause}.*radial_attn.Family"):
        output(model, inputs)


@pytest.fixture
def no_families(monkeypatch):
    monkeypatch.setattr(radial_attn.families, "FAMILIES", {})


@pytest.mark.parametrize(
    "settings", [{"quality": "fast", "density": 0.25}, {**ADAPTIVE, "dense_steps": 1, "dense_layers": 1}]
)
def test_a_pipeline_with_no_family_runs_as_it_does_with_one(request, settings):
    pipe, settings = tiny.wan22(), {"backend": "reference", **settings}
    with radial_attn.apply(pipe, **settings) as known:
        want = generate(pipe, steps=3, guidance_scale=1.0)
    request.getfixturevalue("no_families")
    with radial_attn.apply(pipe, **settings) as searched:
        assert torch.equal(generate(pipe, steps=3, guidance_scale=1.0), want)
    assert untimed(searched).splitlines()[1:-1] == untimed(known).splitlines()[1:]


def test_packed_latents_are_refused_because_they_may_hold_conditioning(no_families):
    pipe = tiny.ltx()
    radial_attn.apply(pipe, **ADAPTIVE)
    with pytest.raises(InputError, match=r"(?s)its first tensor is \[2, 140, 8\].*'transformer_blocks.\*.attn1'"):
        generate(pipe, width=160)


def test_a_model_with_no_config_or_no_processor_is_refused_at_once():
    with pytest.raises(InputError, match=r"(?s)no config with the patch_size.*inputs has video, mask"):
        radial_attn.apply(Homemade(), **ADAPTIVE)
    with pytest.raises(InputError, match=r"no attention module with a diffusers processor.*Runtime"):
        radial_attn.apply(torch.nn.Linear(2, 2), **ADAPTIVE)


def test_the_default_searches_an_unknown_model(no_families):
    model = tiny.wan_transformer()
    handle = radial_attn.apply(model, backend="reference", dense_steps=0)
    with pytest.warns(UserWarning, match="is not built in"):
        forward(model)
    assert handle.report().settings.quality == "balanced" and handle.report().sparse_calls


def test_the_printed_family_runs_once_it_is_filled_in(no_families):
    model = tiny.wan_transformer()
    with masked(layout(decay=1)):
        want = forward(model)
    with pytest.raises(InputError) as caught:
        radial_attn.apply(model, pattern="radial")
    code = str(caught.value).partition(":\n\n")[2].replace("...", "13, 8, 11")
    exec(
        code.replace("apply(pipe,", "apply(pipe, **SPARSE,"),
        {"radial_attn": radial_attn, "pipe": model, "SPARSE": SPARSE},
    )
    assert_same(forward(model), want)


def test_layers_that_attend_over_a_second_video_stay_dense_and_say_so():
    name = "MotifVideoTransformer3DModel"
    model = build(name, {**SEARCHED[name][0], "num_single_layers": 2, "num_decoder_layers": 1})
    handle = radial_attn.apply(model, **ADAPTIVE)
    with pytest.warns(UserWarning, match="as many other tokens as the video"):
        output(model, given())
    assert (handle.report().sparse_calls, handle.report().dense_calls) == (2, 1)


def test_a_copy_searches_too_and_a_lost_processor_is_reported(no_families):
    model = tiny.wan_transformer()
    radial_attn.apply(model, **ADAPTIVE)
    want = forward(model)
    assert torch.equal(forward(copy.deepcopy(model)), want)
    model.blocks[1].attn1.set_processor(tiny.wan_transformer().blocks[1].attn1.processor)
    with pytest.warns(UserWarning, match="bypassed: another tool has put in WanAttnProcessor"):
        forward(model)


@pytest.mark.slow
def test_compiled_blocks_are_searched_and_serve_every_prompt(graphs):
    config, inputs, _, _ = SEARCHED["PAN2Transformer3DModel"]
    model, longer = build("PAN2Transformer3DModel", config), {**inputs, "encoder_hidden_states": noise(40, WIDTH)}
    with radial_attn.apply(model, **ADAPTIVE):
        want = output(model, longer)
    handle = radial_attn.apply(model, compile=True, **ADAPTIVE)
    output(model, inputs)
    assert_same(output(model, longer), want)
    assert (graphs.frame_count, dict(counters["graph_break"]), handle.report().sparse_calls) == (2, {}, 4)

"""`compile=True`, and the user's own torch.compile. A backend that only counts graphs stands in for Inductor."""

import copy

import pytest
import torch
from torch._dynamo.utils import counters

import radial_attn
from tests import tiny
from tests.adapters.cases import CASES
from tests.adapters.features import first_block_cache, group_offload, load_lora, set_up
from tests.adapters.oracle import SPARSE, assert_same, expected, forward, generate, untimed
from tests.runtime.plug_ins import BestBlocks

SCHEDULE = {**SPARSE, "dense_steps": 1, "dense_layers": 1}


@pytest.mark.parametrize(
    ("build", "graph_count"),
    [(lambda: tiny.wan22(num_layers=10), 2), (lambda: tiny.hunyuan(num_layers=3, num_single_layers=3), 4)],
    ids=["wan", "hunyuan"],
)
def test_a_dense_and_a_sparse_graph_serve_every_step_layer_and_prompt(graphs, build, graph_count):
    pipe, size = build(), {"num_frames": 21, "steps": 3}
    dense = generate(pipe, **size)
    with radial_attn.apply(pipe, **SCHEDULE) as eager:
        want = generate(pipe, prompt="a dog on a long road", **size)
    with radial_attn.apply(pipe, compile=True, **SCHEDULE) as handle:
        generate(pipe, **size)
        assert_same(generate(pipe, prompt="a dog on a long road", **size), want)
    assert (graphs.frame_count, dict(counters["graph_break"])) == (graph_count, {})
    assert untimed(handle) == untimed(eager)
    assert all(module._compiled_call_impl is None for module in pipe.transformer.modules())
    assert torch.equal(generate(pipe, **size), dense)


def test_new_sizes_are_compiled_past_the_recompile_limit(graphs):
    model, sizes = tiny.wan_transformer(), [{}, {"frames": 11, "columns": 13}, {"frames": 9}, {"frames": 7}]
    wanted = [expected(model, **size) for size in sizes]
    radial_attn.apply(model, compile=True, **SPARSE)
    with torch._dynamo.config.patch(recompile_limit=1):
        for size, want in zip(sizes, wanted, strict=True):
            assert_same(forward(model, **size), want)
        assert torch._dynamo.config.recompile_limit == 1
    assert graphs.frame_count >= 3
    assert not counters["unimplemented"]


@pytest.mark.parametrize("name", ["hunyuan15", "cogvideox", "ltx", "mochi"])
@pytest.mark.slow
def test_the_other_families_compile(graphs, name):
    build, arguments, _ = CASES[name]
    pipe = build()
    with radial_attn.apply(pipe, **SPARSE) as eager:
        want = generate(pipe, **arguments)
    handle = radial_attn.apply(pipe, compile=True, **SPARSE)
    assert_same(generate(pipe, **arguments), want)
    assert untimed(handle) == untimed(eager)
    assert graphs.frame_count > 0
    assert name == "mochi" or not counters["graph_break"]  # Mochi's own processor reads its mask on the host


@pytest.mark.parametrize("feature", [load_lora, group_offload, first_block_cache])
@pytest.mark.slow
def test_compiled_blocks_beside_other_features(graphs, feature):
    results = []
    for compiled, patch_first in [(False, True), (True, True), (True, False)]:
        pipe = tiny.wan()
        handle = set_up(pipe, feature, patch_first, compile=compiled, **SPARSE)
        results.append((generate(pipe, steps=4, guidance_scale=1.0), handle.report().sparse_calls))
    for latents, sparse_calls in results[1:]:
        assert_same(latents, results[0][0])
        assert sparse_calls == results[0][1]
    assert any("sparse_attention" in graph.code for graph in graphs.graphs)


def test_a_deep_copy_compiles_its_own_weights(graphs):
    model, other = tiny.wan_transformer(), tiny.wan_transformer(seed=1)
    radial_attn.apply(model, compile=True, **SPARSE)
    forward(model)
    clone = copy.deepcopy(model)
    clone.load_state_dict(other.state_dict())
    assert_same(forward(clone), expected(other))
    assert clone.blocks[0]._compiled_call_impl is not None


def whole(pipe):
    pipe.transformer = torch.compile(pipe.transformer, fullgraph=True)


def in_place(pipe):
    pipe.transformer.compile(fullgraph=True)


def regional(pipe):
    pipe.transformer.compile_repeated_blocks(fullgraph=True)


@pytest.mark.parametrize(
    ("build", "compiler", "patch_first"),
    [
        (tiny.wan, whole, True),
        (tiny.hunyuan, whole, False),
        (tiny.wan, in_place, False),
        (tiny.wan, regional, False),
        (tiny.hunyuan, regional, True),
    ],
)
def test_the_users_own_compile_with_fullgraph(graphs, build, compiler, patch_first):
    pipe = build()
    with radial_attn.apply(pipe, **SCHEDULE) as eager:
        want = generate(pipe, steps=3)
    handle = set_up(pipe, compiler, patch_first, **SCHEDULE)
    generate(pipe, prompt="a dog on a long road")
    after_first_run = graphs.frame_count
    assert_same(generate(pipe, steps=3), want)
    assert graphs.frame_count == after_first_run > 0
    assert untimed(handle) == untimed(eager)


def test_a_budget_adds_no_graph_whatever_the_heads_choose(graphs, tmp_path):
    pipe, settings = tiny.wan22(num_layers=3), {**SCHEDULE, "min_recall": 0.5, "far_field": True}
    for more in ({}, {"calibration": tmp_path / "saved"}):
        torch.compiler.reset()
        graphs.clear()
        with radial_attn.apply(pipe, **settings, **more) as eager:
            want = generate(pipe, steps=3, prompt="a dog")
        with radial_attn.apply(pipe, compile=True, **settings, **more) as handle:
            generate(pipe, steps=3)
            assert_same(generate(pipe, steps=3, prompt="a dog"), want)
        assert (graphs.frame_count, dict(counters["graph_break"])) == (2, {})
        assert untimed(handle) == untimed(eager)
        if not more:
            handle.save_calibration(tmp_path / "saved")


def test_a_mask_that_chooses_on_the_device_breaks_no_graph(graphs):
    model, settings = tiny.wan_transformer(), {"pattern": BestBlocks(), **SPARSE}
    dense = forward(model)
    with radial_attn.apply(model, **settings):
        want = forward(model)
    handle = radial_attn.apply(model, compile=True, **settings)
    assert_same(forward(model), want)
    assert (graphs.frame_count, dict(counters["graph_break"])) == (1, {})
    assert handle.report().density == pytest.approx(4 / 18) and not torch.allclose(want, dense)


@pytest.mark.slow
def test_inductor_itself():
    torch.compiler.reset()
    counters.clear()
    model = tiny.wan_transformer()
    want = expected(model)
    radial_attn.apply(model, compile=True, **SPARSE)
    assert_same(forward(model), want)
    assert counters["inductor"] and counters["stats"]["unique_graphs"] == 1

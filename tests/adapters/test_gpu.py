"""The patch on a GPU: each backend, offloading and Inductor, in bfloat16 with the real head size."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager

import radial_attn
from radial_attn.backends import BACKENDS, Problem
from tests import tiny
from tests.adapters import newer_cases as newer
from tests.adapters.features import group_offload, set_up
from tests.adapters.oracle import FRAME, FRAMES, distance, forward, generate, masked

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
MODELS = {"wan": (tiny.wan_transformer, ()), "hunyuan": (tiny.hunyuan_transformer, (24, "hunyuan"))}


def prepared(name, **config):
    """A bfloat16 model, and its float32 dense and masked outputs for `text=(3, 20)`."""
    build, mask = MODELS[name]
    model = build(attention_head_dim=128, **config).to(DEVICE, torch.bfloat16).float()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith(("attn.to_v.weight", "attn1.to_v.weight")):
                weight *= 32  # so that attention, not rounding elsewhere, decides the output
    dense = forward(model, text=(3, 20))
    with masked(radial_attn.radial_layout(FRAMES, FRAME, *mask)):
        sparse = forward(model, text=(3, 20))
    return model.to(torch.bfloat16), dense, sparse


def assert_nearer(got, want, other):
    assert distance(got, want) < min(0.05, distance(other, want) / 3)


def fastest():
    problem = Problem(torch.device(DEVICE), torch.bfloat16, 128)
    return next(name for name, backend in BACKENDS.items() if backend.exact and not backend.why_not(problem))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backend_in_dense_and_sparse_steps(backend, name):
    if reason := BACKENDS[backend].why_not(Problem(torch.device(DEVICE), torch.bfloat16, 128)):
        pytest.skip(reason)
    model, dense, sparse = prepared(name)
    handle = radial_attn.apply(model, pattern="radial", backend=backend, dense_steps=1, dense_layers=0)
    for step, (want, other) in enumerate([(dense, sparse), (sparse, dense)]):
        handle.set_step(step, 2)
        assert_nearer(forward(model, text=(3, 20)), want, other)
    report = handle.report()
    assert (report.backend, report.sparse_calls, report.dense_calls) == (backend, 2, 2)
    if not BACKENDS[backend].exact:
        assert report.dense_backend == "stock" or BACKENDS[report.dense_backend].exact
        handle = radial_attn.apply(model, backend=backend, dense_steps=1.0, quantize_dense=True)
        assert_nearer(forward(model, text=(3, 20)), dense, sparse)
        assert handle.report().dense_backend == backend
    elif BACKENDS[backend].runs_dense_steps:
        assert report.dense_backend == backend
    else:
        assert (report.dense_backend == "stock") == (name == "wan" or backend == "reference")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backend_drives_a_whole_pipeline(backend, name):
    if reason := BACKENDS[backend].why_not(Problem(torch.device(DEVICE), torch.bfloat16, 128)):
        pytest.skip(reason)
    pipe = getattr(tiny, name)(attention_head_dim=128).to(DEVICE)
    pipe.transformer, *_ = prepared(name)
    with masked(radial_attn.radial_layout(FRAMES, FRAME, *MODELS[name][1])):
        sparse = generate(pipe)
    dense = generate(pipe)
    handle = radial_attn.apply(pipe, pattern="radial", backend=backend, dense_steps=0, dense_layers=0)
    assert_nearer(generate(pipe), sparse, dense)
    assert (handle.report().backend, handle.report().sparse_steps) == (backend, 2)


OFFLOADS = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(device=DEVICE),
    "sequential": lambda pipe: pipe.enable_sequential_cpu_offload(device=DEVICE),
    "group": lambda pipe: (pipe.to(DEVICE), pipe.transformer.to("cpu"), group_offload(pipe, DEVICE)),
}


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading(offload, patch_first):
    def build():
        pipe = tiny.wan(attention_head_dim=128)
        pipe.transformer.to(torch.bfloat16)
        return pipe

    settings = {"pattern": "radial", "backend": fastest(), "dense_steps": 1, "dense_layers": 0}
    resident, pipe = build().to(DEVICE), build()
    radial_attn.apply(resident, **settings)
    handle = set_up(pipe, OFFLOADS[offload], patch_first, **settings)
    assert distance(generate(pipe), generate(resident)) < 1e-3
    assert (handle.report().backend, handle.report().sparse_calls) == (fastest(), 4)


@pytest.mark.parametrize(("name", "graphs"), [("wan", 2), ("hunyuan", 4)])
def test_inductor_compiles_the_blocks_once(name, graphs):
    torch.compiler.reset()
    counters.clear()
    model, dense, sparse = prepared(name, num_layers=2, **({"num_single_layers": 2} if name == "hunyuan" else {}))
    handle = radial_attn.apply(model, pattern="radial", backend=fastest(), compile=True, dense_steps=1, dense_layers=0)
    for step, (want, other) in enumerate([(dense, sparse), (sparse, dense), (sparse, dense)]):
        handle.set_step(step, 3)
        assert_nearer(forward(model, text=(3, 20)), want, other)
        forward(model, text=(11, 7), seed=1)
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (graphs, {})
    assert handle.report().sparse_calls == 2 * handle.report().dense_calls


@pytest.mark.parametrize(
    ("name", "mode", "settings"),
    [("wan", "reduce-overhead", {}), ("wan", "max-autotune", {}), ("hunyuan", "reduce-overhead", {"measure": True})],
)
def test_cuda_graphs_through_a_warm_up_guidance_and_a_second_size(name, mode, settings):
    torch.compiler.reset()
    counters.clear()
    pipe = getattr(tiny, name)(attention_head_dim=128).to(DEVICE)
    pipe.transformer, *_ = prepared(name)
    runs = [{"steps": 4}, {"steps": 4, "seed": 1, "prompt": "a dog"}, {"steps": 4, "num_frames": 37}, {"steps": 4}]
    runs = runs if (name, mode) == ("wan", "reduce-overhead") else runs[:2]  # each size compiles anew
    dense = [generate(pipe, **run) for run in runs]
    handle = radial_attn.apply(pipe, pattern="radial", backend=fastest(), dense_steps=1, dense_layers=0, **settings)
    wanted = [generate(pipe, **run) for run in runs]
    calls = handle.report().sparse_calls
    pipe.transformer = torch.compile(pipe.transformer, mode=mode, fullgraph=True, dynamic=False)
    for run, want, other in zip(runs, wanted, dense, strict=True):
        assert_nearer(generate(pipe, **run), want, other)
    assert handle.report().sparse_calls == calls
    assert get_manager(0, create_if_none_exists=False).graph_counter and not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_budget_with_the_far_field(name, compiled):
    model, dense, sparse = prepared(name)
    torch.compiler.reset()
    counters.clear()
    settings = {"min_recall": 0.7, "far_field": True, "dense_steps": 0, "dense_layers": 0, "compile": compiled}
    handle = radial_attn.apply(model, backend=fastest(), **settings)
    assert distance(forward(model, text=(3, 20)), dense) < distance(sparse, dense)
    assert min(map(min, handle.report().recall.lowest)) >= 0.7 and not counters["graph_break"]
    assert bool(counters["stats"]["unique_graphs"]) == compiled


@pytest.mark.parametrize("tolerance", [None, 0.05])
@pytest.mark.parametrize("how", ["blocks", "reduce-overhead"])
def test_the_adaptive_pattern_under_inductor_and_cuda_graphs(how, tolerance):
    torch.compiler.reset()
    counters.clear()
    pipe = tiny.hunyuan(attention_head_dim=128).to(DEVICE)
    pipe.transformer, *_ = prepared("hunyuan")
    settings = {"pattern": "adaptive", "backend": fastest(), "dense_steps": 1, "dense_layers": 0, "warmup_density": 0.5}
    settings |= {"tolerance": tolerance, "density": 0.15}
    with radial_attn.apply(pipe, measure=True, **settings) as eager:
        want = generate(pipe, steps=4)
    handle = radial_attn.apply(pipe, measure=True, compile=how == "blocks", **settings)
    if how != "blocks":
        pipe.transformer = torch.compile(pipe.transformer, mode=how, fullgraph=True, dynamic=False)
    assert distance(generate(pipe, steps=4), want) < 0.05
    assert handle.report().error.mean == pytest.approx(eager.report().error.mean, rel=0.25)
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]
    assert how == "blocks" or get_manager(0, create_if_none_exists=False).graph_counter


@pytest.mark.parametrize("pattern", ["hunyuan", "adaptive"])
@pytest.mark.parametrize("how", ["blocks", "reduce-overhead"])
def test_a_model_whose_prompt_is_not_padded(how, pattern, monkeypatch):
    """With `compile=True`, a new length of prompt compiles neither a graph nor an attention kernel."""
    import triton

    def run(prompt):
        return newer.run(pipe, 3, prompt, **newer.H3)

    torch.compiler.reset()
    counters.clear()
    pipe = newer.minimax_h3(attention_head_dim=128).to(DEVICE)
    pipe.transformer.to(torch.bfloat16)
    settings = {"pattern": pattern, "backend": fastest(), "dense_steps": 1, "dense_layers": 0}
    built, prompts = [], ("a cat", "a dog on a road", "a fox trots through fresh snow")
    with radial_attn.apply(pipe, **settings) as eager:
        wanted = [run(prompts[0])]
        with monkeypatch.context() as patch:
            patch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **kernel: built.append(kernel["repr"]))
            wanted += map(run, prompts[1:])
    assert not built

    handle = radial_attn.apply(pipe, compile=how == "blocks", **settings)
    if how != "blocks":
        pipe.transformer.compile(mode=how)
    graphs = []
    for prompt, want in zip(prompts[:2], wanted, strict=False):
        assert distance(run(prompt), want) < 0.05
        graphs.append(counters["stats"]["unique_graphs"])
    assert handle.report().sparse_calls == eager.report().sparse_calls > 0
    assert graphs[0] and (how != "blocks" or (graphs[0] == graphs[1] and not counters["graph_break"]))

"""`sparse_attention` as a torch operator: its refusals, its caches, and torch's tools."""

import gc
import math
import subprocess
import sys
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from radial_attn import BackendError, BlockLayout, InputError, radial_layout, sparse_attention
from radial_attn.backends import BACKENDS, Feature, Problem, choose_backend
from radial_attn.backends.machine import why_no_import, why_trial_fails
from radial_attn.ops.operators import sparse_attention_op
from tests import oracle

LAYOUT = radial_layout(10, 128, 20, "hunyuan")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def inputs(device="cpu", tokens=LAYOUT.tokens):
    x = torch.randn(3, 2, tokens, 4, 16, generator=torch.Generator().manual_seed(0))
    return x.to(device, torch.float32 if device == "cpu" else torch.bfloat16).unbind()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a: {"q": a["q"][0]}, r"\[batch, tokens, heads, head_dim\]"),
        (lambda a: {"q": a["q"][:0]}, "non-empty"),
        (lambda a: {"k": None}, "k must be a torch tensor"),
        (lambda a: {"v": a["v"].half()}, "one dtype"),
        (lambda a: {"q": a["q"].int()}, "cast it"),
        (lambda a: {"k": a["k"].to("meta")}, "one device"),
        (lambda a: {"v": a["v"][..., :8]}, "one shape"),
        (lambda a: {"q": a["q"][:1]}, "one batch size"),
        (lambda a: {"q": a["q"][:, :, :3]}, "multiple of k's"),
        (lambda a: {name: a[name].transpose(1, 2) for name in "qkv"}, r"transpose\(1, 2\)"),
        (lambda a: {"layout": radial_layout(10, 128)}, "for 1280 x 1280 tokens"),
        (lambda a: {"layout": LAYOUT.to_dense()}, "from_dense"),
        (lambda a: {"layout": BlockLayout.from_dense(LAYOUT.to_dense().expand(3, -1, -1), 1300)}, "3 heads"),
        (lambda a: {"kv_lengths": [5, 5]}, "integer tensor"),
        (lambda a: {"kv_lengths": torch.ones(2)}, "integer tensor"),
        (lambda a: {"kv_lengths": torch.tensor([5])}, r"shape \[2\]"),
        (lambda a: {"kv_lengths": torch.tensor([5, 5], device="meta")}, "kv_lengths is on meta"),
        *((lambda a, bad=bad: {"scale": bad}, "scale must be") for bad in (0, -1.0, math.nan, math.inf)),
        (lambda a: {"backend": "cuda"}, "choose from auto, hopper"),
    ],
)
def test_bad_input_is_refused_in_one_line(change, cause):
    arguments = dict(zip("qkv", inputs(), strict=True), layout=LAYOUT)
    with pytest.raises(InputError, match=cause) as refusal:
        sparse_attention(**{**arguments, **change(arguments)})
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("backend", ["hopper", "flashinfer", "sage"])
def test_a_named_backend_never_gives_way(backend):
    with pytest.raises(BackendError, match=f"backend '{backend}' cannot run"):
        sparse_attention(*inputs(), LAYOUT, backend=backend)


def test_a_missing_or_broken_library_is_named_with_its_fix(tmp_path, monkeypatch):
    (tmp_path / "built_for_another_torch.py").write_text("raise OSError('undefined symbol: _ZN3c10')")
    (tmp_path / "lacks_a_dependency.py").write_text("import its_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    assert why_no_import("never_installed", "get it") == "never_installed is not installed; get it"
    assert "does not load (OSError: undefined symbol" in why_no_import("built_for_another_torch", "get it")
    assert "'its_dependency'" in why_no_import("lacks_a_dependency", "get it")


def test_a_backend_whose_triton_is_too_old_is_passed_over_or_refused_with_that_reason(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.4.0+git263abcd")
    for module in ("hopper", "machine"):
        monkeypatch.setattr(f"radial_attn.backends.{module}.arch_of", lambda device: 90)
    monkeypatch.setattr("radial_attn.backends.tiled.why_trial_fails", lambda backend, problem: None)
    problem, reason = (
        Problem(torch.device("cuda", 0), torch.bfloat16, 128),
        r"needs Triton 3\.6 or later for this call, not 3\.4\.0",
    )
    with pytest.warns(UserWarning, match=reason):
        assert choose_backend("auto", problem).name == "triton"
    with pytest.warns(UserWarning, match=f"portable kernel: it {reason}"):
        assert choose_backend("int8", problem).name == "int8"
    with pytest.raises(BackendError, match=reason):
        choose_backend("hopper", problem)


@pytest.mark.parametrize(("arch", "is_refused"), [(89, False), (100, True), (120, False)])
def test_adaptive_attention_needs_a_newer_triton_on_sm100(monkeypatch, arch, is_refused):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.5.1")
    monkeypatch.setattr("radial_attn.backends.portable.arch_of", lambda device: arch)
    problem = Problem(torch.device("cpu"), torch.float16, 128)
    assert BACKENDS["triton"].why_broken(problem) is None
    assert ("Triton 3.6" in str(BACKENDS["triton"].why_broken(problem.needing(Feature.ADAPTIVE)))) == is_refused


@pytest.mark.gpu
def test_auto_takes_the_best_exact_backend_and_warns_when_it_does_not_build(monkeypatch):
    problem = Problem(torch.device("cuda", 0), torch.bfloat16, 128)
    if reason := BACKENDS["hopper"].why_not(problem):
        pytest.skip(reason)
    assert choose_backend("auto", problem).name == "hopper"
    assert choose_backend("auto", Problem(problem.device, torch.float32, 128)).name == "reference"
    monkeypatch.delattr("radial_attn.kernels.sm90.forward.attention_kernel")
    why_trial_fails.cache_clear()
    try:
        with pytest.warns(UserWarning, match="falls back from 'hopper'"):
            assert choose_backend("auto", problem).name == "triton"
        with pytest.raises(BackendError, match="does not build"):
            choose_backend("hopper", problem)
    finally:
        why_trial_fails.cache_clear()


@pytest.mark.parametrize(("backend", "library"), [("flashinfer", "flashinfer"), ("sage", "spas_sage_attn")])
def test_the_trial_of_another_librarys_backend_reaches_its_sparse_kernel(monkeypatch, backend, library):
    monkeypatch.setitem(sys.modules, library, None)  # any import of it now fails
    reason = why_trial_fails.__wrapped__(BACKENDS[backend], Problem(torch.device("cpu"), torch.float16, 64))
    assert f"import of {library} halted" in reason


def test_the_operators_stay_out_of_cuda_graphs():
    attentions = [f"{kind}_attention" for kind in ("sparse", "causal", "refined", "device_layout")]
    for name in (*attentions, "sparse_attention_backward", "sampled_recall"):
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.radial_attn, name).default.tags


def test_importing_needs_torch_alone():
    script = """
import sys
sys.modules.update(dict.fromkeys(["diffusers", "triton", "numpy", "safetensors", "typer", "flashinfer"]))
import torch, radial_attn
x = torch.ones(1, 300, 1, 8)
assert radial_attn.sparse_attention(x, x, x, radial_attn.radial_layout(3, 100)).allclose(x)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(device):
    q, k, v = (t.clone().requires_grad_() for t in inputs(device, 300))
    layout, kv_lengths = BlockLayout.full(300), torch.tensor([300, 290], device=device)
    arguments = (
        q,
        k,
        v,
        layout.indptr,
        layout.indices,
        kv_lengths,
        128,
        128,
        0.25,
        "auto",
        None,
        True,
        True,
        False,
        None,
    )
    assert set(torch.library.opcheck(sparse_attention_op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
def test_it_compiles_into_one_graph_that_serves_every_prompt_length(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager" if device == "cpu" else "inductor")
    compiled = torch.compile(lambda *args: sparse_attention(*args) * 2, fullgraph=True, backend=counter)
    for length in (1290, 1283):
        arguments = *inputs(device), LAYOUT, torch.tensor([length, 1300], device=device)
        assert torch.equal(compiled(*arguments), sparse_attention(*arguments) * 2)
    assert counter.frame_count == 1


def test_flops_are_dense_attention_times_the_density():
    with FlopCounterMode(display=False) as counter:
        sparse_attention(*inputs(), LAYOUT)
    assert counter.get_total_flops() == pytest.approx(4 * 2 * 4 * 16 * 1300**2 * LAYOUT.density)
    assert LAYOUT.density < 0.8


def test_the_backward_pass_counts_two_and_a_half_forwards():
    q, k, v = (t.clone().requires_grad_() for t in inputs())
    with FlopCounterMode(display=False) as counter:
        sparse_attention(q, k, v, LAYOUT).sum().backward()
    assert counter.get_total_flops() == pytest.approx(3.5 * 4 * 2 * 4 * 16 * 1300**2 * LAYOUT.density)


def test_a_causal_call_counts_no_flops():
    q, k, v = (t.clone().requires_grad_() for t in inputs(tokens=300))
    with FlopCounterMode(display=False) as counter:
        sparse_attention(q, k, v, BlockLayout.full(300), causal=100).sum().backward()
    assert counter.get_total_flops() == 0


def test_the_reference_is_exact_in_float64_and_ignores_autocast():
    q, k, v = inputs()
    wide = [t.double() for t in (q, k, v)]
    torch.testing.assert_close(sparse_attention(*wide, LAYOUT), oracle.attention(*wide, LAYOUT)[0], atol=1e-13, rtol=0)
    with torch.autocast("cpu"):
        out = sparse_attention(q, k, v, LAYOUT)
    assert torch.equal(out, sparse_attention(q, k, v, LAYOUT))


def test_the_reference_builds_no_square_buffer():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x, backend = torch.randn(1, 2048, 1, 8), BACKENDS["reference"]
    with Sizes():
        backend.forward(backend.plan(BlockLayout.full(2048, 2048), x, x, 1.0), x, x, x, None, 1.0)
    assert max(sizes) == 128 * 2048


@pytest.mark.parametrize("planner", ["plan", "plan_backward"])
def test_a_layout_is_planned_once_and_its_plan_goes_with_it(monkeypatch, planner):
    backend, plans = BACKENDS["reference"], []
    plan = getattr(backend, planner)

    def watched(*args):
        made = plan(*args)
        plans.append(weakref.ref(made[0] if planner == "plan_backward" else made))
        return made

    def block(*args):
        return sparse_attention(*args).sin()  # torch 2.8 leaks the inputs of an operator that ends a checkpoint

    monkeypatch.setattr(backend, planner, watched)
    layout = BlockLayout.full(300)
    for length in (200, 250):
        x = torch.randn(2, 300, 1, 8, requires_grad=True)
        checkpoint(block, x, x, x, layout, torch.tensor([length, 300]), use_reentrant=False).sum().backward()
    assert len(plans) == 1 and plans[0]() is not None
    del layout
    gc.collect()
    assert plans[0]() is None


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_strided_inputs_are_not_copied(backend):
    layout = radial_layout(9, 1560)
    q, k, v = torch.randn(2, layout.tokens, 3, 8, 128, device="cuda", dtype=torch.bfloat16).unbind(2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = sparse_attention(q, k, v, layout, backend=backend)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 0.05 * 3 * out.nbytes

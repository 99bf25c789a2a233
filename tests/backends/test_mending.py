"""`int8` under a tolerance: when `auto` takes it, and how heads that it rounds too coarsely run again in 16 bits."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from radial_attn import Runtime, TokenGrid, adaptive_attention
from radial_attn.backends import BACKENDS, Problem
from radial_attn.benchmark.tolerance.hard_heads import hard_heads
from radial_attn.masks.adaptive import precision
from radial_attn.masks.adaptive.kernels.method import LEVELS, OVERDRAFT
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.tolerance.call import CheckedItem
from radial_attn.masks.checks import HeadChecks
from radial_attn.runtime.routes import Routes
from tests.backends.test_contract_tolerance import GRID, ON_GPU, SIDES, checked, dense, error
from tests.contract import DEVICE, INTERPRETER_NOISE, Subject, available, lengths
from tests.kernels.test_launches import launches  # noqa: F401

pytestmark = INTERPRETER_NOISE
LONG, SHORT = TokenGrid(33, 3600), TokenGrid(21, 1560)


@pytest.fixture(params=[Subject("int8", torch.bfloat16 if ON_GPU else torch.float16)], ids=["int8"])
def int8(request, monkeypatch):
    return available(request, monkeypatch)


def with_a_coarse_head(subject, sides=SIDES, seed=0):
    """In the second head, a channel of K that Q ignores is so large that 8 bits lose the others."""
    q, k, v = hard_heads(["clustered", "clustered"], sides, seed, DEVICE, subject.dtype)
    q[:, :, 1, 0], k[:, :, 1, 0] = 0, 8000 * k[:, :, 1, 0].flip(1).roll(77, 1).sin()
    return q, k, v


def routes_on(monkeypatch, arch, grid=LONG, head_dim=128, has_int8=lambda problem: True, **settings):
    """Those of a GPU of this architecture, or of a CPU if that is 0."""
    monkeypatch.setattr(precision, "arch_of", lambda device: arch)
    exact = {0: "reference", 90: "hopper"}.get(arch, "triton")
    problem, runtime = Problem(torch.device("cuda" if arch else "cpu"), torch.bfloat16, head_dim), Runtime(**settings)
    machine = lambda name, _: BACKENDS[exact if name == "auto" else name], has_int8
    return Routes.choose(grid, problem, False, runtime.mask, runtime.settings, *machine)


@pytest.mark.parametrize(
    ("arch", "call", "backend"),
    [
        (90, {}, "int8"),
        (90, {"quality": "fast"}, "int8"),
        (90, {"quality": "fast", "grid": TokenGrid(21, 3600)}, "hopper"),
        (89, {"quality": "fast"}, "int8"),
        (89, {"quality": "best"}, "triton"),
        (90, {"quality": "best"}, "hopper"),
        (90, {"pattern": "adaptive", "density": 0.1}, "hopper"),
        (90, {"pattern": "radial"}, "hopper"),
        (90, {"backend": "hopper"}, "hopper"),
        (90, {"head_dim": 64}, "hopper"),
        (90, {"grid": SHORT}, "hopper"),
        (90, {"grid": TokenGrid(21, 3600)}, "int8"),
        *((arch, {"head_dim": 64, "grid": SHORT}, "int8") for arch in (80, 86, 89, 120)),
        (89, {"backend": "triton"}, "triton"),
        (100, {}, "triton"),
        (0, {}, "reference"),
    ],
)
def test_auto_takes_int8_where_it_has_room_and_pays_and_never_in_the_warm_up(monkeypatch, arch, call, backend):
    routes = routes_on(monkeypatch, arch, **call)
    assert routes.sparse.backend == backend
    assert "int8" not in (routes.dense.backend, routes.warmup and routes.warmup.backend)


def test_auto_stays_in_16_bits_where_int8_does_not_build(monkeypatch):
    for module in ("hopper", "machine"):
        monkeypatch.setattr(f"radial_attn.backends.{module}.arch_of", lambda device: 90)
    monkeypatch.setattr(precision.INT8.hopper, "why_broken", lambda problem: "ptxas failed")
    with pytest.warns(UserWarning, match="stays in 16 bits.*ptxas failed"):
        assert routes_on(monkeypatch, 90, has_int8=precision.int8_works).sparse.backend == "hopper"


@pytest.mark.parametrize(
    ("spent", "excess", "want"),
    [
        (0.5, [0.2, 0.2, 0.1], [0, 0, 0]),
        (0.5, [0.0, 0.55, 0.0], [0, 0, 0]),  # one head may use what the others leave
        (0.5, [0.4, 0.3, 0.1], [0, 1, 0]),  # the first head has too many blocks to be worth a second run
        (0.5, [0.0, 0.4, 0.4], [0, 0, 1]),
        (0.5, [math.inf, 0.1, 9.0], [1, 0, 1]),
        (1.0, [0.0, OVERDRAFT**2 - 1.01, 0.2], [0, 0, 1]),
        (50.0, [1.0, 1.0, 9.0], [0, 0, 1]),  # beside what a ceiling has cost, a little rounding does not matter
        (math.inf, [0.0, 0.0, 0.0], [1, 1, 1]),
    ],
)
def test_rounding_may_spend_what_the_blocks_leave(int8, spent, excess, want):
    """`spent` and `excess` are shares of the call's budget."""
    from radial_attn.masks.adaptive.kernels.decision import too_coarse

    budget, options = 3 * 0.03**2, torch.tensor([9, 1, 1], dtype=torch.int32)
    table = F.pad(torch.full((3, 2 * LEVELS), spent * budget / 3), (1, 0), value=1)
    inputs = table, 100 * torch.arange(2 * LEVELS, dtype=torch.int32), options, budget * torch.tensor(excess)
    assert too_coarse(*(x.to(DEVICE) for x in inputs), 0.03).tolist() == want


@pytest.mark.skipif(ON_GPU, reason="it replaces the launches, which a backend's trial on a GPU would remember")
def test_a_runtime_compiles_both_precisions_before_its_first_call(int8, launches, monkeypatch):  # noqa: F811
    rehearsed = []

    def kernels(made):
        """With their dtypes. The recorded integers include those that Triton does not specialise on."""
        return {tuple(part for part in launch if not isinstance(part, int)) for launch in made}

    def rehearse(kind, device, call):
        call()
        rehearsed.append(set(launches))
        launches.clear()

    monkeypatch.setattr("radial_attn.masks.adaptive.compiling.rehearse_once", rehearse)
    monkeypatch.setattr("radial_attn.runtime.runtime.arch_of", lambda device: 89)
    x = torch.zeros(1, GRID.tokens, 2, 32, dtype=int8.dtype)
    Runtime(backend="int8").routes(GRID, DEVICE, x.dtype, 32, gradients=False, is_padded=False)
    assert len(rehearsed) == 1
    for backend, tolerance in ("triton", 0.0075), ("int8", 0.03):
        adaptive_attention(x, x, x, scale=1.0, backend=backend, tolerance=tolerance, grid=GRID)
        assert launches and kernels(launches) <= kernels(rehearsed[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:radial_attn")
def test_a_head_that_8_bits_spoil_runs_again_and_the_report_says_so(int8):
    sides, heads = (SIDES, 2) if ON_GPU else ((1, 16, 24), 1)  # the interpreter takes several seconds for a head
    q, k, v = (x[:, :, -heads:] for x in with_a_coarse_head(int8, sides))
    runtime, want = Runtime(tolerance=0.05, backend="int8", dense_steps=0, dense_layers=0), dense(q, k, v)
    out = runtime.attention(q, k, v, layer=0, grid=TokenGrid(1, math.prod(sides)))
    report = runtime.report()
    assert error(out, want) < 0.055 < 0.1 < error(adaptive_attention(q, k, v, 1.0, backend="int8"), want)
    assert report.error.rms == pytest.approx(error(out, want), rel=0.25, abs=1e-3)
    assert (report.backend, report.check.int8_calls, report.check.mended_heads) == ("int8", 1, 1)
    assert f"1 of those ran in 8 bits; 1 of their {heads} heads needed 16 bits" in str(report)


@pytest.mark.gpu
def test_mending_leaves_the_other_heads_as_they_are_and_a_batch_equal_to_its_items(int8):
    inputs, exact = with_a_coarse_head(int8), precision.exact_kernels(Problem(DEVICE, int8.dtype, 128))
    item = CheckedItem(0, *inputs, None, AdaptiveRule(1.0, tolerance=0.03).on_grid(GRID), 128**-0.5, BACKENDS["int8"])
    rounded = torch.empty_like(inputs[0])
    for part in item.arrange():
        part.attend(BACKENDS["int8"], 128**-0.5, rounded)
    item.mend(mended := rounded.clone(), exact)
    assert HeadChecks(*item.checks(mended).unbind(1)).is_quantized.tolist() == [1, 0]
    assert torch.equal(mended[:, :, 0], rounded[:, :, 0])
    out, checks = checked(int8, *(torch.cat([x.flip(2), x]) for x in inputs), 0.03)
    assert checks.is_quantized.tolist() == [[0, 1], [1, 0]] and torch.equal(out[1], mended[0])


@pytest.mark.gpu
def test_noise_under_a_tight_tolerance_and_a_head_with_no_probes_run_in_16_bits(int8):
    inputs = hard_heads(["noise", "noise"], SIDES, 0, DEVICE, int8.dtype)
    out, checks = checked(int8, *inputs, 0.005)
    assert error(out, dense(*inputs)) < 0.005 and not checks.is_quantized.any()
    assert not checked(int8, *inputs, 0.03, kv_lengths=lengths(100))[1].is_quantized.any()


@pytest.mark.gpu
def test_auto_mends_in_a_cuda_graph_with_no_host_sync(int8, monkeypatch):
    monkeypatch.setattr(precision, "LEAST_KEPT_KEYS_ON_HOPPER", 0)
    monkeypatch.setattr(precision, "ALWAYS_FASTER_ON", range(200))
    auto, inputs = replace(int8, name="auto"), with_a_coarse_head(int8)
    assert not checked(auto, *inputs, 0.012)[1].is_quantized.any()
    assert checked(auto, *inputs, 0.03)[1].is_quantized.tolist() == [[1, 0]]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # a capture fails if the host waits
        out, checks = checked(auto, *inputs, 0.03)
    for x in inputs:
        x.copy_(x.flip(2))
    graph.replay()
    assert checks.is_quantized.tolist() == [[0, 1]] and error(out, dense(*inputs)) < 0.036

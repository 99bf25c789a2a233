"""VSA and SLA on each backend, against float64."""

import math

import pytest
import torch
from torch import nn

from radial_attn import BackendError, InputError, Runtime, TokenGrid
from radial_attn.backends import Feature
from radial_attn.masks import MASKS
from radial_attn.runtime.race import HostAttention
from tests import trained
from tests.contract import BUDGETS, DEVICE, INTERPRETER_NOISE, TOLERANCES, Subject, available, having, subjects

pytestmark = INTERPRETER_NOISE
EXACT = Subject("reference", torch.float64)


@pytest.fixture(params=subjects(*having(Feature.DEVICE_LAYOUT)))
def ours(request, monkeypatch):
    return available(request, monkeypatch)


class Layer:
    """One attention module with both methods' weights, and its inputs."""

    def __init__(self, subject, shape, **sizes):
        self.subject, self.shape = subject, shape
        self.grid = TokenGrid(shape[0], shape[1] * shape[2], columns=shape[2])
        self.qkv = subject.inputs(self.grid.tokens, **sizes)
        self.hidden_states, (heads, dim) = self.qkv[2].flatten(2).flip(1), self.qkv[0].shape[2:]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            layers = {"to_gate_compress": nn.Linear(heads * dim, heads * dim), "proj_l": nn.Linear(dim, dim)}
        self.module = nn.ModuleDict(layers).to(DEVICE, subject.dtype).requires_grad_(False)
        self.module.proj_l.weight *= 10  # linear attention over noise is small

    def run(self, runtime, **more):
        layer = {"module": self.module, "hidden_states": self.hidden_states}
        return runtime.attention(*self.qkv, layer=0, grid=self.grid, **{**layer, **more})

    def expected(self, method, density):
        if method == "sla":
            return trained.sla(*self.qkv, self.module.proj_l, density)
        gate = self.module.to_gate_compress(self.hidden_states).view_as(self.qkv[0])
        return trained.vsa(*self.qkv, gate, self.shape, density)

    def error(self, method, density):
        out = self.run(Runtime(pattern=method, density=density, backend=self.subject.name))
        want = self.expected(method, density)
        assert (out.shape, out.dtype) == (want.shape, self.subject.dtype)
        return (out - want).norm() / want.norm()


@pytest.mark.parametrize("method", ["vsa", "sla"])
def test_each_backend_gives_the_formula(ours, method):
    error = Layer(ours, (4, 5, 9), heads=1).error(method, 0.4)
    assert error < BUDGETS.get(ours.name, 2 * TOLERANCES[ours.dtype])


@pytest.mark.parametrize("method", ["vsa", "sla"])
@pytest.mark.parametrize("shape", [(4, 8, 8), (5, 6, 7), (9, 5, 9), (1, 9, 10), (1, 1, 1)], ids=str)
@pytest.mark.parametrize("density", [0.01, 0.5, 1.0])
def test_any_size_and_density_is_exact(method, shape, density):
    assert Layer(EXACT, shape, dim=8, batch=2).error(method, density) < 1e-12


@pytest.mark.parametrize("method", ["vsa", "sla"])
@pytest.mark.parametrize(
    "subject",
    [EXACT, pytest.param(Subject("auto", torch.bfloat16), marks=pytest.mark.gpu)],
    ids=lambda subject: subject.name,
)
def test_gradients_are_those_of_the_formula(subject, method):
    layer = Layer(subject, (5, 6, 7), dim=8 if subject is EXACT else 128)
    own = getattr(layer.module, MASKS[method].layer).weight
    leaves = [leaf.requires_grad_() for leaf in (*layer.qkv, own)]
    outs = layer.run(Runtime(pattern=method, density=0.25, backend=subject.name)), layer.expected(method, 0.25)
    for got, want in zip(*(torch.autograd.grad(out.sin().sum(), leaves) for out in outs), strict=True):
        assert (got - want).norm() < (1e-10 if subject is EXACT else 0.03) * want.norm()


def test_the_cubes_are_made_once(monkeypatch):
    layer, runtime = Layer(EXACT, (5, 6, 7), dim=8), Runtime(pattern="vsa")
    first = layer.run(runtime)
    monkeypatch.delattr("radial_attn.masks.vsa._by_cube")
    assert torch.equal(layer.run(runtime), first)


def test_empty_places_take_no_weight_when_every_score_is_far_below_zero():
    layer = Layer(Subject("reference", torch.float32), (5, 5, 5), dim=8)
    layer.qkv[0] += 4
    layer.qkv[1] -= 4
    assert layer.error("vsa", 0.5) < 1e-4


def test_linear_attention_does_not_overflow_float16():
    layer = Layer(Subject("reference", torch.float16), (4, 8, 8), dim=8)
    layer.qkv[1][..., 0] += 10
    layer.qkv[2] += 400
    assert layer.error("sla", 0.5) < 0.01


@pytest.mark.parametrize(
    ("method", "shape", "density", "kept"),
    [("vsa", (21, 30, 52), None, 125 / 624), ("vsa", (21, 45, 80), 0.1, 0.1), ("sla", (21, 30, 52), None, 51 / 512)],
)
def test_it_keeps_as_many_blocks_as_the_authors(method, shape, density, kept):
    settings = Runtime(pattern=method, density=density).settings
    assert settings.mask.prepare(TokenGrid(shape[0], math.prod(shape[1:]), columns=shape[2]), settings).density == kept


def test_no_step_or_layer_is_dense_and_none_is_scored_against_dense():
    runtime, layer = Runtime("wan2.1-14b", pattern="sla"), Layer(EXACT, (4, 8, 8), dim=8)
    for _ in runtime.steps(range(2)):
        layer.run(runtime)
    report = runtime.report()
    assert (report.sparse_calls, report.dense_calls, report.error) == (2, 0, None)
    assert report.verdict.startswith("unmeasured: the model was trained with SLA")


def test_the_hosts_faster_attention_does_not_replace_it(monkeypatch):
    monkeypatch.setattr("radial_attn.runtime.runtime.raced", lambda routes, *_: routes.kept_dense("it lost the race"))
    call = TokenGrid(4, 64), DEVICE, torch.float32, 8, False, False, HostAttention("yours", 2, torch.add)
    assert Runtime(pattern="sla").routes(*call).sparse.is_sparse


@pytest.mark.parametrize(
    "setting",
    [
        {"dense_steps": 1}, {"dense_last_steps": 0.5}, {"dense_layers": 1}, {"quality": "fast"}, {"tolerance": 0.1},
        {"measure": True}, {"far_field": True}, {"block_size": 64}, {"backend": "sage"},
    ],
    ids=str,
)  # fmt: skip
def test_a_setting_that_it_was_not_trained_with_is_refused(setting):
    with pytest.raises((InputError, BackendError), match=next(iter(setting))):
        Runtime(pattern="vsa", **setting)


def test_a_call_that_it_was_not_trained_on_is_refused():
    runtime, layer = Runtime(pattern="vsa"), Layer(EXACT, (4, 4, 4), dim=8)
    with pytest.raises(InputError, match="no padding"):
        layer.run(runtime, kv_lengths=torch.tensor([9], device=DEVICE))
    with pytest.raises(InputError, match="needs the trained layer to_gate_compress"):
        layer.run(runtime, module=nn.Identity())
    for layer.grid, cause in ((TokenGrid(4, 16), "its columns"), (TokenGrid(3, 16, 16, columns=4), "video alone")):
        with pytest.raises(InputError, match=cause):
            layer.run(runtime)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["vsa", "sla"])
def test_on_a_gpu_it_is_right_at_wans_head_size_and_the_host_does_not_wait(method):
    layer, runtime = Layer(Subject("auto", torch.bfloat16), (9, 14, 26), dim=128), Runtime(pattern=method)
    assert layer.error(method, 0.2) < 2 * TOLERANCES[torch.bfloat16]
    layer.run(runtime)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer.run(runtime)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert runtime.report().backend != "reference"

"""A method with weights and an output of its own, defined in this one file, runs with no change to the package."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import radial_attn
from radial_attn import BlockLayout, InputError, TokenGrid
from radial_attn.masks import FixedSelector, Mask, Use
from tests import tiny
from tests.adapters.oracle import FRAME, FRAMES, SPARSE, assert_same, distance, forward, inputs_for

BLOCKS = -(-FRAMES * FRAME // 64)


class GatedMean(Mask):
    """Each block attends to itself, and a learned gate adds the mean of all the values."""

    needs_layer = True
    supports = frozenset({Use.GRADIENTS})

    def prepare(self, grid, settings):
        kept = torch.eye(-(-grid.tokens // settings.block_size), dtype=torch.bool)
        return _GatedMeanSelector(BlockLayout.from_dense(kept, grid.tokens, settings.block_size))


class _GatedMeanSelector(FixedSelector):
    def attend(self, call):
        local = super().attend(call)
        gate = call.module.gate(call.hidden_states)
        return local._replace(out=local.out + gate[..., None] * call.v.mean(1, keepdim=True))


def gated_model():
    model = tiny.wan_transformer()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for block in model.blocks:
            block.attn1.gate = nn.Linear(block.attn1.inner_dim, block.attn1.heads)
    return model


def by_hand(model, monkeypatch):
    """Make `model` compute the same with torch's attention and a token mask."""
    stock, inputs = F.scaled_dot_product_attention, []
    block = torch.arange(FRAMES * FRAME) // 64
    for layer in model.blocks:
        layer.attn1.register_forward_pre_hook(lambda module, args: inputs.append((module, args[0])))

    def attention(query, key, value, **options):
        if query.shape != key.shape:
            return stock(query, key, value, **options)
        module, hidden_states = inputs.pop()
        gate = module.gate(hidden_states).transpose(1, 2)[..., None]
        return stock(query, key, value, block[:, None] == block) + gate * value.mean(2, keepdim=True)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    return model


def output_and_gradients(model):
    out = model(**inputs_for(model), return_dict=False)[0]
    weights = [weight for block in model.blocks for weight in (block.attn1.gate.weight, block.attn1.to_q.weight)]
    return out.detach(), *torch.autograd.grad(out.square().sum(), weights)


def test_its_output_and_gradients_are_those_of_its_formula(monkeypatch):
    handle = radial_attn.apply(model := gated_model(), pattern=GatedMean(), **SPARSE)
    got = output_and_gradients(model)
    for ours, want in zip(got, output_and_gradients(by_hand(gated_model(), monkeypatch)), strict=True):
        assert_same(ours, want, 1e-4)
    assert (handle.report().sparse_calls, handle.report().density) == (len(model.blocks), pytest.approx(1 / BLOCKS))


def test_auto_never_drops_its_output_and_measure_includes_it():
    model, small = gated_model(), {"frames": 3}  # far too few tokens for sparse attention to gain time
    with radial_attn.apply(model, pattern=GatedMean(), **SPARSE):
        want = forward(model, **small)
    errors = []
    for _ in range(2):
        handle = radial_attn.apply(model, pattern=GatedMean(), measure=True, **{**SPARSE, "backend": "auto"})
        errors.append((distance(forward(model, **small), want), handle.report().error.mean[0]))
        nn.init.constant_(model.blocks[0].attn1.gate.bias, 100)
    assert errors[0][0] < 1e-6 and errors[1][1] > 10 * errors[0][1]


def test_it_compiles_to_one_graph_for_all_layers():
    torch._dynamo.reset()
    counters.clear()
    radial_attn.apply(model := gated_model(), pattern=GatedMean(), **SPARSE)
    want = forward(model)
    for block in model.blocks:
        block.compile(backend="eager", fullgraph=True)
    assert_same(forward(model), want)
    assert counters["stats"]["unique_graphs"] == 1


def test_what_it_does_not_declare_is_refused():
    runtime, x = radial_attn.Runtime(pattern=GatedMean(), **SPARSE), torch.randn(1, 256, 2, 16)
    with pytest.raises(InputError, match=r"GatedMean\(\) does not support causal chunks"):
        runtime.attention(x, x, x, layer=0, grid=TokenGrid(4, 64, causal=64))
    radial_attn.apply(model := gated_model(), pattern=GatedMean())
    with pytest.raises(InputError, match="does not run under ring attention"):
        radial_attn.parallelize(model, ring_degree=2)


def test_another_host_passes_the_layer_by_keyword():
    runtime, x, grid = radial_attn.Runtime(pattern=GatedMean(), **SPARSE), torch.randn(1, 256, 2, 16), TokenGrid(4, 64)
    with pytest.raises(InputError, match="pass module and hidden_states"):
        runtime.attention(x, x, x, layer=0, grid=grid)
    module = nn.ModuleDict({"gate": nn.Linear(32, 2)})
    out = runtime.attention(x, x, x, layer=0, grid=grid, module=module, hidden_states=x.flatten(2))
    added = module.gate(x.flatten(2))[..., None] * x.mean(1, keepdim=True)
    torch.testing.assert_close(out - added, radial_attn.sparse_attention(x, x, x, runtime.layout))

"""Gradients of a patched model, against the stock model under the token mask."""

import functools

import peft
import pytest
import torch

import radial_attn
from tests import tiny
from tests.adapters.oracle import ADAPTIVE, SPARSE, adapted, assert_same, distance, inputs_for, layout, masked

SIZES = ({"frames": 9, "columns": 11, "text": (9, 20)}, {"frames": 7, "columns": 13})
MODELS = {"wan": (tiny.wan_transformer, ()), "hunyuan": (tiny.hunyuan_transformer, (24, "hunyuan", 0.95))}


def with_lora(name):
    model = MODELS[name][0]()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False))
    return model


def loss(model, size):
    return model(**inputs_for(model, **size), return_dict=False)[0].square().mean()


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


@functools.cache
def wanted(name):
    model, dense = with_lora(name), with_lora(name)
    for size in SIZES:
        with masked(layout(*MODELS[name][1], frames=size["frames"], frame=8 * size["columns"])):
            loss(model, size).backward()
        loss(dense, size).backward()
    assert distance(gradient(dense), gradient(model)) > 2e-3
    return gradient(model)


@pytest.mark.parametrize(
    ("name", "checkpointing", "compiled"),
    [(name, checkpointing, False) for name in MODELS for checkpointing in (False, True)] + [("wan", True, True)],
)
def test_two_forwards_at_different_sizes_before_one_backward(monkeypatch, name, checkpointing, compiled):
    torch.compiler.reset()
    # This backend traces the backward pass as Inductor does, and generates no code.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    model = with_lora(name)
    if checkpointing:
        model.enable_gradient_checkpointing()
    handle = radial_attn.apply(model, compile=compiled, **SPARSE)
    sum(loss(model, size) for size in SIZES).backward()
    assert_same(gradient(model), wanted(name), 5e-5)
    assert handle.report().sparse_calls == handle.report().calls == 4


@pytest.mark.parametrize("name", MODELS)
def test_adaptive_attention_under_checkpointing_while_it_measures(name):
    model, stock = with_lora(name), with_lora(name)
    model.enable_gradient_checkpointing()
    handle = radial_attn.apply(model, measure=True, **ADAPTIVE)
    loss(model, SIZES[0]).backward()
    report = handle.report()
    with adapted(report.grid):
        loss(stock, SIZES[0]).backward()
    assert_same(gradient(model), gradient(stock), 5e-5)
    assert report.sparse_calls == report.calls == 2 and report.density < report.recall.mean[0][0] + 0.1 < 1

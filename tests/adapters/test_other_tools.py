"""Beside a tool that changes how attention is called, the result is stock's under the mask, or the cause is named."""

import copy
import functools
import gc
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.hooks._helpers import AttentionProcessorRegistry
from diffusers.hooks.smoothed_energy_guidance_utils import _apply_smoothed_energy_guidance_hook
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanAttnProcessor2_0
from torch.overrides import TorchFunctionMode

import radial_attn
from radial_attn import InputError
from tests import tiny
from tests.adapters.cases import hunyuan15
from tests.adapters.features import either_order, set_up
from tests.adapters.oracle import SPARSE, assert_same, distance, expected, forward, generate, inputs_for, layout


@pytest.fixture(autouse=True)
def no_stray_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="radial_attn")
        yield


@pytest.fixture
def wan_is_registered(monkeypatch):
    """diffusers registers Wan's processor under an older name only, so a script that skips attention does this."""
    metadata = AttentionProcessorRegistry.get(WanAttnProcessor2_0)
    monkeypatch.setitem(AttentionProcessorRegistry._registry, WanAttnProcessor, metadata)


class Masked(TorchFunctionMode):
    """The oracle as a mode. Unlike a replaced function, it lies under the mode of perturbed-attention guidance."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention and kwargs["query"].shape == kwargs["key"].shape:
            kwargs["attn_mask"] = layout().to_token_mask()
        return func(*args, **(kwargs or {}))


SKIPS = {
    "scores": {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False},
    "attention": {"skip_ff": False},
    "feed-forward": {"skip_attention": False},
    "block": {},
}


@either_order
@pytest.mark.parametrize("skip", [*SKIPS, "smoothed"])
def test_a_guidance_hook(wan_is_registered, skip, patch_first):
    def hook(model):
        if skip == "smoothed":
            _apply_smoothed_energy_guidance_hook(model, diffusers.SmoothedEnergyGuidanceConfig([1], "blocks"), 2.0)
        else:
            apply_layer_skip(model, LayerSkipConfig([1], "blocks", **SKIPS[skip]))

    stock, model = tiny.wan_transformer(), tiny.wan_transformer()
    unhooked = expected(stock)
    hook(stock)
    with Masked():
        want = forward(stock)
    handle = set_up(model, hook, patch_first, **SPARSE)
    assert_same(forward(model), want)
    assert distance(unhooked, want) > 1e-4
    assert handle.report().calls == handle.report().sparse_calls == (2 if skip in ("feed-forward", "smoothed") else 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_perturbed_attention_guidance_hooks_the_model_for_one_forward_of_a_step(
    wan_is_registered, monkeypatch, compiled
):
    def step(model):
        config, outputs = LayerSkipConfig([1], "blocks", **SKIPS["scores"]), []
        guider = diffusers.PerturbedAttentionGuidance(3.0, 2.0, 0.0, 1.0, perturbed_guidance_config=config)
        guider.set_state(step=1, num_inference_steps=4, timestep=torch.tensor(500))
        for _ in range(3):
            guider.prepare_models(model)
            outputs.append(forward(model))
            guider.cleanup_models(model)
        return torch.stack(outputs)

    with Masked():
        want = step(tiny.wan_transformer())
    assert distance(want[2], want[0]) > 1e-4
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    model = tiny.wan_transformer()
    radial_attn.apply(model, compile=compiled, **SPARSE)
    assert_same(step(model), want)
    assert torch._C._len_torch_function_stack() == 0


def test_a_default_device():
    model = tiny.wan_transformer()
    want, inputs = expected(model), inputs_for(model)
    radial_attn.apply(model, **SPARSE)
    with torch.device("cpu"), torch.no_grad():
        assert_same(model(**inputs).sample, want)


def test_a_wrapper_round_torchs_attention_runs_once_a_call_and_sparse():
    model, stock, calls = tiny.wan_transformer(), F.scaled_dot_product_attention, []
    want = expected(model)
    handle = radial_attn.apply(model, **SPARSE)
    with mock.patch.object(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or stock(*a, **k)):
        assert_same(forward(model), want)
    assert (len(calls), handle.report().sparse_calls) == (4, 2)


def own_attention(query, key, value, attn_mask=None, **_):
    scores = query @ key.mT * query.shape[-1] ** -0.5
    if attn_mask is not None:
        scores = scores + (attn_mask if attn_mask.is_floating_point() else attn_mask * 1e9 - 1e9)
    return scores.softmax(-1) @ value


@pytest.mark.parametrize("build", [tiny.wan, hunyuan15])
def test_a_replacement_for_torchs_attention_is_named(build):
    pipe, size = build(), {"num_frames": 9, "steps": 1, "max_sequence_length": None}
    with mock.patch.object(F, "scaled_dot_product_attention", own_attention):
        want = generate(pipe, **size)
        handle = radial_attn.apply(pipe, **SPARSE)
        with pytest.warns(UserWarning, match="scaled_dot_product_attention has been replaced by own_attention"):
            assert torch.equal(generate(pipe, **size), want)
    assert handle.report().bypassed_calls == handle.report().calls > 0


def test_a_mode_that_answers_the_call_itself_is_named():
    class OwnKernel(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (own_attention if func is F.scaled_dot_product_attention else func)(*args, **(kwargs or {}))

    model = tiny.wan_transformer()
    radial_attn.apply(model, **SPARSE)
    with OwnKernel(), pytest.warns(UserWarning, match="mode OwnKernel did not pass"):
        forward(model, frames=2)


def on_the_instance(model):
    inner = model.forward
    model.forward = lambda x, t, *rest, debug=False, **keywords: inner(x, t, *rest, **keywords)
    return {"debug": True}


def in_a_subclass(model):
    class Wrapped(type(model)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model.__class__ = Wrapped
    return {}


@either_order
@pytest.mark.parametrize("wrap", [on_the_instance, in_a_subclass])
def test_a_wrapped_forward_runs_sparse(wrap, patch_first):
    model, keywords = tiny.wan_transformer(), {}
    want = expected(model)
    set_up(model, lambda model: keywords.update(wrap(model)), patch_first, **SPARSE)
    with torch.no_grad():
        assert_same(model(*inputs_for(model).values(), **keywords).sample, want)


def test_a_forward_that_hides_its_arguments_is_named(monkeypatch):
    model, stock = tiny.wan_transformer(), diffusers.WanTransformer3DModel.forward
    want = expected(model)

    def cached_forward(self, *args, **kwargs):
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(diffusers.WanTransformer3DModel, "forward", cached_forward)
    radial_attn.apply(model, **SPARSE)
    assert_same(forward(model), want)
    with pytest.raises(InputError, match=r"'hidden_states' .* cached_forward has none"):
        model(*inputs_for(model).values())


def shortcut(module, hidden_states, *_, **__):
    return hidden_states


@either_order
@pytest.mark.parametrize("path", ["blocks.1", "blocks.1.attn1"])
def test_a_forward_that_goes_round_the_processor_is_named(path, patch_first):
    def replace(model):
        module = model.get_submodule(path)
        module.forward = functools.wraps(module.forward)(functools.partial(shortcut, module))

    model = tiny.wan_transformer()
    handle = set_up(model, replace, patch_first, **SPARSE)
    with pytest.warns(UserWarning, match=f"the forward of {path} is shortcut"):
        forward(model)
    assert (handle.report().sparse_calls, handle.report().bypassed_calls) == (1, 1)


def test_a_homemade_step_cache_is_no_bypass():
    pipe, outputs = tiny.wan(), []
    inner = pipe.transformer.forward

    def first_result(self, **inputs):
        outputs.append(outputs[0] if outputs else inner(**inputs))
        return outputs[0]

    pipe.transformer.forward = types.MethodType(first_result, pipe.transformer)
    handle = radial_attn.apply(pipe, **SPARSE)
    generate(pipe)
    assert (len(outputs), handle.report().sparse_calls, handle.report().calls) == (4, 2, 2)


def test_a_replaced_attention_module_is_named():
    model = tiny.wan_transformer()
    other = copy.deepcopy(model.blocks[1].attn1)
    radial_attn.apply(model, **SPARSE)
    model.blocks[1].attn1 = other
    with pytest.warns(UserWarning, match="has replaced the module blocks.1.attn1"):
        forward(model)


def tracer(visit):
    """Calls `visit` before each instruction of the code that handles modes and context managers, ours and torch's."""
    files = ("modes.py", "processor.py", "plans.py", "torch/overrides.py", "contextlib.py")

    def trace(frame, event, _):
        if not frame.f_code.co_filename.replace("\\", "/").endswith(files):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode":
            visit((frame.f_code, frame.f_lasti))
        return trace

    return trace


def test_an_interrupt_at_any_instruction_leaves_nothing_behind():
    with ThreadPoolExecutor(1) as pool:  # a tracer that raises can also confuse Python's own state in a thread
        pool.submit(interrupt_everywhere).result()


def interrupt_everywhere():
    model, size = tiny.wan_transformer(num_layers=1), {"frames": 1, "rows": 2, "columns": 2}
    want, attention = forward(model, **size), model.blocks[0].attn1
    handle, tried, interrupts = radial_attn.apply(model, **SPARSE), set(), []
    forward(model, **size)

    def interrupt(instruction):
        if instruction not in tried:
            tried.add(instruction)
            raise KeyboardInterrupt

    hooks = [
        attention.register_forward_pre_hook(lambda *_: sys.settrace(tracer(interrupt))),
        attention.register_forward_hook(lambda *_: sys.settrace(None)),
    ]
    while True:
        before = len(tried)
        try:
            forward(model, **size)
        except KeyboardInterrupt as error:  # Python stops tracing when the tracer raises
            interrupts.append(error)  # a notebook keeps the traceback too
        assert torch._C._len_torch_function_stack() == 0
        if len(tried) == before:
            break
    assert len(interrupts) > 300
    del interrupts[:]
    gc.collect()
    assert torch._C._len_torch_function_stack() == 0 and torch.is_grad_enabled()
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)
    with torch.autocast("cpu"):
        assert (want @ want.mT).dtype == torch.bfloat16
    for hook in hooks:
        hook.remove()
    assert_same(forward(model, **size), want)
    handle.remove()
    assert torch.equal(forward(model, **size), want)

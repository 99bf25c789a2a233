"""The patch beside diffusers' other features, in either order of set-up."""

import copy
import gc
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import diffusers
import pytest
import torch

import radial_attn
from tests import tiny
from tests.adapters.features import (
    either_order,
    first_block_cache,
    group_offload,
    load_lora,
    sequential_offload,
    set_up,
)
from tests.adapters.oracle import (
    SPARSE,
    assert_same,
    distance,
    expected,
    forward,
    generate,
    inputs_for,
    layout,
    masked,
)

WARM_UP = {**SPARSE, "dense_steps": 1}
MODELS = {"wan": (tiny.wan, layout(), 4), "hunyuan": (tiny.hunyuan, layout(24, "hunyuan", 0.95), 2)}


def with_warm_up(pipe, name="wan"):
    """An unpatched pipeline's result, masked from its second step on."""
    _, mask, calls_in_a_step = MODELS[name]
    with masked(mask, dense=lambda call: call < calls_in_a_step):
        return generate(pipe)


def fuse_lora(pipe):
    load_lora(pipe)
    pipe.fuse_lora()
    pipe.unload_lora_weights()


def unload_lora(pipe):
    load_lora(pipe)
    pipe.unload_lora_weights()


def quantise(pipe):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(pipe.transformer, quantization.Int8WeightOnlyConfig())


FEATURES = {
    "lora": load_lora,
    "fused-lora": fuse_lora,
    "unloaded-lora": unload_lora,
    "model-offload": lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
    "sequential-offload": sequential_offload,
    "group-offload": group_offload,
    "fused-qkv": lambda pipe: pipe.transformer.fuse_qkv_projections(),
    "torchao": quantise,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_in_either_order(feature, name):
    build, stock = MODELS[name][0], MODELS[name][0]()
    FEATURES[feature](stock)
    want = with_warm_up(stock, name)
    for patch_first in (True, False):
        pipe = build()
        handle = set_up(pipe, FEATURES[feature], patch_first, **WARM_UP)
        assert_same(generate(pipe), want)
        assert handle.report().sparse_calls == handle.report().dense_calls > 0


@either_order
def test_cogvideox_swaps_its_processors_to_fuse_and_unfuse(patch_first):
    pipe = tiny.cogvideox()
    with masked(layout(24, decay=1, text_first=True)):
        want = generate(pipe)
    handle = set_up(pipe, lambda pipe: pipe.fuse_qkv_projections(), patch_first, **SPARSE)
    assert_same(generate(pipe), want)
    pipe.unfuse_qkv_projections()
    assert_same(generate(pipe), want)
    handle.remove()
    assert torch.equal(generate(pipe), generate(tiny.cogvideox()))


@either_order
def test_dense_steps_use_the_attention_backend_that_the_user_set(patch_first):
    pipe = tiny.wan()
    want = with_warm_up(pipe)
    handle = set_up(pipe, lambda pipe: pipe.transformer.set_attention_backend("_native_math"), patch_first, **WARM_UP)
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            assert_same(generate(pipe), want)
        calls = [e.input_shapes for e in profile.events() if e.name == "aten::_scaled_dot_product_attention_math"]
        assert sum(q[2] == k[2] == handle.layout.tokens for q, k, *_ in calls) == handle.report().dense_calls == 4
        handle.remove()
        assert pipe.transformer.blocks[0].attn1.processor._attention_backend == "_native_math"
    finally:
        pipe.transformer.set_attention_backend("native")  # some releases also make it the default of all models


def mag_cache(pipe):
    if not hasattr(diffusers, "MagCacheConfig"):
        pytest.skip("this diffusers has no MagCache")
    config = diffusers.MagCacheConfig(max_skip_steps=1, num_inference_steps=6, mag_ratios=[1.0] * 6)
    pipe.transformer.enable_cache(config)


@either_order
@pytest.mark.parametrize("cache", [first_block_cache, mag_cache])
def test_a_step_cache_and_the_report_counts_only_what_it_let_run(cache, patch_first):
    stock, pipe, calls = tiny.wan(), tiny.wan(), []
    cache(stock)
    with masked(layout(), dense=calls.append):
        want = generate(stock, steps=6, guidance_scale=1.0)
    handle = set_up(pipe, cache, patch_first, **SPARSE)
    assert_same(generate(pipe, steps=6, guidance_scale=1.0), want)
    assert handle.report().sparse_calls == handle.report().calls == len(calls) < 12
    assert handle.report().notes == ()


def test_a_deep_copy_has_a_patch_of_its_own():
    pipe = tiny.wan()
    dense, want = generate(pipe), with_warm_up(pipe)
    handle = radial_attn.apply(pipe, **WARM_UP)
    generate(pipe, steps=3)
    clone, report = copy.deepcopy(pipe), handle.report()
    handle.remove()
    assert_same(generate(clone), want)
    assert handle.report() == report
    radial_attn.apply(clone).remove()
    assert torch.equal(generate(clone), dense)
    assert "progress_bar" not in vars(clone)


def test_a_handle_or_a_transformer_keeps_nothing_else_alive():
    pipe = tiny.wan()
    handle = radial_attn.apply(pipe, **SPARSE)
    generate(pipe)
    with mock.patch.object(pipe.vae, "uncopyable", threading.Lock(), create=True):
        copy.deepcopy(pipe.transformer)
    transformer, vae, weights = pipe.transformer, weakref.ref(pipe.vae), weakref.ref(pipe.transformer.proj_out)
    del pipe
    gc.collect()
    assert vae() is None
    del transformer
    gc.collect()
    assert weights() is None
    assert handle.report().sparse_calls == 8


def test_a_pickled_transformer_stays_patched():
    model, buffer = tiny.hunyuan_transformer(), io.BytesIO()
    want = expected(model)
    radial_attn.apply(model, **SPARSE)
    torch.save(model, buffer)
    assert_same(forward(torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)), want)


def test_save_pretrained_writes_the_stock_files(tmp_path):
    pipe = tiny.wan22()
    pipe.save_pretrained(tmp_path / "stock")
    radial_attn.apply(pipe, **SPARSE)
    generate(pipe, steps=1)
    pipe.save_pretrained(tmp_path / "patched")
    for file in [tmp_path / "stock/model_index.json", *(tmp_path / "stock").glob("transformer*/*")]:
        assert file.read_bytes() == (tmp_path / "patched" / file.relative_to(tmp_path / "stock")).read_bytes()


def test_a_second_apply_replaces_the_first():
    pipe = tiny.wan()
    dense, want = generate(pipe), with_warm_up(pipe)
    first = radial_attn.apply(pipe, pattern="hunyuan", **SPARSE)
    second = radial_attn.apply(pipe.transformer, **WARM_UP)
    first.remove()
    assert_same(generate(pipe), want)
    assert first.report().calls == 0
    second.remove()
    assert torch.equal(generate(pipe), dense)
    assert "progress_bar" not in vars(pipe)


def test_two_pipelines_that_share_a_transformer():
    first = tiny.wan()
    second, want = diffusers.WanPipeline(**first.components), with_warm_up(first)
    for pipe in (first, second):
        radial_attn.apply(pipe, **WARM_UP)
    for pipe in (first, second):
        assert_same(generate(pipe), want)


def test_two_threads_with_a_pipeline_each():
    pipes = {name: build() for name, (build, _, _) in MODELS.items()}
    wanted = [with_warm_up(pipe, name) for name, pipe in pipes.items()]
    meeting = threading.Barrier(2, timeout=60)

    def work(pipe):
        def meet(*_):  # both threads are inside a patched processor at once
            hook.remove()
            meeting.wait()

        attention = next(
            m for n, m in pipe.transformer.named_modules() if n in ("blocks.0.attn1", "transformer_blocks.0.attn")
        )
        hook = attention.to_q.register_forward_hook(meet)
        radial_attn.apply(pipe, **WARM_UP)
        return generate(pipe)

    with ThreadPoolExecutor(2) as pool:
        for got, want in zip(pool.map(work, pipes.values()), wanted, strict=True):
            assert_same(got, want)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_rerun_after_a_failure_in_mid_attention(error):
    pipe, calls = tiny.wan(), []
    want = with_warm_up(pipe)
    handle = radial_attn.apply(pipe, **WARM_UP)

    def fail(*_):
        calls.append(None)
        if len(calls) == 4:  # in the second step
            raise error

    pipe.transformer.blocks[1].attn1.to_k.register_forward_hook(fail)
    with pytest.raises(error):
        generate(pipe, steps=3, num_frames=9)
    assert torch._C._len_torch_function_stack() == 0
    assert_same(generate(pipe), want)
    assert (handle.report().dense_calls, handle.report().sparse_calls) == (4, 4)


def test_a_checkpointed_backward_uses_the_routes_of_its_own_forward():
    def gradient(model, between=lambda: None):
        model.enable_gradient_checkpointing()
        loss = model(**inputs_for(model)).sample.square().mean()
        between()
        loss.backward()
        return model.blocks[0].attn1.to_q.weight.grad

    def sparse_forward_at_another_size():
        handle.set_step(1, 2)
        forward(model, frames=11, columns=13)

    model = tiny.wan_transformer()
    handle = radial_attn.apply(model, **WARM_UP)
    handle.set_step(0, 2)
    assert distance(gradient(model, sparse_forward_at_another_size), gradient(tiny.wan_transformer())) == 0


def test_a_backward_through_sparse_layers_is_right():
    def gradient(model):
        model(**inputs_for(model)).sample.square().mean().backward()
        return model.blocks[0].attn1.to_q.weight.grad

    with masked(layout()):
        want = gradient(tiny.wan_transformer())
    model = tiny.wan_transformer()
    radial_attn.apply(model, **SPARSE)
    assert_same(gradient(model), want, 1e-4)

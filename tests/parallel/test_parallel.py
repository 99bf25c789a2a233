"""Sequence parallelism in real gloo processes, on loopback."""

import tempfile
from unittest import mock

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import radial_attn
from radial_attn import InputError
from radial_attn.adapters.diffusers import chunked_layers, chunking
from radial_attn.parallel import Shards, ring_attention
from tests import tiny
from tests.adapters.oracle import ADAPTIVE, SPARSE, assert_same, expected, forward, generate, inputs_for
from tests.parallel.processes import ODD, compiled, in_processes, one_rank_fails, run, with_context_parallelism


def any_attention_function():
    def attention(q, k, v):
        return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2)

    torch.manual_seed(0)
    for video, text, heads, dtype in [(11, 0, 1, torch.float32), (13, 3, 5, torch.bfloat16), (12, 1, 12, torch.half)]:
        shards, whole = Shards.of(video), torch.randn(3, 2, video + text, heads, 8).to(dtype)
        mine = torch.cat([shards.take(whole[:, :, :video], 2), whole[:, :, video:]], dim=2)
        got, want = shards.attend(attention, *mine), attention(*whole)
        torch.testing.assert_close(shards.gather(got[:, : shards.size]), want[:, :video])
        torch.testing.assert_close(got[:, shards.size :], want[:, video:])


def transformers():
    any_attention_function()
    for model in (tiny.wan_transformer(num_attention_heads=3), tiny.hunyuan_transformer(num_attention_heads=5)):
        size = {**ODD, "text": (3, 20)}
        dense, sparse, one_token = (
            forward(model, **size),
            expected(model, **size),
            forward(model, frames=1, rows=1, columns=1),
        )
        radial_attn.parallelize(model)
        assert_same(forward(model, **size), dense)
        with radial_attn.apply(model, **SPARSE) as handle:
            tokens_in_a_block = []
            hook = model.proj_out.register_forward_pre_hook(
                lambda _, args, seen=tokens_in_a_block: seen.append(args[0].shape[1])
            )
            assert_same(forward(model, **size), sparse)
            hook.remove()
            assert abs(tokens_in_a_block[0] - 1001 / dist.get_world_size()) < 1
            assert handle.report().sparse_calls == 2
            assert_same(forward(model, frames=1, rows=1, columns=1), one_token)
        assert torch.equal(forward(model, **size), dense)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_any_count_of_heads_and_tokens_equals_one_process(ranks, tmp_path):
    run(ranks, transformers, tmp_path)


def pipelines():
    chunked_blocks()
    for pipe, size in [(tiny.wan22(), {}), (tiny.wan_ti2v(), {"height": 256, "width": 352}), (tiny.hunyuan(), {})]:
        radial_attn.apply(pipe, **{**SPARSE, "dense_steps": 1})
        want = generate(pipe, **size)
        radial_attn.parallelize(pipe)
        assert_same(generate(pipe, **size), want)
    image_to_video = tiny.hunyuan_transformer(image_condition_type="token_replace")
    for model in (tiny.wan_vace().transformer, image_to_video):
        radial_attn.apply(model, **SPARSE)
        sizes = [ODD, {"frames": 2}]  # in the second, the first frame ends inside the second rank's tokens
        wanted = [forward(model, **size) for size in sizes]
        radial_attn.parallelize(model)
        for size, want in zip(sizes, wanted, strict=True):
            assert_same(forward(model, **size), want)


def adaptive():
    for model in (tiny.wan_transformer(num_attention_heads=3), tiny.hunyuan_transformer(num_attention_heads=5)):
        model.double()  # in float32, the rounding of a shard can move a token to another block
        handle = radial_attn.apply(model, pattern="adaptive", backend="reference", dense_steps=0, dense_layers=0)
        want = forward(model, **ODD, text=(3, 20))
        radial_attn.parallelize(model)
        assert_same(forward(model, **ODD, text=(3, 20)), want)
        assert handle.report().sparse_calls == handle.report().calls
    gradients()


def gradients():
    """Of the weights and the latents, from two forwards under checkpointing. Wan's one head leaves a rank with none."""

    def computed(model):
        inputs = [inputs_for(model, **size, text=(3, 20)) for size in ({**ODD, "frames": 5}, {"frames": 2})]
        latents = [own["hidden_states"].requires_grad_() for own in inputs]
        loss = sum(model(**own, return_dict=False)[0].square().mean() for own in inputs)
        grads = torch.autograd.grad(loss, [*latents, *model.parameters()], materialize_grads=True)
        return torch.cat([grad.flatten() for grad in grads])

    for model in (tiny.wan_transformer(num_attention_heads=1), tiny.hunyuan_transformer(num_attention_heads=3)):
        model.double().enable_gradient_checkpointing()
        handle = radial_attn.apply(model, **ADAPTIVE)
        want = computed(model)
        radial_attn.parallelize(model)
        assert_same(computed(model), want)
        handle.remove()
        if dist.get_rank() == 0:  # no hook is left to wait for the other rank
            computed(model)


def test_the_adaptive_pattern_and_its_gradients_equal_one_process(tmp_path):
    run(2, adaptive, tmp_path)


def lora_after_parallelize():
    def add_lora(model):
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "proj_out"], init_lora_weights=False))
        return model

    model = tiny.hunyuan_transformer()
    radial_attn.apply(model, **SPARSE)
    radial_attn.parallelize(model)
    assert_same(forward(add_lora(model)), expected(add_lora(tiny.hunyuan_transformer())))


def chunked_blocks():
    for model in (tiny.wan_transformer(), tiny.hunyuan_transformer()):
        want = expected(model, **ODD)
        radial_attn.apply(model, **SPARSE)
        radial_attn.parallelize(model)
        with mock.patch.object(chunked_layers, "_FEWEST_TOKENS", 167), chunking.chunk_blocks(model):
            assert_same(forward(model, **ODD), want)  # the ranks with 334 tokens have two chunks, and the last has one


def test_pipelines_equal_one_process(tmp_path):
    run(3, pipelines, tmp_path)


def compiled_with_gradients():
    """One head leaves a rank with none, and a compiler would merge that rank's empty exchanges."""
    compiled()
    shards, generator = Shards.of(5), torch.Generator().manual_seed(0)
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 1, shards.size, 1, 4, generator=generator))
    attend = torch.compile(lambda *tensors: shards.attend(torch.addcmul, *tensors) * 1, backend="aot_eager")
    got, want = (torch.autograd.grad(f(q, k, v).square().sum(), (q, k, v)) for f in (attend, torch.addcmul))
    assert_same(torch.cat(got), torch.cat(want))


@pytest.mark.slow
def test_compiled_blocks(tmp_path):
    run(2, compiled_with_gradients, tmp_path)


def refusals():
    model = tiny.wan_transformer()
    radial_attn.parallelize(model)
    with pytest.raises(InputError, match="same seed"):
        forward(model, seed=dist.get_rank())
    with pytest.raises(InputError, match="different noise, prompts or sizes"):
        forward(model, frames=3 + dist.get_rank())
    radial_attn.parallelize(ring := tiny.wan_transformer(), ring_degree=2)
    with pytest.raises(InputError, match="ring attention has no gradients"):
        ring(**inputs_for(ring))
    x, layout = torch.ones(1, 64, 1, 8, requires_grad=True), radial_attn.BlockLayout.full(128)
    with pytest.raises(InputError, match="ring_attention has no gradients"):
        ring_attention(x, x, x, layout, Shards.of(128), 2)
    model.enable_cache(diffusers.FirstBlockCacheConfig())
    with pytest.raises(InputError, match="step cache"):
        forward(model)


def context_parallelism():
    want = expected(tiny.wan_transformer())
    first, second = tiny.wan_transformer(), with_context_parallelism(tiny.wan_transformer(), ulysses_degree=2)
    handles = [radial_attn.apply(model, **SPARSE) for model in (first, second)]
    with_context_parallelism(first, ulysses_degree=2)
    for model, handle in zip((first, second), handles, strict=True):
        assert_same(forward(model), want)
        assert handle.report().sparse_calls == 2
    with pytest.raises(InputError, match="no gradients"):
        first(**inputs_for(first))
    radial_attn.parallelize(first)
    with pytest.raises(InputError, match="use only one"):
        forward(first)


@pytest.mark.parametrize("work", [refusals, context_parallelism, lora_after_parallelize])
def test_on_two_ranks(work, tmp_path):
    run(2, work, tmp_path)


def test_a_rank_that_fails_ends_the_others(tmp_path):
    codes, errors = in_processes(3, one_rank_fails, tmp_path)  # it waits less long than the group's own timeout
    assert codes == [1, 1, 1]
    assert "ZeroDivisionError" in errors


def test_refusals_in_one_process(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    model = tiny.wan_transformer()
    with pytest.raises(InputError, match="torchrun"):
        radial_attn.parallelize(model)
    assert not model._forward_pre_hooks
    with pytest.raises(InputError, match="covers HunyuanVideo, Wan, Wan VACE, not Mochi"):
        radial_attn.parallelize(tiny.mochi())


def quality_settings():
    model, size = tiny.hunyuan_transformer(num_attention_heads=3), {**ODD, "text": (3, 20)}
    handle = radial_attn.apply(model, min_recall=0.5, far_field=True, measure=True, **SPARSE)
    want, whole = forward(model, **size), handle.report().recall
    with tempfile.TemporaryDirectory() as folder:
        handle.save_calibration(file := f"{folder}/saved")
        handle = radial_attn.apply(model, min_recall=0.5, far_field=True, measure=True, **SPARSE)
        radial_attn.parallelize(model)
        with pytest.warns(UserWarning, match="its own share of the heads"):
            assert_same(forward(model, **size), want)
        mine = slice(2, 3) if dist.get_rank() else slice(0, 2)
        assert handle.report().recall.mean[0] == pytest.approx(whole.mean[0][mine], abs=1e-4)
        with pytest.raises(InputError, match="calibrate in one process"):
            handle.save_calibration(file)
        radial_attn.apply(model, min_recall=0.5, calibration=file, **SPARSE)
    with pytest.raises(InputError, match="calibration does not run under sequence parallelism"):
        forward(model, **size)


def test_a_budget_and_the_far_field_equal_one_process(tmp_path):
    run(2, quality_settings, tmp_path)

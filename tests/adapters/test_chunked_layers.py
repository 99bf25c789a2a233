"""`chunk_blocks` on the families after Wan: the same result, from a block that never makes its widest tensors whole."""

from functools import partial

import pytest
import torch

import radial_attn
from radial_attn.adapters.diffusers import stock_code
from radial_attn.adapters.diffusers.model_tree import find_modules
from radial_attn.benchmark.estimate.memory import MemoryModel
from radial_attn.benchmark.estimate.workload import Workload
from radial_attn.families import PRESETS, family_of
from tests import tiny
from tests.adapters import newer_cases
from tests.adapters.cases import CASES
from tests.adapters.features import first_block_cache, group_offload, load_lora, sequential_offload
from tests.adapters.oracle import SPARSE, assert_same, distance, forward, generate, untimed
from tests.adapters.test_chunking import SMALL, VIDEO, small_chunks, tokens_seen_by  # noqa: F401

BATCH = {**SMALL, "text": (3, 20)}


def pipeline_and_run(name):
    if name in CASES:
        build, arguments, _ = CASES[name]
        return (pipe := build()), partial(generate, pipe, **arguments)
    pipe, arguments, _ = newer_cases.case(name)
    return pipe, partial(newer_cases.run, pipe, **arguments)


@pytest.mark.parametrize(
    "name", ["hunyuan", "hunyuan15", "mochi", "ltx2", "minimax-h3", "framepack", "chronoedit", "wan-animate"]
)
def test_a_patched_pipeline_gives_the_same_latents_from_four_chunks(name):
    pipe, run = pipeline_and_run(name)
    block = find_modules(pipe.transformer, family_of(pipe.transformer).block_paths[0])[0]
    seen = tokens_seen_by(getattr(block, "ff", None) or block.ffn)
    handle = radial_attn.apply(pipe, **SPARSE)
    want, report, whole = run(), untimed(handle), seen.copy()
    seen.clear()
    radial_attn.chunk_blocks(pipe)
    assert_same(run(), want)
    assert (len(seen), sum(seen)) == (4 * len(whole), sum(whole)) and untimed(handle) == report


@pytest.mark.parametrize("condition", [None, "token_replace"])
@pytest.mark.parametrize("size", [BATCH, {"frames": 1, "rows": 5, "columns": 7}], ids=["video", "a chunk of text"])
def test_hunyuans_norms_and_single_blocks_see_chunks(condition, size):
    model = tiny.hunyuan_transformer(image_condition_type=condition, mlp_ratio=2.0)
    single, want = model.single_transformer_blocks[0], forward(model, **size)
    layers = single.proj_mlp, single.proj_out, single.attn.norm_q, single.attn.norm_k
    seen, before = [tokens_seen_by(layer) for layer in layers], set(vars(single))
    with radial_attn.chunk_blocks(model):
        assert_same(forward(model, **size), want)
    assert seen == [[63, 64, 64, 64] if size is BATCH else [19, 20, 20]] * 4 and set(vars(single)) == before


def test_hooked_or_changed_code_runs_whole(monkeypatch):
    model = tiny.hunyuan_transformer()
    single, want = model.single_transformer_blocks[0], forward(model, **SMALL)
    seen = tokens_seen_by(single.proj_mlp), tokens_seen_by(single.attn.norm_q)
    radial_attn.chunk_blocks(model)
    with monkeypatch.context() as later_diffusers:
        for name in (type(single).__name__, type(single.attn.processor).__name__):
            later_diffusers.setitem(stock_code.CHECKSUMS, name, {0})
        assert_same(forward(model, **SMALL), want)
    for layer in (single.attn, single.act_mlp):
        layer.register_forward_hook(lambda *_: None)
    assert_same(forward(model, **SMALL), want)
    assert seen == ([255, 255], [255, 255])


@pytest.mark.parametrize("feature", [load_lora, group_offload, sequential_offload, first_block_cache])
def test_with_another_feature(feature):
    plain, chunked = tiny.hunyuan(), tiny.hunyuan()
    radial_attn.chunk_blocks(chunked)
    seen = tokens_seen_by(chunked.transformer.single_transformer_blocks[0].proj_out)
    for pipe in (plain, chunked):
        feature(pipe)
    assert_same(generate(chunked, **VIDEO), generate(plain, **VIDEO))
    assert set(seen) == {66}


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.filterwarnings("ignore:on a CPU")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fused_8_bit_blocks_round_each_token_as_they_do_whole(format, device):
    pytest.importorskip("comfy_kitchen")
    model = tiny.hunyuan_transformer(attention_head_dim=64).to(device, torch.bfloat16)
    exact = forward(model, **BATCH)
    radial_attn.quantize_linears(model, format, device=device)
    want, seen = forward(model, **BATCH), tokens_seen_by(model.single_transformer_blocks[0].proj_out)
    radial_attn.chunk_blocks(model)
    assert_same(forward(model, **BATCH), want, distance(want, exact) / 10)
    assert seen == [63, 64, 64, 64]


@pytest.mark.parametrize("name", ["hunyuan", "hunyuan-i2v"])
def test_hunyuan_needs_little_over_half_the_memory(name):
    activations = MemoryModel(Workload.of(PRESETS[name])).activations
    assert activations(True).peak < 0.56 * activations(False).peak

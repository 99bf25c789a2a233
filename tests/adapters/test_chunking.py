"""`chunk_blocks` gives the same result from smaller tensors, beside the other things that are done to a model."""

import copy
import pickle
from types import SimpleNamespace

import diffusers
import pytest
import torch
from torch._dynamo.utils import counters

import radial_attn
from radial_attn import InputError
from radial_attn.adapters.diffusers import chunked_layers
from radial_attn.adapters.diffusers.chunking import chunk_blocks
from tests import tiny
from tests.adapters.features import first_block_cache, group_offload, load_lora, sequential_offload
from tests.adapters.oracle import SPARSE, assert_same, distance, expected, forward, generate, inputs_for, untimed

SMALL = {"frames": 3, "rows": 7, "columns": 11}  # 231 tokens, which four chunks cannot share evenly
VIDEO = {"height": 64, "width": 96, "num_frames": 37}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_layers, "_FEWEST_TOKENS", 15)


def tokens_seen_by(module):
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    return seen


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("build", [tiny.wan_transformer, lambda: tiny.wan_vace().transformer], ids=["wan", "vace"])
def test_only_self_attention_sees_all_tokens(build, mode):
    model, size = build(), {**SMALL, "text": (3, 20)}
    block, want = getattr(model, "vace_blocks", model.blocks)[1], forward(model, **size)
    before, attention, feed_forward = set(vars(block)), tokens_seen_by(block.attn1), tokens_seen_by(block.ffn)
    with chunk_blocks(model), mode():
        assert_same(forward(model, **size), want)
    assert (attention, feed_forward) == ([231], [57, 58, 58, 58])
    assert set(vars(block)) == before and torch.equal(forward(model, **size), want) and feed_forward[4:] == [231]


def test_a_timestep_for_each_token_is_chunked_too():
    model = tiny.wan_transformer()
    inputs = inputs_for(model, **SMALL) | {"timestep": torch.linspace(0, 999, 231)[None]}
    with torch.no_grad():
        want = model(**inputs).sample
        chunk_blocks(model)
        assert_same(model(**inputs).sample, want)


def test_short_clips_and_gradients_run_whole():
    chunk_blocks(model := tiny.wan_transformer())
    seen = tokens_seen_by(model.blocks[0].ffn)
    forward(model, frames=1, rows=1, columns=29)
    model(**inputs_for(model, **SMALL)).sample.sum().backward()
    assert seen == [29, 231]


@pytest.mark.parametrize("feature", [load_lora, group_offload, sequential_offload, first_block_cache])
def test_with_the_patch_and_another_feature(feature, recwarn):
    plain, chunked = tiny.wan(), tiny.wan()
    undo, seen = chunk_blocks(chunked), tokens_seen_by(chunked.transformer.blocks[1].ffn)
    for pipe in (plain, chunked):
        feature(pipe)
    stock, handles = generate(plain, **VIDEO), [radial_attn.apply(pipe, **SPARSE) for pipe in (plain, chunked)]
    assert_same(generate(chunked, **VIDEO), generate(plain, **VIDEO))
    assert set(seen) == {60} and untimed(handles[0]) == untimed(handles[1])
    assert not [warning for warning in recwarn if "bypassed" in str(warning.message)]
    handles[1].remove()
    undo.close()
    assert torch.equal(generate(chunked, **VIDEO), stock) and seen[-1] == 240


def cache_cross_attention(pipe):
    """It would hand one chunk's output to the next."""
    settings = {"cross_attention_block_skip_range": 2, "cross_attention_timestep_skip_range": (0, 1001)}
    config = diffusers.PyramidAttentionBroadcastConfig(**settings, current_timestep_callback=lambda: 500)
    pipe.transformer.enable_cache(config)


def offload_layers(pipe):
    """With a stream, each layer is fetched by the one that ran before it, so none may run twice in a forward."""
    group_offload(pipe, offload_type="leaf_level")


@pytest.mark.parametrize("feature", [cache_cross_attention, offload_layers])
def test_a_block_runs_whole_if_its_layers_expect_one_call_in_a_forward(feature):
    plain, chunked = tiny.wan(), tiny.wan()
    chunk_blocks(chunked)
    seen = tokens_seen_by(chunked.transformer.blocks[1].ffn)
    for pipe in (plain, chunked):
        feature(pipe)
    assert_same(generate(chunked, **VIDEO), generate(plain, **VIDEO))
    assert set(seen) == {240}


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.filterwarnings("ignore:on a CPU")
def test_8_bit_linears_round_each_token_as_they_do_whole(format):
    pytest.importorskip("comfy_kitchen")
    model = tiny.wan_transformer().bfloat16()
    exact = forward(model, **SMALL)
    radial_attn.quantize_linears(model, format, device="cpu")
    want = forward(model, **SMALL)
    chunk_blocks(model)
    assert_same(forward(model, **SMALL), want, distance(want, exact) / 10)


def test_a_compiled_block_runs_whole_in_one_graph(graphs):
    model = tiny.wan_transformer()
    want = expected(model)
    chunk_blocks(model)
    radial_attn.apply(model, compile=True, **SPARSE)
    assert_same(forward(model), want)
    assert (graphs.frame_count, dict(counters["graph_break"])) == (1, {})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights_in_chunks(duplicate):
    chunk_blocks(model := tiny.wan_transformer())
    want, twin = forward(model, **SMALL), duplicate(model)
    model.blocks[0].scale_shift_table.data.zero_()
    seen = tokens_seen_by(twin.blocks[0].ffn)
    assert torch.equal(forward(twin, **SMALL), want) and len(seen) == 4


def test_what_cannot_be_chunked_is_refused_and_left_alone():
    with pytest.raises(InputError, match=r"covers .*Wan VACE.*, not LTXVideoTransformer3DModel"):
        chunk_blocks(tiny.ltx())
    pipe = tiny.wan22()
    first_block_cache(SimpleNamespace(transformer=pipe.transformer_2))
    with pytest.raises(InputError, match="before you turn on offloading or a step cache"):
        chunk_blocks(pipe)
    assert "forward" not in vars(pipe.transformer.blocks[0])
    pipe.transformer_2.disable_cache()
    chunk_blocks(pipe)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "shape", "share"),
    [
        (tiny.wan_transformer, {"num_attention_heads": 40, "ffn_dim": 13824}, 0.85),
        (tiny.hunyuan_transformer, {"num_attention_heads": 24, "mlp_ratio": 4.0}, 0.6),
    ],
    ids=["wan", "hunyuan"],
)
def test_a_full_size_block_needs_less_memory_on_a_gpu(build, shape, share, monkeypatch):
    monkeypatch.undo()
    model = build(attention_head_dim=128, num_layers=1, **shape).to("cuda", torch.bfloat16)

    def run():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return forward(model, frames=21, rows=45, columns=80).cpu(), torch.cuda.max_memory_allocated() - before

    want, whole = run()
    chunk_blocks(model)
    got, chunked = run()
    print(f"{whole / 2**30:.2f} GiB whole, {chunked / 2**30:.2f} in chunks; the same bits: {torch.equal(got, want)}")
    assert_same(got, want, 3e-3)
    assert chunked < share * whole

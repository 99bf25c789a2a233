"""Sizes and batches on which other implementations have failed people."""

import pytest
import torch

import radial_attn
from tests import tiny
from tests.adapters.oracle import SPARSE, assert_same, expected, forward, generate, inputs_for, masked


@pytest.mark.parametrize(
    "size", [(480, 832, 81), (480, 832, 5), (384, 640, 81), (432, 768, 61), (544, 960, 81), (16, 16, 1), (48, 16, 9)]
)
def test_wan_runs_at_real_sizes_and_every_token_sees_its_own_position(size):
    height, width, frames = size[0] // 16, size[1] // 16, (size[2] - 1) // 4 + 1
    model = tiny.wan_transformer(num_layers=1, num_attention_heads=1, attention_head_dim=8)
    attention, seen = model.blocks[0].attn1, {}
    torch.nn.init.zeros_(attention.norm_q.weight)  # even weights: each output is the mean of the values that it saw
    attention.to_v.register_forward_hook(lambda module, args, out: seen.update(values=out[0]))
    attention.to_out[0].register_forward_pre_hook(lambda module, args: seen.update(out=args[0][0]))
    handle = radial_attn.apply(model, pattern="radial", backend="reference", dense_steps=0, dense_layers=0)
    assert forward(model, frames=frames, rows=height, columns=width).isfinite().all()

    kept, frame = handle.layout.to_dense(), height * width
    block = torch.arange(frames * frame) // 128
    sums = torch.zeros(len(kept), 8, dtype=torch.float64).index_add(0, block, seen["values"].double())
    means = (kept.double() @ sums) / (kept.double() @ block.bincount().double())[:, None]
    assert_same(seen["out"], means[block], 1e-5)
    for distance in range(1, min(frames, 2 ** frame.bit_length() // 128)):  # thinning keeps all of these
        assert kept[block[distance * frame :], block[: -distance * frame]].all()
        assert kept[block[: -distance * frame], block[distance * frame :]].all()


def test_a_density_target_holds_at_each_size_and_its_floor_is_explained():
    model, stock = tiny.wan_transformer(), tiny.wan_transformer()
    handle = radial_attn.apply(model, **SPARSE, density=0.5)
    for frames in (7, 9):
        size = {"frames": frames, "rows": 20, "columns": 25}
        got = forward(model, **size)
        assert handle.report().density <= 0.5 < radial_attn.radial_layout(frames, 500, block_size=64).density
        with masked(handle.layout):
            assert_same(got, forward(stock, **size))
    radial_attn.apply(model, **SPARSE, density=0.1)
    with pytest.raises(radial_attn.InputError, match=r"18 frames of 3840 tokens.*the first frame.*lowest is 0\.1"):
        forward(model, frames=18, rows=48, columns=80)  # 768x1280x69


def test_a_density_that_no_mask_comes_near_is_noted():
    model = tiny.wan_transformer()
    radial_attn.apply(model, **{**SPARSE, "block_size": 128}, density=0.6)
    with pytest.warns(UserWarning, match=r"density=0\.6 gives 0\.458"):
        forward(model, frames=33, rows=16, columns=16)


def test_two_sizes_and_two_models_in_one_process():
    sizes = [{}, {"frames": 11, "rows": 8, "columns": 13}, {"frames": 9}]  # the first two have as many tokens
    models = [tiny.wan_transformer(), tiny.hunyuan_transformer()]
    runs = [(model, size, expected(model, **size)) for size in sizes for model in models]
    for model in models:
        radial_attn.apply(model, **SPARSE)
    for model, size, want in runs + runs[:2]:
        assert_same(forward(model, **size), want)


def test_a_batch_of_hunyuan_prompts_equals_its_items_one_by_one():
    pipe, prompts = tiny.hunyuan(), ["a", "a dog on a long road"]
    noise = inputs_for(pipe.transformer, text=(1, 1))["hidden_states"]
    radial_attn.apply(pipe, **SPARSE)
    singly = [generate(pipe, prompt=prompt, latents=noise[i : i + 1]) for i, prompt in enumerate(prompts)]
    assert_same(generate(pipe, prompt=prompts, latents=noise), torch.cat(singly))
    twice = generate(pipe, prompt=prompts[1], latents=noise.flip(0), num_videos_per_prompt=2)
    assert_same(twice[:1], singly[1])
    assert_same(twice[1:], generate(pipe, prompt=prompts[1], latents=noise[:1]))

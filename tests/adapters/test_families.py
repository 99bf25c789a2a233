"""Every supported pipeline against stock attention with the token mask, and families that users describe."""

from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video_image2video import DEFAULT_PROMPT_TEMPLATE
from torch.utils._python_dispatch import TorchDispatchMode

import radial_attn
from radial_attn import Family, InputError, TokenGrid
from tests import tiny
from tests.adapters.cases import (
    CASES,
    LTX_SIZE,
    NO_LENGTH,
    PICTURE,
    Homemade,
    hunyuan15,
    ltx_as,
)
from tests.adapters.oracle import FRAME, FRAMES, SPARSE, assert_same, distance, forward, generate, layout, masked


@pytest.mark.parametrize("name", CASES)
def test_a_pipeline_equals_stock_attention_with_the_token_mask(name):
    build, arguments, mask = CASES[name]
    pipe = build()
    dense = generate(pipe, **arguments)
    with masked(mask, least=FRAMES * FRAME):
        want = generate(pipe, **arguments)
    with radial_attn.apply(pipe, **SPARSE) as handle:
        got = generate(pipe, **arguments)
    assert handle.layout == mask
    assert mask.density < 0.65
    assert distance(got, want) < min(2e-5, distance(dense, want) / 30)
    assert handle.report().sparse_calls == handle.report().calls > 0


def test_ltx_windows_are_the_video_and_the_frames_after_them_are_seen_by_everything():
    if not hasattr(diffusers, "LTXI2VLongMultiPromptPipeline"):
        pytest.skip("this diffusers has no LTXI2VLongMultiPromptPipeline")
    pipe, grids = ltx_as("LTXI2VLongMultiPromptPipeline")(), []
    arguments = {**LTX_SIZE, "cond_image": PICTURE, "temporal_tile_size": 104, "temporal_overlap": 16, "steps": 3}
    with masked(layout(FRAME, decay=1)):
        want = generate(pipe, **arguments)
    handle = radial_attn.apply(pipe, **SPARSE)
    assert_same(generate(pipe, **arguments), want, 2e-5)
    pipe.transformer.register_forward_hook(lambda *_: grids.append(handle.report().grid))
    generate(pipe, **{**arguments, "temporal_tile_size": 64})
    assert list(dict.fromkeys(grids)) == [TokenGrid(8, FRAME, FRAME), TokenGrid(7, FRAME, 3 * FRAME)]


def test_ltx_conditioning_frames_at_both_ends():
    model, times = tiny.ltx().transformer, torch.tensor([5.0, *range(FRAMES), 0, 1])
    tokens, generator = len(times) * FRAME, torch.Generator().manual_seed(0)
    inputs = {
        "hidden_states": torch.randn(1, tokens, 8, generator=generator),
        "encoder_hidden_states": torch.randn(1, 4, tiny.WIDTH, generator=generator),
        "encoder_attention_mask": torch.ones(1, 4),
        "timestep": torch.tensor([500.0]),
        "video_coords": torch.cartesian_prod(times, torch.arange(8.0), torch.arange(11.0)).T[None],
    }
    mask = radial_attn.radial_layout(FRAMES, FRAME, 2 * FRAME, decay_factor=1, block_size=64, leading_tokens=FRAME)
    kept = mask.to_token_mask()
    for seen in (kept, kept.T):
        assert seen[:FRAME].all() and seen[-2 * FRAME :].all() and mask.density < 0.7
    with torch.no_grad():
        with masked(mask):
            want = model(**inputs).sample
        handle = radial_attn.apply(model, **SPARSE)
        assert_same(model(**inputs).sample, want)
    assert handle.layout == mask


def test_hunyuan_image_to_video_takes_more_than_256_text_tokens():
    pipe = tiny.hunyuan_i2v()
    template = {**DEFAULT_PROMPT_TEMPLATE, "double_return_token_id": 3}  # older releases look for this token
    arguments = {"image": PICTURE, "max_sequence_length": 600, "prompt_template": template}
    with radial_attn.apply(pipe, **SPARSE) as handle:
        got = generate(pipe, **arguments)
    text = handle.report().grid.text_tokens
    with masked(layout(text, decay=1)):
        assert_same(got, generate(pipe, **arguments))
    assert text > 256


def test_the_control_branch_of_vace_has_its_own_dense_first_layer():
    pipe = tiny.wan_vace()
    with masked(layout(), dense=lambda call: call % 2 == 0):  # two control blocks, then two main ones
        want = generate(pipe, steps=1)
    with radial_attn.apply(pipe, **{**SPARSE, "dense_layers": 1}):
        assert_same(generate(pipe, steps=1), want)


def test_hunyuan15_builds_no_square_mask_in_sparse_layers():
    class Largest(TorchDispatchMode):
        entries = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.dtype == torch.bool and not out.is_meta:
                self.entries = max(self.entries, out.numel())
            return out

    pipe = hunyuan15()
    with Largest() as stock:
        generate(pipe, steps=1, **NO_LENGTH)
    with radial_attn.apply(pipe, **SPARSE), Largest() as patched:
        generate(pipe, steps=1, **NO_LENGTH)
    assert patched.entries < (FRAMES * FRAME) ** 2 / 10 < stock.entries / 10


def test_the_example_in_the_docs_describes_a_real_model():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    sizes = {**tiny._SHAPE, "cross_attention_dim": 32, "caption_channels": tiny.WIDTH}
    model = tiny.seeded(diffusers.AllegroTransformer3DModel)(**sizes)
    with masked(radial_attn.radial_layout(25, FRAME, decay_factor=1), dense=lambda call: call == 0):
        want = forward(model, frames=25)
    names = {"pipe": model}
    exec(page.split("## Adding a model")[1].split("```python")[1].split("```")[0], names)
    names["handle"].set_step(9, 10)
    assert_same(forward(model, frames=25), want)
    assert names["handle"].report().sparse_calls == 1


HOMEMADE = Family("homemade", ("layers.*.attn",), lambda config, inputs: TokenGrid(*inputs["video"].shape[1:3]))


class Calls:
    """A processor that gives torch's attention the stated keywords, with `kv_heads` heads of keys."""

    def __init__(self, kv_heads=2, **keywords):
        self.kv_heads, self.keywords = kv_heads, keywords

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        q = attn.to_q(hidden_states).unflatten(2, (2, 16)).transpose(1, 2)
        k = v = q[:, : self.kv_heads]
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=attention_mask, **self.keywords)
        return out.transpose(1, 2).flatten(2)


def homemade(processor=None):
    model = tiny.seeded(Homemade)().requires_grad_(False)
    for layer in model.layers if processor else ():
        layer.attn.set_processor(processor)
    return model, torch.randn(2, FRAMES, FRAME, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("processor", [None, Calls(scale=0.7), Calls(kv_heads=1, enable_gqa=True)])
def test_a_family_that_the_user_describes(processor):
    model, video = homemade(processor)
    with masked(layout(decay=1)):
        want = model(video)
    with radial_attn.apply(model, family=HOMEMADE, **SPARSE) as handle:
        assert_same(model(video), want)
    assert (handle.report().model, handle.report().sparse_calls) == ("homemade", 2)


def test_padding_at_the_end_is_honoured_and_a_gap_is_refused():
    model, video = homemade(Calls())
    mask = (torch.arange(FRAMES * FRAME) < torch.tensor([[1100], [1130]]))[:, None, None]
    with masked(layout(decay=1)):
        want = model(video, mask)
    radial_attn.apply(model, family=HOMEMADE, **SPARSE)
    assert_same(model(video, mask), want)
    mask[1, ..., 500] = False
    with pytest.raises(InputError, match="mid-sequence"):
        model(video, mask)


@pytest.mark.parametrize(
    ("keywords", "mask", "cause"),
    [
        ({"is_causal": True}, None, "causal"),
        ({"dropout_p": 0.1}, None, "dropout"),
        ({}, torch.zeros(2, 1, 1, FRAMES * FRAME), "boolean key-padding"),
        ({}, torch.ones(FRAMES * FRAME, FRAMES * FRAME, dtype=torch.bool), "boolean key-padding"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_the_first_dense_step(keywords, mask, cause):
    model, video = homemade(Calls(**keywords))
    radial_attn.apply(model, family=HOMEMADE, **{**SPARSE, "dense_steps": 5}).set_step(0, 10)
    with pytest.raises(InputError, match=cause):
        model(video, mask)


def test_a_wrong_description_is_refused():
    model, video = homemade()
    with pytest.raises(InputError, match=r"no attention modules .* blocks\.\*\.attn"):
        radial_attn.apply(model, family=Family("x", ("blocks.*.attn",), HOMEMADE.grid))
    with pytest.raises(InputError, match="tuple"):
        Family("x", "layers.*.attn", HOMEMADE.grid)
    radial_attn.apply(model, family=Family("x", HOMEMADE.attention, lambda *_: TokenGrid(12, FRAME)), **SPARSE)
    with pytest.raises(InputError, match="1056 tokens"):
        model(video)


def test_an_unsupported_model_is_refused_by_name_with_the_supported_ones():
    with pytest.raises(InputError, match=r"Homemade is not .*HunyuanVideoTransformer3DModel.*WanTransformer3DModel"):
        radial_attn.apply(Homemade())
    with pytest.raises(InputError, match="DDPMPipeline, which has no transformer"):
        radial_attn.apply(diffusers.DDPMPipeline(unet=None, scheduler=diffusers.DDPMScheduler()))
    with pytest.raises(InputError, match="loaded diffusers pipeline"):
        radial_attn.apply("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")

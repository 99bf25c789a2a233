"""Every supported pipeline against stock attention with the token mask, and families that users describe."""

from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import Attention
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video_image2video import DEFAULT_PROMPT_TEMPLATE
from diffusers.pipelines.ltx.pipeline_ltx_condition import LTXVideoCondition
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import radial_attn
from radial_attn import Family, InputError, TokenGrid
from tests import tiny
from tests.adapters.oracle import FRAME, FRAMES, SPARSE, assert_same, distance, forward, generate, layout, masked

PICTURE = Image.linear_gradient("L").resize((176, 128)).convert("RGB")
DOUBLE = {"height": 256, "width": 352}
LTX_SIZE = {**DOUBLE, "num_frames": 97}
NO_LENGTH = {"max_sequence_length": None}
TWO_PROMPTS = {"prompt": ["a cat", "a dog on a long road"]}


def hunyuan15():
    pipe = tiny.hunyuan15()
    pipe.tokenizer_max_length, pipe.tokenizer_2_max_length, pipe.vision_num_semantic_tokens = 40, 8, 9
    return pipe


def ltx_as(name):
    return lambda: getattr(diffusers, name)(**tiny.ltx().components)


# The pipeline, its arguments, and the layout that its preset must give.
CASES = {
    "wan": (tiny.wan, TWO_PROMPTS, layout()),
    "wan-experts": (tiny.wan22, {"steps": 3}, layout(decay=0.8)),
    "wan-i2v": (tiny.wan_i2v, {"image": PICTURE, **NO_LENGTH}, layout()),
    "wan-first-last": (tiny.wan_flf2v, {"image": PICTURE, "last_image": PICTURE.rotate(90), **NO_LENGTH}, layout()),
    "wan-v2v": (tiny.wan_v2v, {"video": [PICTURE] * 49, "num_frames": None, "steps": 3}, layout()),
    "wan-5b": (tiny.wan_ti2v, DOUBLE, layout(decay=0.8)),
    "wan-5b-i2v": (lambda: tiny.wan_ti2v(image=True), {"image": PICTURE, **DOUBLE}, layout(decay=0.8)),
    "wan-vace": (tiny.wan_vace, {}, layout()),
    "wan-vace-references": (
        tiny.wan_vace,
        {"reference_images": [PICTURE, PICTURE.rotate(90), PICTURE.rotate(180)]},
        layout(3 * FRAME, text_first=True),
    ),
    "hunyuan": (tiny.hunyuan, TWO_PROMPTS, layout(24, "hunyuan", 0.95)),
    "hunyuan15": (hunyuan15, {"height": 128, "width": 176, **NO_LENGTH, **TWO_PROMPTS}, layout(57, decay=1)),
    "mochi": (tiny.mochi, {"num_frames": 73, **TWO_PROMPTS}, layout(24, decay=1)),
    "cogvideox": (tiny.cogvideox, {}, layout(24, decay=1, text_first=True)),
    "cogvideox-1.5": (
        lambda: tiny.cogvideox(patch_size_t=2),
        {"num_frames": 97},
        layout(24, decay=1, text_first=True),
    ),
    "ltx": (tiny.ltx, LTX_SIZE, layout(decay=1)),
    "ltx-i2v": (ltx_as("LTXImageToVideoPipeline"), {"image": PICTURE, **LTX_SIZE}, layout(decay=1)),
    "ltx-key-frame": (
        ltx_as("LTXConditionPipeline"),
        {"conditions": [LTXVideoCondition(image=PICTURE, frame_index=48)], **LTX_SIZE},
        layout(FRAME, decay=1, text_first=True),
    ),
}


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
    exec(page.split("```python")[1].split("```")[0], names)
    names["handle"].set_step(9, 10)
    assert_same(forward(model, frames=25), want)
    assert names["handle"].report().sparse_calls == 1


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = Attention(32, heads=2, dim_head=16)

    def forward(self, tokens, mask):
        return tokens + self.attn(tokens, attention_mask=mask)


class Homemade(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([Block(), Block()])

    def forward(self, video, mask=None):
        tokens = video.flatten(1, 2)
        for layer in self.layers:
            tokens = layer(tokens, mask)
        return tokens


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

"""A tiny pipeline of each family, with the arguments of a short run."""

import diffusers
import torch
from diffusers.models.attention_processor import Attention
from diffusers.pipelines.ltx.pipeline_ltx_condition import LTXVideoCondition
from PIL import Image

from tests import tiny
from tests.adapters.oracle import FRAME, layout

PICTURE = Image.linear_gradient("L").resize((176, 128)).convert("RGB")
DOUBLE = {"height": 256, "width": 352}
LTX_SIZE = {**DOUBLE, "num_frames": 97}
NO_LENGTH = {"max_sequence_length": None}
TWO_PROMPTS = {"prompt": ["a cat", "a dog on a long road"]}


def encoding_once(pipe):
    """Every run encodes the same pictures, which takes longer than the rest, so the VAE's results are kept."""
    encode, results = pipe.vae.encode, {}

    def encode_once(pixels, **options):
        key = pixels.numpy().tobytes()
        results[key] = results.get(key) or encode(pixels, **options)
        return results[key]

    pipe.vae.encode = encode_once
    return pipe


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
CASES = {name: (lambda build=build: encoding_once(build()), *rest) for name, (build, *rest) in CASES.items()}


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

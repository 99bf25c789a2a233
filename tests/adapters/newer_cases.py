"""The same as cases.py, for the families that need a recent diffusers."""

from functools import partial

import torch

import radial_attn
from radial_attn import TokenGrid
from tests import tiny, tiny_newer
from tests.adapters.cases import LTX_SIZE, PICTURE, encoding_once
from tests.adapters.oracle import FRAME, FRAMES, SIZE

PLAIN = {**SIZE, "max_sequence_length": 24}
LTX = {**LTX_SIZE, "max_sequence_length": 24, "spatio_temporal_guidance_blocks": [1]}
LTX_UNGUIDED = {**LTX, "stg_scale": 0, "audio_stg_scale": 0, "modality_scale": 1, "audio_modality_scale": 1}
KANDINSKY = {**SIZE, "max_sequence_length": 1024}
H3, H3_FRAME, H3_SOUND = {"height": 160, "width": 192, "num_frames": 124}, 30, 414
FRAMEPACK = {**PLAIN, "image": PICTURE, "latent_window_size": FRAMES, "prompt_template": tiny.HUNYUAN_TEMPLATE}
HISTORY = 2 * FRAME + 4 * 6 + 4 * 2 * 3
VIDEO = TokenGrid(FRAMES, FRAME)
AFTER_A_FRAME = TokenGrid(FRAMES - 1, FRAME, FRAME, text_first=True)


def run(pipe, steps=1, prompt="a cat", **arguments):
    """The final latents of the video, and of the sound if there is any, in one row."""
    arguments |= {"prompt": prompt, "generator": torch.Generator().manual_seed(0)}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # some pipelines sample their VAE with no generator
        if type(pipe).__name__.startswith("MiniMaxH3"):
            parts = pipe(num_inference_steps=steps + 1, output=["latents", "audio_latents"], **arguments).values()
        else:
            parts = pipe(num_inference_steps=steps, output_type="latent", **arguments).values()
    return torch.cat([tensor.flatten() for part in parts for tensor in part])


def minimax_h3(**config):
    """Without the blocks that decode."""
    whole = tiny_newer.minimax_h3(**config)
    blocks = whole.blocks
    del blocks.sub_blocks["decode"]
    pipe = blocks.init_pipeline()
    pipe.update_components(**{name: getattr(whole, name) for name in pipe.components}, reference_image_short_edge=64)
    return pipe


def key_frames():
    from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition

    return {"conditions": [LTX2VideoCondition(PICTURE, index, crf=0) for index in (0, 6, -1)], **LTX_UNGUIDED}


def references(**more):
    from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition

    return {"reference_conditions": [LTX2ReferenceCondition([PICTURE] * 17)], **LTX_UNGUIDED, **more}


def h3_references():
    from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference

    return {"references": [MiniMaxH3ImageReference(PICTURE)], **H3}


def h3_grid(others):
    return TokenGrid(37, H3_FRAME, len("a cat") + H3_SOUND + others, text_first=True)


def ltx2(pipeline):
    return partial(tiny_newer.ltx2, pipeline=pipeline)


def skyreels(kind):
    return partial(tiny_newer.skyreels, f"SkyReelsV2{kind}Pipeline")


LABEL = len("<Picture 1>: ") + 2 + 2  # in the text, with the marks round a picture and its own tokens
FACES = {"pose_video": [PICTURE] * 45, "face_video": [PICTURE.resize((16, 16))] * 45, "segment_frame_length": 45}
REASONING = {"enable_temporal_reasoning": True, "num_temporal_reasoning_steps": 9}
# The pipeline, its arguments or a function that makes them, and where its video lies.
NEWER_CASES = {
    "ltx2": (tiny_newer.ltx2, LTX, VIDEO),
    "ltx2.3": (partial(tiny_newer.ltx2, later=True), LTX, VIDEO),
    "ltx2-i2v": (ltx2("LTX2ImageToVideoPipeline"), {"image": PICTURE, "image_crf": 0, **LTX_UNGUIDED}, VIDEO),
    "ltx2-key-frames": (ltx2("LTX2ConditionPipeline"), key_frames, TokenGrid(FRAMES, FRAME, 2 * FRAME)),
    "ltx2-references": (ltx2("LTX2InContextPipeline"), references, TokenGrid(FRAMES, FRAME, 3 * FRAME)),
    "kandinsky5": (tiny_newer.kandinsky5, KANDINSKY, VIDEO),
    "kandinsky5-i2v": (partial(tiny_newer.kandinsky5, image=True), {"image": PICTURE, **KANDINSKY}, VIDEO),
    "kandinsky6": (tiny_newer.kandinsky6, PLAIN, VIDEO),
    "kandinsky6-i2v": (tiny_newer.kandinsky6, {"image": PICTURE, **PLAIN}, TokenGrid(FRAMES, FRAME, FRAME)),
    "minimax-h3": (minimax_h3, H3, h3_grid(0)),
    "minimax-h3-key-frame": (minimax_h3, {"image": PICTURE, **H3}, h3_grid(LABEL + H3_FRAME)),
    "minimax-h3-references": (minimax_h3, h3_references, h3_grid(LABEL + 2 * 3)),
    "wan-animate": (tiny_newer.wan_animate, {"image": PICTURE, "height": 128, "width": 176, **FACES}, AFTER_A_FRAME),
    "chronoedit": (tiny_newer.chronoedit, {"image": PICTURE, **SIZE, **REASONING}, AFTER_A_FRAME),
    "skyreels": (skyreels(""), PLAIN, VIDEO),
    "skyreels-i2v": (skyreels("ImageToVideo"), {"image": PICTURE, **SIZE}, VIDEO),
    "skyreels-forcing": (skyreels("DiffusionForcingImageToVideo"), {"image": PICTURE, **PLAIN}, AFTER_A_FRAME),
    "cosmos1": (partial(tiny_newer.cosmos, "CosmosTextToWorldPipeline"), PLAIN, VIDEO),
    "cosmos2": (
        tiny_newer.cosmos,
        {"video": [PICTURE] * 5, "steps": 2, **PLAIN},
        TokenGrid(11, FRAME, 2 * FRAME, True),
    ),
    "framepack": (tiny_newer.framepack, FRAMEPACK, TokenGrid(FRAMES, FRAME, 16 + 24, leading_tokens=HISTORY)),
}


def case(name):
    build, arguments, grid = NEWER_CASES[name]
    return encoding_once(build()), arguments() if callable(arguments) else arguments, grid


def radial(grid):
    ends = {"text_first": grid.text_first, "leading_tokens": grid.leading_tokens}
    return radial_attn.radial_layout(grid.frames, grid.tokens_per_frame, grid.text_tokens, "wan", 1, 64, **ends)

"""Tiny transformers that have no family."""

import diffusers
import torch

from tests import tiny
from tests.adapters.oracle import FRAME, FRAMES
from tests.tiny import WIDTH

VIDEO, TEXT = FRAMES * FRAME, 24


def noise(*shape):
    return torch.randn(1, *shape, generator=torch.Generator().manual_seed(sum(shape)))


def given(channels=4, channel_axis=1, frames=FRAMES, **more):
    latents = noise(channels, frames, 16, 22).movedim(1, channel_axis)
    return {
        "hidden_states": latents,
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": noise(TEXT, WIDTH),
        **more,
    }


def kandinsky_s2v():
    def places(*sizes):
        return [torch.arange(size) for size in sizes]

    memory = {
        "memory_hidden_states": (noise(1, 16, 22, 4),) * 3,
        "memory_rope_pos": (places(1, 8, 11),) * 3,
        "reference_hidden_states": noise(1, 16, 22, 4),
        "reference_rope_pos": places(1, 8, 11),
    }
    ropes = {
        "visual_rope_pos": places(FRAMES, 8, 11),
        "text_rope_pos": torch.arange(TEXT),
        "audio_rope_pos": torch.arange(49),
    }
    return given(4, 4, audio_hidden_states=noise(49, WIDTH), pooled_projections=noise(WIDTH), **memory, **ropes)


SMALL = {**tiny._SHAPE, "in_channels": 4, "out_channels": 4}
LIKE_WAN = {**tiny._WAN, **SMALL}
JOINT = {**SMALL, "text_embed_dim": WIDTH, "rope_axes_dim": (4, 6, 6)}
PER_FRAME = dict.fromkeys(("timestep", "r_timestep"), torch.full((1, FRAMES), 500.0))
HISTORY = {
    "indices_hidden_states": torch.arange(2, 2 + FRAMES)[None],
    "indices_latents_history_short": torch.arange(2)[None],
    "latents_history_short": noise(4, 2, 16, 22),
}
KANDINSKY = {"in_visual_dim": 4, "out_visual_dim": 4, "model_dim": 32, "ff_dim": 32, "time_dim": 16}
KANDINSKY |= {"axes_dims": (4, 6, 6), "num_visual_blocks": 2}
# The config, the inputs, the tokens beside the video in self-attention, and where that is.
SEARCHED = {
    "AllegroTransformer3DModel": (
        {**SMALL, "cross_attention_dim": 32, "caption_channels": WIDTH}, given(), 0, "transformer_blocks.*.attn1",
    ),
    "AnyFlowTransformer3DModel": (LIKE_WAN, given(4, 2, **PER_FRAME), 0, "blocks.*.attn1"),
    "ConsisIDTransformer3DModel": (
        {**SMALL, "text_embed_dim": WIDTH, "time_embed_dim": 16, "use_rotary_positional_embeddings": True},
        given(4, 2), TEXT, "transformer_blocks.*.attn1",
    ),
    "EasyAnimateTransformer3DModel": (
        {**SMALL, "patch_size": 2, "text_embed_dim": WIDTH, "time_embed_dim": 16, "mmdit_layers": 1},
        given(), TEXT, "transformer_blocks.*.attn1",
    ),
    "HeliosTransformer3DModel": ({**LIKE_WAN, "rope_dim": (4, 6, 6)}, given(**HISTORY), 2 * FRAME, "blocks.*.attn1"),
    "KandinskyS2VTransformer3DModel": (
        {
            **KANDINSKY, **dict.fromkeys(("in_text_dim", "in_text_dim2", "in_audio_dim"), WIDTH),
            "enable_framepack": False, "audio_inject_layers": (0,),
        },
        kandinsky_s2v(), 2 * FRAME, "visual_transformer_blocks.*.self_attention",
    ),
    "MotifVideoTransformer3DModel": (
        {**JOINT, "num_layers": 1, "num_single_layers": 1}, given(encoder_attention_mask=torch.arange(TEXT)[None] < 9),
        TEXT, "transformer_blocks.*.attn, single_transformer_blocks.*.attn",
    ),
    "PAN2Transformer3DModel": ({**JOINT, "num_refiner_layers": 1}, given(), TEXT, "transformer_blocks.*.attn"),
}  # fmt: skip


@tiny.seeded
def build(name, config):
    model = getattr(diffusers, name)(**config).requires_grad_(False)
    for weight in model.parameters():
        if not weight.any():  # gates that start at zero would shut attention out
            weight.normal_(std=0.3)
    return model

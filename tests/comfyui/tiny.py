"""Each model that the node serves, as small as ComfyUI's class allows, with the sequence that its attention sees."""

from dataclasses import dataclass, field, replace

FRAMES, ROWS, COLUMNS, TEXT = 12, 8, 16, 24
FRAME = ROWS * COLUMNS


@dataclass(frozen=True)
class Case:
    """`others` are the fields of the `TokenGrid` beyond the video, and `layers` the calls in one forward."""

    name: str
    config: dict
    latents: list
    conditioning: dict = field(default_factory=dict)
    others: dict = field(default_factory=dict)
    layers: int = 2
    text_width: int = 32


def latent(channels, frames=FRAMES, patch=2):
    return [1, channels, frames, ROWS * patch, COLUMNS * patch]


def noise(*shape):
    return {"randn": shape}


def wan(name, kind, conditioning=None, others=None, layers=2, **config):
    size = {"dim": 64, "ffn_dim": 64, "num_heads": 2, "num_layers": 2, "text_dim": 32, "in_dim": 16, "out_dim": 16}
    config = {"image_model": "wan2.1", "model_type": kind, **size, **config}
    return Case(name, config, [latent(16)], conditioning or {}, others or {}, layers)


def hunyuan(channels, patch, conditioning, others, **config):
    config = {
        "image_model": "hunyuan_video", "in_channels": channels, "out_channels": channels, "vec_in_dim": 8,
        "patch_size": [1, patch, patch], "context_in_dim": 32, "hidden_size": 64, "mlp_ratio": 1.0, "num_heads": 2,
        "depth": 1, "depth_single_blocks": 1, "axes_dim": [8, 12, 12], "theta": 256, "qkv_bias": True, "byt5": False,
        "guidance_embed": True, "meanflow": False, "meanflow_sum": False, "use_cond_type_embedding": False,
        "vision_in_dim": None, **config,
    }  # fmt: skip
    conditioning = {"pooled_output": noise(1, 8), **conditioning}
    others = {"text_tokens": TEXT + others, "text_first": True}
    return Case("HunyuanVideo", config, [latent(channels, patch=patch)], conditioning, others)


PICTURE = noise(*latent(16, 1))
LTX = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32, "cross_attention_dim": 64}
LTX |= {"caption_channels": 32}
LTX_SOUND = {"audio_num_attention_heads": 2, "audio_attention_head_dim": 16, "audio_cross_attention_dim": 32}
LTX_SOUND |= {"connector_attention_head_dim": 16, "connector_num_attention_heads": 2, "rope_type": "split"}
LTX_SOUND |= {"use_middle_indices_grid": True}
KANDINSKY = {"model_dim": 64, "ff_dim": 64, "time_dim": 32, "in_text_dim": 32, "in_text_dim2": 8}
KANDINSKY |= {"num_text_blocks": 1, "num_visual_blocks": 2, "axes_dims": [8, 12, 12]}
MINIMAX = {"hidden_size": 64, "num_layers": 2, "token_refiner_num_layers": 1, "num_attention_heads": 2}
MINIMAX |= {"attention_head_dim": 32, "ffn_hidden_size": 64, "text_dim": 32, "time_embed_hidden_size": 32}
MINIMAX |= {"time_embed_dim": 32, "rope_inv_freq_len": 4}

CASES = {
    "wan": wan("Wan", "t2v"),
    "wan-from-image": wan("Wan", "i2v", {"concat_latent_image": noise(*latent(16))}, in_dim=36),
    "wan2.2-5b": replace(wan("Wan", "t2v", in_dim=48, out_dim=48), latents=[latent(48)]),
    "wan-reference": wan("Wan", "t2v", {"reference_latents": [PICTURE]}, {"leading_tokens": FRAME}, in_dim_ref_conv=16),
    "wan-phantom": wan("Wan", "t2v", {"time_dim_concat": noise(*latent(16, 2))}, {"text_tokens": 2 * FRAME}),
    "vace": wan("Wan VACE", "vace", layers=3, vace_layers=1, vace_in_dim=96),
    "camera": wan("Wan Camera", "camera", in_dim=32),
    "animate": wan("Wan Animate", "animate", {"pose_video_latent": noise(*latent(16, FRAMES - 1))}, in_dim=36),
    "s2v": wan(
        "Wan S2V",
        "s2v",
        {
            "reference_latents": [PICTURE],
            "reference_motion": noise(*latent(16, 19)),
            "audio_embed": noise(1, 25, 1024, 4 * FRAMES),
        },
        {"text_tokens": 2 * FRAME + FRAME // 4 + 4 * FRAME // 16},  # the picture, and motion at three scales
        audio_inject_layers=[0],
    ),
    "humo": wan(
        "Wan HuMo",
        "humo",
        {"reference_latents": [PICTURE], "audio_embed": noise(1, FRAMES, 8, 5, 1280)},
        {"text_tokens": FRAME},
    ),
    "scail": wan(
        "Wan SCAIL",
        "scail",
        {"reference_latents": [PICTURE], "pose_video_latent": noise(*latent(16, patch=1))},
        {"leading_tokens": FRAME, "text_tokens": FRAMES * FRAME // 4},
        in_dim=20,
    ),
    "hunyuan": hunyuan(16, 2, {}, 0),
    "hunyuan-reference": hunyuan(16, 2, {"ref_latent": PICTURE}, FRAME),
    "hunyuan1.5": hunyuan(
        32,
        1,
        {"conditioning_byt5small": noise(1, 7, 1472)},
        7,
        in_channels=65,
        vec_in_dim=None,
        byt5=True,
        vision_in_dim=1152,
        use_cond_type_embedding=True,
    ),
    "ltx": Case(
        "LTX-Video",
        {"image_model": "ltxv", **LTX},
        [latent(128, patch=1)],
        {"attention_mask": {"tensor": [[1] * TEXT]}},
    ),
    "ltx2": Case(
        "LTX-2", {"image_model": "ltxav", **LTX, **LTX_SOUND}, [latent(128, patch=1), [1, 8, 40, 16]], text_width=64
    ),
    "kandinsky5": Case(
        "Kandinsky 5", {"image_model": "kandinsky5", **KANDINSKY}, [latent(16)], {"pooled_output": noise(1, 8)}
    ),
    "minimax-h3": Case(
        "MiniMax-H3",
        {"image_model": "minimax_h3", **MINIMAX},
        [latent(24), [1, 32, 2, 20]],
        {"minimax_keyframes": [{"resolved_frame_index": 0, "latent": noise(*latent(24, 1))}]},
        {"text_tokens": TEXT + FRAME + 40, "text_first": True},
    ),
}

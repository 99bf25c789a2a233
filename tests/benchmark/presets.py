"""Presets that are small enough to time on a CPU."""

from dataclasses import replace

from radial_attn.families import PRESETS

TINY = {
    "wan2.1-14b": {"ffn_dim": 16, "text_dim": 8, "freq_dim": 8},
    "hunyuan": {
        "num_single_layers": 1,
        "num_refiner_layers": 1,
        "text_embed_dim": 8,
        "pooled_projection_dim": 8,
        "rope_axes_dim": (4, 6, 6),
    },
}


def tiny_preset(name, **changes):
    config = {**PRESETS[name].config, "num_layers": 3, "num_attention_heads": 1, "attention_head_dim": 16, **TINY[name]}
    return replace(PRESETS[name], config=config, height=256, width=256, frames=125, **changes)

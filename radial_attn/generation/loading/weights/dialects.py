"""How other projects name the weights of each class of model, as far as diffusers' converters do not know it.

The names come from the source of each model's authors, of ComfyUI and of llama.cpp.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Rename = tuple[str, str | Callable[[re.Match[str], Any], str]]


@dataclass(frozen=True)
class Dialect:
    """The names of one class of model.

    Attributes:
        renames: Patterns and their replacements, applied in order. A function gets the match and the model's config.
            `to_{q,k,v}` in a replacement stands for several weights, which the tensor holds one after another.
        row_orders: Maps a pattern for a tensor's name to the order in which the model stores its equal chunks.
        converter: The class whose converter of single files, in diffusers, takes the names that `renames` gives.
        lora_loader: The LoRA loader of diffusers that knows names which that converter lacks.
        wrappers: A pattern for modules that only hold other modules, and that some releases leave out of the names.
        unused: A pattern for tensors that cannot change the video. A file and the model may each have them or not.
    """

    renames: tuple[Rename, ...] = ()
    row_orders: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    converter: str | None = None
    lora_loader: str | None = None
    wrappers: str | None = None
    unused: str | None = None


_HALVES_SWAPPED = (1, 0)

_WAN = Dialect(
    (
        (r"^img_emb\.emb_pos$", "condition_embedder.image_embedder.pos_embed"),
        (r"\.(self_attn|attn1)\.(attn_op\.local_attn\.|attn_impl\.)?proj_l\.", ".attn1.proj_l."),
        (r"\.self_attn\.to_gate_compress\.", ".attn1.to_gate_compress."),
        # FastVideo's names
        (r"^(blocks\.\d+)\.(to_[qkv]|to_out|to_gate_compress|norm_[qk])\.", r"\1.attn1.\2."),
        (r"\.to_out\.(weight|bias)$", r".to_out.0.\1"),
        (r"\.self_attn_residual_norm\.norm\.", ".norm2."),
        (r"\.(ffn|ff)\.fc_in\.", r".\1.net.0.proj."),
        (r"\.(ffn|ff)\.fc_out\.", r".\1.net.2."),
        (r"_embedder\.(mlp\.)?fc_in\.", "_embedder.linear_1."),
        (r"_embedder\.(mlp\.)?fc_out\.", "_embedder.linear_2."),
        (r"\.time_modulation\.linear\.", ".time_proj."),
        (r"^patch_embedding\.proj\.", "patch_embedding."),
    ),
    converter="WanTransformer3DModel",
)

# From ComfyUI's names to those of the authors.
_HUNYUAN_VIDEO = Dialect(
    (
        (r"_attn\.(qkv|proj)\.", r"_attn_\1."),
        (r"_attn\.norm\.(q|k)(?:uery|ey)_norm\.(?:scale|weight)$", r"_attn_\1_norm.weight"),
        (r"\.norm\.(q|k)(?:uery|ey)_norm\.(?:scale|weight)$", r".\1_norm.weight"),
        (r"\.lin\.", ".linear."),
        (r"(_mlp|\d\.mlp)\.0\.", r"\1.fc1."),
        (r"(_mlp|\d\.mlp)\.2\.", r"\1.fc2."),
        (r"(t_embedder|time_in|time_r_in|guidance_in)\.in_layer\.", r"\1.mlp.0."),
        (r"(t_embedder|time_in|time_r_in|guidance_in)\.out_layer\.", r"\1.mlp.2."),
        (r"c_embedder\.in_layer\.", "c_embedder.linear_1."),
        (r"c_embedder\.out_layer\.", "c_embedder.linear_2."),
    ),
    converter="HunyuanVideoTransformer3DModel",
)
# Its authors keep Q, K and V apart, and ComfyUI joins them as the first HunyuanVideo does.
_HUNYUAN_VIDEO_15 = replace(
    _HUNYUAN_VIDEO,
    renames=(
        *_HUNYUAN_VIDEO.renames,
        (r"img_attn_([qkv])\.", r"attn.to_\1."),
        (r"txt_attn_([qkv])\.", r"attn.add_\1_proj."),
        (r"^time(_r)?_in\.mlp\.0\.", r"time_embed.timestep_embedder\1.linear_1."),
        (r"^time(_r)?_in\.mlp\.2\.", r"time_embed.timestep_embedder\1.linear_2."),
        (r"^byt5_in\.layernorm\.", "context_embedder_2.norm."),
        (r"^byt5_in\.fc(\d)\.", r"context_embedder_2.linear_\1."),
        (r"^vision_in\.proj\.0\.", "image_embedder.norm_in."),
        (r"^vision_in\.proj\.1\.", "image_embedder.linear_1."),
        (r"^vision_in\.proj\.3\.", "image_embedder.linear_2."),
        (r"^vision_in\.proj\.4\.", "image_embedder.norm_out."),
        (r"^cond_type_embedding\.", "cond_type_embed."),
    ),
)


def _mochi_text_modulation(found: re.Match[str], config: Any) -> str:
    is_last = int(found[1]) == config["num_layers"] - 1
    return f"blocks.{found[1]}.norm1_context.{'linear_1' if is_last else 'linear'}."


# diffusers' converter takes only a whole checkpoint of 48 blocks, and so cannot place a LoRA's layers.
_MOCHI = Dialect(
    (
        (r"^x_embedder\.", "patch_embed."),
        (r"^t_embedder\.mlp\.0\.", "time_embed.timestep_embedder.linear_1."),
        (r"^t_embedder\.mlp\.2\.", "time_embed.timestep_embedder.linear_2."),
        (r"^t5_y_embedder\.", "time_embed.pooler."),
        (r"^t5_yproj\.", "time_embed.caption_proj."),
        (r"^final_layer\.mod\.", "norm_out.linear."),
        (r"^final_layer\.linear\.", "proj_out."),
        (r"^blocks\.(\d+)\.mod_y\.", _mochi_text_modulation),
        (r"^blocks\.", "transformer_blocks."),
        (r"\.mod_x\.", ".norm1.linear."),
        (r"\.attn\.qkv_x\.", ".attn1.to_{q,k,v}."),
        (r"\.attn\.qkv_y\.", ".attn1.add_{q,k,v}_proj."),
        (r"\.attn\.([qk])_norm_x\.", r".attn1.norm_\1."),
        (r"\.attn\.([qk])_norm_y\.", r".attn1.norm_added_\1."),
        (r"\.attn\.proj_x\.", ".attn1.to_out.0."),
        (r"\.attn\.proj_y\.", ".attn1.to_add_out."),
        (r"\.mlp_x\.", ".ff."),
        (r"\.mlp_y\.", ".ff_context."),
        (r"\.w1\.", ".net.0.proj."),
        (r"\.w2\.", ".net.2."),
    ),
    row_orders={r"\.w1\.|^final_layer\.mod\.": _HALVES_SWAPPED},
)

_COGVIDEOX = Dialect(
    (
        (r"^(transformer\.)?layers\.", "transformer_blocks."),
        (r"^(transformer\.)?final_layernorm\.", "norm_final."),
        (r"\.attention\.query_key_value\.", ".attn1.to_{q,k,v}."),
        (r"\.attention\.dense\.", ".attn1.to_out.0."),
        (r"\.mlp\.dense_h_to_4h\.", ".ff.net.0.proj."),
        (r"\.mlp\.dense_4h_to_h\.", ".ff.net.2."),
        (r"\.input_layernorm\.", ".norm1.norm."),
        (r"\.post_attention_layernorm\.", ".norm2.norm."),
        (r"^(time|ofs)_embed\.0\.", r"\1_embedding.linear_1."),
        (r"^(time|ofs)_embed\.2\.", r"\1_embedding.linear_2."),
        (r"^mixins\.adaln_layer\.(q|k)(?:uery|ey)_layernorm_list\.(\d+)\.", r"transformer_blocks.\2.attn1.norm_\1."),
        (r"^mixins\.adaln_layer\.adaLN_modulations\.(\d+)\.1\.", r"transformer_blocks.\1.norm{1,2}.linear."),
        (r"^mixins\.(patch|pos)_embed\.", "patch_embed."),
        (r"^mixins\.final_layer\.norm_final\.", "norm_out.norm."),
        (r"^mixins\.final_layer\.adaLN_modulation\.1\.", "norm_out.linear."),
        (r"^mixins\.final_layer\.linear\.", "proj_out."),
        # ComfyUI's names
        (r"^blocks\.(\d+)\.(norm_[qk])\.", r"blocks.\1.attn1.\2."),
        (r"^blocks\.", "transformer_blocks."),
        (r"\.([qkv])\.", r".attn1.to_\1."),
        (r"\.attn_out\.", ".attn1.to_out.0."),
        (r"\.ff_proj\.", ".ff.net.0.proj."),
        (r"\.ff_out\.", ".ff.net.2."),
    ),
    # The original groups the modulations by video and text. diffusers groups them by attention and MLP.
    row_orders={r"adaLN_modulations\.": (0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11)},
    # diffusers computes the fixed position tables, and the other two come from the framework's language models.
    unused=r"mixins\.pos_embed\.(freqs_sin|freqs_cos|pos_embedding)$|(word|position)_embeddings\.|embed_tokens\.",
)

_LTX_2_CONNECTORS = Dialect(
    (
        (r"^connectors\.", ""),
        (r"^(video|audio)_embeddings_connector\.", r"\1_connector."),
        (r"^(?:text_embedding_projection\.)?(video_|audio_)?aggregate_embed\.", r"\1text_proj_in."),
        (r"\.transformer_1d_blocks\.", ".transformer_blocks."),
        (r"\.([qk])_norm\.", r".norm_\1."),
    )
)


def _wan_decoder_layer(found: re.Match[str], config: Any) -> str:
    """Wan 2.1 numbers its decoder's layers in one list. Each level has its residual blocks and then an upsampler."""
    blocks = config["num_res_blocks"] + 1
    level, place = divmod(int(found[1]), blocks + 1)
    return f"decoder.up_blocks.{level}." + (f"resnets.{place}." if place < blocks else "upsamplers.0.")


# diffusers' converter knows only Wan 2.1's VAE, and not that of Wan 2.2 5B, whose levels are nested.
_WAN_VAE = Dialect(
    (
        (r"^conv1\.", "quant_conv."),
        (r"^conv2\.", "post_quant_conv."),
        (r"coder\.conv1\.", "coder.conv_in."),
        (r"\.head\.0\.", ".norm_out."),
        (r"\.head\.2\.", ".conv_out."),
        (r"\.middle\.0\.", ".mid_block.resnets.0."),
        (r"\.middle\.1\.", ".mid_block.attentions.0."),
        (r"\.middle\.2\.", ".mid_block.resnets.1."),
        (r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(?=resample|time_conv)", r".\1_blocks.\2.\1sampler."),
        (r"\.(down|up)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
        (r"^encoder\.downsamples\.", "encoder.down_blocks."),
        (r"^decoder\.upsamples\.(\d+)\.", _wan_decoder_layer),
        (r"\.residual\.0\.", ".norm1."),
        (r"\.residual\.2\.", ".conv1."),
        (r"\.residual\.3\.", ".norm2."),
        (r"\.residual\.6\.", ".conv2."),
        (r"\.shortcut\.", ".conv_shortcut."),
    )
)

# The names of the latent diffusion code, which HunyuanVideo 1.5's authors use, and ComfyUI for both VAEs.
_LATENT_DIFFUSION: tuple[Rename, ...] = (
    (r"\.(down|up)\.(\d+)\.block\.", r".\1_blocks.\2.resnets."),
    (r"\.(down|up)\.(\d+)\.\1sample\.", r".\1_blocks.\2.\1samplers.0."),
    (r"\.mid\.block_1\.", ".mid_block.resnets.0."),
    (r"\.mid\.block_2\.", ".mid_block.resnets.1."),
    (r"\.mid\.attn_1\.([qkv])\.", r".mid.attn_1.to_\1."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
)


def _level_from_the_other_end(found: re.Match[str], config: Any) -> str:
    return f"decoder.up.{len(config['block_out_channels']) - 1 - int(found[1])}."


_HUNYUAN_VIDEO_VAE = Dialect(
    (
        (r"^decoder\.up\.(\d+)\.", _level_from_the_other_end),
        (r"\.attn_1\.norm\.", ".attn_1.group_norm."),
        (r"\.attn_1\.proj_out\.", ".attn_1.to_out.0."),
        (r"coder\.norm_out\.", "coder.conv_norm_out."),
        *_LATENT_DIFFUSION,
    )
)

# Each pattern has llama.cpp's name, and then that of Wan's authors.
_T5 = Dialect(
    (
        (r"^(token_embd|token_embedding)\.", "shared."),
        (r"^(enc\.output_norm|norm)\.", "encoder.final_layer_norm."),
        (r"^(enc\.blk|blocks)\.", "encoder.block."),
        (r"\.(attn_norm|norm1)\.", ".layer.0.layer_norm."),
        (r"\.attn[_.]([qkvo])\.", r".layer.0.SelfAttention.\1."),
        (r"\.(attn_rel_b|pos_embedding\.embedding)\.", ".layer.0.SelfAttention.relative_attention_bias."),
        (r"\.(ffn_norm|norm2)\.", ".layer.1.layer_norm."),
        (r"\.(ffn_gate|ffn\.gate\.0)\.", ".layer.1.DenseReluDense.wi_0."),
        (r"\.(ffn_up|ffn\.fc1)\.", ".layer.1.DenseReluDense.wi_1."),
        (r"\.(ffn_down|ffn\.fc2)\.", ".layer.1.DenseReluDense.wo."),
    ),
    unused=r"^(decoder\.|dec\.|lm_head\.|output\.|logit_scale$|spiece_model$)",  # the tokenizer comes from --model
)

# The pipelines take hidden states, and never the logits.
_LANGUAGE_MODEL = Dialect(
    wrappers="model|language_model|vision_model",
    unused=r"lm_head\.|logit_scale$|spiece_model$|\.position_ids$|inv_freq$",
)
_LLAMA = replace(
    _LANGUAGE_MODEL,
    renames=(
        (r"^token_embd\.", "embed_tokens."),
        (r"^output_norm\.", "norm."),
        (r"^output\.", "lm_head."),
        (r"^blk\.", "layers."),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.attn_([qkv])\.", r".self_attn.\1_proj."),
        (r"\.attn_output\.", ".self_attn.o_proj."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.ffn_(gate|up|down)\.", r".mlp.\1_proj."),
        (r"^vision_model\.", "vision_tower."),  # ComfyUI keeps LLaVA's image encoder in a file of its own
    ),
    unused=rf"{_LANGUAGE_MODEL.unused}|^output\.",
)
_CLIP_EXTRAS = r"\.position_ids$|^(logit_scale$|text_projection|visual_projection)"
_CLIP_VISION = Dialect(wrappers="vision_model", unused=rf"{_CLIP_EXTRAS}|^text_model\.")

# Keyed by the model's class name. Kandinsky's authors use diffusers' names.
_DIALECTS = {
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN,
    "HunyuanVideoTransformer3DModel": _HUNYUAN_VIDEO,
    "HunyuanVideo15Transformer3DModel": _HUNYUAN_VIDEO_15,
    "MochiTransformer3DModel": _MOCHI,
    "CogVideoXTransformer3DModel": _COGVIDEOX,
    "LTXVideoTransformer3DModel": Dialect(converter="LTXVideoTransformer3DModel"),
    "LTX2VideoTransformer3DModel": Dialect(converter="LTX2VideoTransformer3DModel", lora_loader="LTX2LoraLoaderMixin"),
    "LTX2TextConnectors": _LTX_2_CONNECTORS,
    "MiniMaxH3Transformer3DModel": Dialect(
        converter="MiniMaxH3Transformer3DModel", lora_loader="MiniMaxH3LoraLoaderMixin", unused=r"^rope\.inv_freq$"
    ),
    "AutoencoderKLWan": _WAN_VAE,
    "AutoencoderKLHunyuanVideo": _HUNYUAN_VIDEO_VAE,
    "AutoencoderKLHunyuanVideo15": Dialect(_LATENT_DIFFUSION),
    "T5EncoderModel": _T5,
    "UMT5EncoderModel": _T5,
    "LlamaModel": _LLAMA,
    "LlavaForConditionalGeneration": _LLAMA,
    "Qwen2_5_VLTextModel": replace(_LLAMA, unused=rf"{_LLAMA.unused}|visual\."),
    "Qwen2_5_VLForConditionalGeneration": _LANGUAGE_MODEL,
    "Qwen3VLForConditionalGeneration": _LANGUAGE_MODEL,
    "Gemma3ForConditionalGeneration": _LANGUAGE_MODEL,
    "CLIPTextModel": Dialect(wrappers="text_model", unused=rf"{_CLIP_EXTRAS}|^vision_model\."),
    "CLIPVisionModel": _CLIP_VISION,
    "CLIPVisionModelWithProjection": _CLIP_VISION,
    "SiglipVisionModel": _CLIP_VISION,
}


def dialect_of(model: object) -> Dialect:
    return _DIALECTS.get(type(model).__name__, Dialect())

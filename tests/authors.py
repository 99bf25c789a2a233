"""A diffusers or transformers model's tensors under the names, and in the row order, that other projects save them in.

These tables go the other way from the product's, and share nothing with them. Only rows are moved, so they also convert
the `B` halves of a LoRA.
"""

import re

import torch

# Each entry is `ours>theirs`, in which a dot stands for itself. `#q` and its like mark the parts of a joined layer.
_WAN = r"""
condition_embedder.time_embedder.linear_1>time_embedding.0 condition_embedder.time_embedder.linear_2>time_embedding.2
condition_embedder.text_embedder.linear_1>text_embedding.0 condition_embedder.text_embedder.linear_2>text_embedding.2
condition_embedder.time_proj>time_projection.1 condition_embedder.image_embedder>img_emb pos_embed>emb_pos
img_emb.norm1>img_emb.proj.0 img_emb.ff.net.0.proj>img_emb.proj.1 img_emb.ff.net.2>img_emb.proj.3
img_emb.norm2>img_emb.proj.4 attn1>self_attn attn2>cross_attn to_out.0>o to_([qkv])>\1 add_([kv])_proj>\1_img
norm_added_k>norm_k_img norm2>norm3 ffn.net.0.proj>ffn.0 ffn.net.2>ffn.2 ^proj_out>head.head proj_in>before_proj
proj_out>after_proj ^scale_shift_table>head.modulation scale_shift_table>modulation
"""
_HUNYUAN = r"""
x_embedder>img_in ^context_embedder.time_text_embed.timestep_embedder>txt_in.t_embedder
^context_embedder.time_text_embed.text_embedder>txt_in.c_embedder ^context_embedder.proj_in>txt_in.input_embedder
^context_embedder.token_refiner.refiner_blocks>txt_in.individual_token_refiner.blocks
^time_text_embed.timestep_embedder>time_in ^time_text_embed.guidance_embedder>guidance_in
^time_embed.timestep_embedder_r>time_r_in ^time_embed.timestep_embedder>time_in
^time_text_embed.text_embedder.linear_1>vector_in.in_layer ^time_text_embed.text_embedder.linear_2>vector_in.out_layer
(_in|t_embedder).linear_1>\1.mlp.0 (_in|t_embedder).linear_2>\1.mlp.2
^norm_out.linear>final_layer.adaLN_modulation.1 norm_out.linear>adaLN_modulation.1 ^proj_out>final_layer.linear
net.0.proj>fc1 net.2>fc2 (refiner.blocks.\d+).attn.to_out.0>\1.self_attn_proj (refiner.blocks.\d+).ff>\1.mlp
(refiner.blocks.\d+).attn.to_([qkv])>\1.self_attn_qkv#\2
^single_transformer_blocks>single_blocks (single_blocks.\d+).attn.to_([qkv])>\1.linear1#\2 proj_mlp>linear1#z
(single_blocks.\d+).attn.norm_([qk])>\1.\2_norm proj_out>linear2 (\d).norm.linear>\1.modulation.linear
^transformer_blocks>double_blocks norm1.linear>img_mod.linear norm1_context.linear>txt_mod.linear
attn.to_out.0>img_attn_proj attn.to_add_out>txt_attn_proj attn.norm_([qk])>img_attn_\1_norm
attn.norm_added_([qk])>txt_attn_\1_norm attn.to_([qkv])>img_attn_qkv#\1 attn.add_([qkv])_proj>txt_attn_qkv#\1
ff_context>txt_mlp ff.fc>img_mlp.fc
context_embedder_2.norm>byt5_in.layernorm context_embedder_2.linear_>byt5_in.fc cond_type_embed>cond_type_embedding
image_embedder.norm_in>vision_in.proj.0 image_embedder.linear_1>vision_in.proj.1
image_embedder.linear_2>vision_in.proj.3 image_embedder.norm_out>vision_in.proj.4
"""
_HUNYUAN_APART = r"(img|txt)_attn_qkv#([qkv])>\1_attn_\2"
_HUNYUAN_IN_COMFYUI = r"""
(t_embedder|_in).mlp.0>\1.in_layer (t_embedder|_in).mlp.2>\1.out_layer c_embedder.linear_1>c_embedder.in_layer
c_embedder.linear_2>c_embedder.out_layer (mod|\Wmodulation).linear>\1.lin _attn_(qkv|proj)>_attn.\1 mlp.fc1>mlp.0
mlp.fc2>mlp.2 _attn_([qk])_norm>_attn.\1_norm \bq_norm.weight>norm.query_norm.scale \bk_norm.weight>norm.key_norm.scale
"""
_MOCHI = r"""
patch_embed>x_embedder time_embed.timestep_embedder.linear_1>t_embedder.mlp.0
time_embed.timestep_embedder.linear_2>t_embedder.mlp.2 time_embed.pooler>t5_y_embedder time_embed.caption_proj>t5_yproj
transformer_blocks>blocks norm1.linear>mod_x norm1_context.linear(_1)?>mod_y attn1.to_out.0>attn.proj_x
attn1.to_add_out>attn.proj_y attn1.to_([qkv])>attn.qkv_x#\1 attn1.add_([qkv])_proj>attn.qkv_y#\1
attn1.norm_([qk])>attn.\1_norm_x attn1.norm_added_([qk])>attn.\1_norm_y ff_context>mlp_y ff.net>mlp_x.net
net.0.proj>w1 net.2>w2 norm_out.linear>final_layer.mod proj_out>final_layer.linear
"""
_COGVIDEOX = r"""
transformer_blocks.(\d+).attn1.norm_q>mixins.adaln_layer.query_layernorm_list.\1
transformer_blocks.(\d+).attn1.norm_k>mixins.adaln_layer.key_layernorm_list.\1
transformer_blocks.(\d+).norm([12]).linear>mixins.adaln_layer.adaLN_modulations.\1.1#\2
transformer_blocks>transformer.layers attn1.to_out.0>attention.dense attn1.to_([qkv])>attention.query_key_value#\1
ff.net.0.proj>mlp.dense_h_to_4h ff.net.2>mlp.dense_4h_to_h norm1.norm>input_layernorm
norm2.norm>post_attention_layernorm ^norm_final>transformer.final_layernorm _embedding.linear_1>_embed.0
_embedding.linear_2>_embed.2 patch_embed.pos_embedding>mixins.pos_embed.pos_embedding ^patch_embed>mixins.patch_embed
norm_out.norm>mixins.final_layer.norm_final norm_out.linear>mixins.final_layer.adaLN_modulation.1
^proj_out>mixins.final_layer.linear
"""
_COGVIDEOX_IN_COMFYUI = r"""
transformer_blocks>blocks attn1.to_out.0>attn_out attn1.(to_)?> ff.net.0.proj>ff_proj ff.net.2>ff_out
_embedding.linear>_embedding_linear
"""
_LTX = r"""
^(audio_)?proj_in>\1patchify_proj ^(audio_)?time_embed>\1adaln_single prompt_adaln>prompt_adaln_single
norm_([qk])>\1_norm av_cross_attn_(video|audio)_scale_shift>av_ca_\1_scale_shift_adaln_single
av_cross_attn_(?:video|audio)_(a2v|v2a)_gate>av_ca_\1_gate_adaln_single
(video|audio)_a2v_cross_attn_scale_shift_table>scale_shift_table_a2v_ca_\1
"""
_LTX_CONNECTORS = r"""
_connector>_embeddings_connector transformer_blocks>transformer_1d_blocks norm_([qk])>\1_norm
^(video_|audio_)?text_proj_in>text_embedding_projection.\1aggregate_embed
"""
_MINIMAX_H3 = r"""
refiner_blocks>blocks transformer_blocks>blocks ^proj_in>video_patch_proj audio_proj_in>audio_patch_proj
^proj_out>final_layer.video_out audio_proj_out>final_layer.audio_out time_embedder.linear_1>time_embedder.proj_in
time_embedder.linear_2>time_embedder.proj_out context_embedder>condition_proj norm_out.norm>final_layer.norm
norm_out.linear>final_layer.adaln_proj.linear to_out.0>out_proj to_([qkv])>qkv_proj#\1 norm_([qk])>\1_norm
ff.net.0.proj>mlp.fc1 ff.net.2>mlp.fc2
"""
_WAN_VAE = r"""
norm1>residual.0 conv1>residual.2 norm2>residual.3 conv2>residual.6 conv_shortcut>shortcut ^quant_conv>conv1
post_quant_conv>conv2 conv_in>conv1 norm_out>head.0 conv_out>head.2 mid_block.resnets.0>middle.0
mid_block.attentions.0>middle.1 mid_block.resnets.1>middle.2 (down|up)_blocks>\1samples
"""
_LATENT_DIFFUSION = r"""
mid_block.resnets.0>mid.block_1 mid_block.resnets.1>mid.block_2 mid_block.attentions.0>mid.attn_1 resnets>block
(down|up)_blocks>\1 (down|up)samplers.0>\1sample conv_shortcut>nin_shortcut to_out.0>proj_out to_([qkv])>\1
group_norm>norm conv_norm_out>norm_out
"""
_WANS_T5 = r"""
^shared>token_embedding encoder.final_layer_norm>norm encoder.block>blocks layer.0.layer_norm>norm1
layer.0.SelfAttention.relative_attention_bias>pos_embedding.embedding layer.0.SelfAttention>attn
layer.1.layer_norm>norm2 layer.1.DenseReluDense>ffn wi_0>gate.0 wi_1>fc1 \bwo\b>fc2
"""
_TABLES = {
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN,
    "HunyuanVideoTransformer3DModel": _HUNYUAN,
    "HunyuanVideo15Transformer3DModel": _HUNYUAN,
    "MochiTransformer3DModel": _MOCHI,
    "CogVideoXTransformer3DModel": _COGVIDEOX,
    "LTXVideoTransformer3DModel": _LTX,
    "LTX2VideoTransformer3DModel": _LTX,
    "LTX2TextConnectors": _LTX_CONNECTORS,
    "Kandinsky5Transformer3DModel": "",
    "MiniMaxH3Transformer3DModel": _MINIMAX_H3,
    "AutoencoderKLWan": _WAN_VAE,
    "AutoencoderKLHunyuanVideo": "",
    "AutoencoderKLHunyuanVideo15": _LATENT_DIFFUSION,
    "UMT5EncoderModel": _WANS_T5,
}
# By a pattern for the authors' name, the order in which they keep the equal parts of what diffusers has.
_ORDERS = {
    r"^final_layer\.(adaLN_modulation|mod)\.|\.w1\.": (1, 0),
    r"adaLN_modulations": (0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11),
}


def _renamed(name, table):
    for ours, theirs in (entry.split(">") for entry in table.split()):
        name = re.sub(ours.replace(".", r"\."), theirs, name)
    return name


def _place_in_join(key):
    return "qkvz12".find(key.partition("#")[2][:1])


def wan_name(name):
    return _renamed(name, _WAN)


def _wan_vae_name(name, config):
    blocks = config.num_res_blocks
    if config.is_residual:  # Wan 2.2 nests each level's layers
        name = re.sub(r"(down|up)samples\.(\d+)\.resnets", r"\1samples.\2.\1samples", name)
        return name.replace("downsampler", f"downsamples.{blocks}").replace("upsampler", f"upsamples.{blocks + 1}")
    name = name.replace("upsamplers.0", f"resnets.{blocks + 1}")
    return re.sub(
        r"upsamples\.(\d+)\.resnets\.(\d+)", lambda n: f"upsamples.{int(n[1]) * (blocks + 2) + int(n[2])}", name
    )


def as_authors(model, state=None, comfyui=False, head_by_head=False):
    """`state` is by the model's names, and by default its own. `comfyui` gives the names that ComfyUI saves instead."""
    kind, joined = type(model).__name__, {}
    orders = _ORDERS | ({r"mlp\.fc1": (1, 0)} if kind.startswith("MiniMax") else {})
    for name, tensor in (model.state_dict() if state is None else state).items():
        key = _renamed(name, _COGVIDEOX_IN_COMFYUI if comfyui and "CogVideoX" in kind else _TABLES[kind])
        if kind == "AutoencoderKLWan":
            key = _wan_vae_name(key, model.config)
        elif kind == "AutoencoderKLHunyuanVideo" and comfyui:
            key = re.sub(r"\.up\.(\d)", lambda n: f".up.{3 - int(n[1])}", _renamed(key, _LATENT_DIFFUSION))
            tensor = tensor[..., None, None, None] if tensor.dim() == 2 else tensor
        elif kind.startswith("HunyuanVideo") and comfyui:
            key = _renamed(key, _HUNYUAN_IN_COMFYUI)
        elif kind.startswith("HunyuanVideo15"):
            key = _renamed(key, _HUNYUAN_APART)
        joined.setdefault(re.sub(r"#\w", "", key), {})[key] = tensor
    joined.pop("encoder.embed_tokens.weight", None)
    tensors = {}
    for key, parts in joined.items():
        tensor = torch.cat([parts[part] for part in sorted(parts, key=_place_in_join)])
        for order in (order for pattern, order in orders.items() if re.search(pattern, key)):
            tensor = torch.cat([tensor.chunk(len(order))[part] for part in order])
        if head_by_head and "qkv_proj" in key:
            tensor = tensor.unflatten(0, (3, model.config.num_attention_heads, -1)).transpose(0, 1).flatten(0, 2)
        tensors[key] = tensor.contiguous()
    return tensors

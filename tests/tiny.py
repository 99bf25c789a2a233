"""Tiny pipelines of the real diffusers classes, with seeded random weights. They save and load with no network.

Each VAE has its real compression, so sizes in pixels give the same token grids as the full models.
"""

import functools

import diffusers
import tokenizers
import torch
import transformers

WIDTH = 16  # of every text encoder
HUNYUAN_TEMPLATE = {"template": "{}", "crop_start": 0}  # the stock template alone fills a byte-level prompt


def seeded(build):
    """Build the same weights each time, leave the caller's random state alone, and return a quiet, eval-mode model."""

    @functools.wraps(build)
    def wrapper(*args, seed=0, **kwargs):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            built = build(*args, **kwargs)
        if isinstance(built, torch.nn.Module):
            return built.eval()
        for component in built.components.values():
            if isinstance(component, torch.nn.Module):
                component.eval()
        built.set_progress_bar_config(disable=True)
        return built

    return wrapper


def tokenizer():
    special = ["<pad>", "</s>", "<image>", "<|end_header_id|>"]
    alphabet = special + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="</s>",
        model_max_length=2048,
        chat_template="{% for message in messages %}{{ message.content[-108:] }}{% endfor %}",
    )


def _t5(name="T5"):
    config = getattr(transformers, f"{name}Config")(
        vocab_size=260, d_model=WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=1
    )
    return {"tokenizer": tokenizer(), "text_encoder": getattr(transformers, f"{name}EncoderModel")(config)}


_ENCODER = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}
_LANGUAGE = {**_ENCODER, "vocab_size": 260, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_VISION = {**_ENCODER, "image_size": 32, "patch_size": 2}  # 256 patches, as Wan's has


def _clip_text():
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**_LANGUAGE))
    return {"tokenizer_2": tokenizer(), "text_encoder_2": encoder}


def _clip_images(side):
    return transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size={"height": side, "width": side})


def _flow(shift=3.0):
    return diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)


_SHAPE = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
_WAN = {**_SHAPE, "in_channels": 16, "out_channels": 16, "text_dim": WIDTH, "freq_dim": 16, "ffn_dim": 32}


@seeded
def wan_transformer(**config):
    return diffusers.WanTransformer3DModel(**{**_WAN, **config})


def _wan_parts(**vae):
    vae = diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **vae)
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    return {**_t5("UMT5"), "vae": vae, "scheduler": scheduler}


@seeded
def wan(**config):
    """Wan 2.1. Here and below, keywords replace entries of the transformer's config."""
    return diffusers.WanPipeline(**_wan_parts(), transformer=wan_transformer(**config))


@seeded
def wan22(**config):
    """Wan 2.2 with two experts."""
    first, second = wan_transformer(**config), wan_transformer(seed=1, **config)
    return diffusers.WanPipeline(**_wan_parts(), transformer=first, transformer_2=second, boundary_ratio=0.7)


@seeded
def wan_i2v(**config):
    return diffusers.WanImageToVideoPipeline(
        **_wan_parts(),
        transformer=wan_transformer(**{"in_channels": 36, "image_dim": WIDTH, "added_kv_proj_dim": 32, **config}),
        image_encoder=transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**_VISION)),
        image_processor=_clip_images(32),
    )


def wan_flf2v(**config):
    """First and last frame: call it with `image` and `last_image`."""
    return wan_i2v(pos_embed_seq_len=2 * 257, **config)


@seeded
def wan_v2v(**config):
    return diffusers.WanVideoToVideoPipeline(**_wan_parts(), transformer=wan_transformer(**config))


@seeded
def wan_ti2v(image=False, **config):
    """Wan 2.2 5B, with a timestep for each token: the text-to-video pipeline, or the image-to-video one."""
    parts = _wan_parts(
        z_dim=48, in_channels=12, out_channels=12, patch_size=2, is_residual=True, scale_factor_spatial=16,
        latents_mean=[0.0] * 48, latents_std=[1.0] * 48,
    )  # fmt: skip
    pipeline = diffusers.WanImageToVideoPipeline if image else diffusers.WanPipeline
    transformer = wan_transformer(**{"in_channels": 48, "out_channels": 48, **config})
    return pipeline(**parts, transformer=transformer, expand_timesteps=True)


@seeded
def wan_vace(**config):
    transformer = diffusers.WanVACETransformer3DModel(**{**_WAN, "vace_layers": [0, 1], **config})
    return diffusers.WanVACEPipeline(**_wan_parts(), transformer=transformer)


def _rope_axes(config):
    head_dim = {**_SHAPE, **config}["attention_head_dim"]
    return {"rope_axes_dim": (head_dim // 4, head_dim * 3 // 8, head_dim * 3 // 8)}


@seeded
def hunyuan_transformer(**config):
    defaults = {**_SHAPE, "num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1, "mlp_ratio": 1.0}
    defaults |= {"in_channels": 4, "out_channels": 4, "text_embed_dim": WIDTH, "pooled_projection_dim": WIDTH}
    return diffusers.HunyuanVideoTransformer3DModel(**{**defaults, **_rope_axes(config), **config})


def _hunyuan_parts():
    vae = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(2,) * 4, layers_per_block=1, norm_num_groups=1,
        mid_block_add_attention=False,
    )  # fmt: skip
    return {**_clip_text(), "tokenizer": tokenizer(), "vae": vae, "scheduler": _flow(7.0)}


@seeded
def hunyuan(**config):
    """Pass `prompt_template=HUNYUAN_TEMPLATE` to get padded text."""
    encoder = transformers.LlamaModel(transformers.LlamaConfig(**_LANGUAGE))
    transformer = hunyuan_transformer(**config)
    return diffusers.HunyuanVideoPipeline(**_hunyuan_parts(), text_encoder=encoder, transformer=transformer)


@seeded
def hunyuan_i2v(**config):
    llava = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**{**_VISION, "image_size": 48}),  # the template's 576 patches
        text_config=transformers.LlamaConfig(**_LANGUAGE),
        image_token_index=2,
        pad_token_id=0,
    )
    return diffusers.HunyuanVideoImageToVideoPipeline(
        **_hunyuan_parts(),
        text_encoder=transformers.LlavaForConditionalGeneration(llava),
        image_processor=_clip_images(48),
        transformer=hunyuan_transformer(**{"image_condition_type": "token_replace", **config}),
    )


@seeded
def hunyuan15(**config):
    defaults = {**_SHAPE, "in_channels": 9, "out_channels": 4, "num_refiner_layers": 1, "mlp_ratio": 1.0}
    defaults |= {"text_embed_dim": WIDTH, "text_embed_2_dim": WIDTH, "image_embed_dim": WIDTH, "task_type": "t2v"}
    glyphs = _t5()
    return diffusers.HunyuanVideo15Pipeline(
        transformer=diffusers.HunyuanVideo15Transformer3DModel(**{**defaults, **_rope_axes(config), **config}),
        vae=diffusers.AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(8,) * 5, layers_per_block=1),
        text_encoder=transformers.Qwen2Model(transformers.Qwen2Config(**_LANGUAGE, num_key_value_heads=1)),
        tokenizer=tokenizer(),
        text_encoder_2=glyphs["text_encoder"],
        tokenizer_2=glyphs["tokenizer"],
        scheduler=_flow(),
        guider=diffusers.ClassifierFreeGuidance(guidance_scale=6.0),
    )


@seeded
def mochi(**config):
    defaults = {**_SHAPE, "pooled_projection_dim": 16, "text_embed_dim": WIDTH, "time_embed_dim": 16}
    vae = diffusers.AutoencoderKLMochi(
        encoder_block_out_channels=(32,) * 4, decoder_block_out_channels=(32,) * 4, layers_per_block=(1,) * 5
    )
    transformer = diffusers.MochiTransformer3DModel(**{**defaults, **config})
    torch.nn.init.normal_(transformer.pos_frequencies)
    return diffusers.MochiPipeline(**_t5(), vae=vae, scheduler=_flow(), transformer=transformer)


@seeded
def cogvideox(**config):
    defaults = {**_SHAPE, "in_channels": 4, "out_channels": 4, "text_embed_dim": WIDTH, "time_embed_dim": 16}
    vae = diffusers.AutoencoderKLCogVideoX(
        latent_channels=4, block_out_channels=(2,) * 4, layers_per_block=1, norm_num_groups=1
    )
    transformer = diffusers.CogVideoXTransformer3DModel(
        **{**defaults, "use_rotary_positional_embeddings": True, **config}
    )
    scheduler = diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    return diffusers.CogVideoXPipeline(**_t5(), vae=vae, scheduler=scheduler, transformer=transformer)


@seeded
def ltx(**config):
    defaults = {**_SHAPE, "in_channels": 8, "out_channels": 8, "cross_attention_dim": 32, "caption_channels": WIDTH}
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=8, block_out_channels=(8,) * 4, decoder_block_out_channels=(8,) * 4,
        layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 5,
    )  # fmt: skip
    transformer = diffusers.LTXVideoTransformer3DModel(**{**defaults, **config})
    return diffusers.LTXPipeline(**_t5(), vae=vae, scheduler=_flow(), transformer=transformer)

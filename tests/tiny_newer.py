"""More tiny pipelines in the manner of `tests/tiny.py`. Some need a later diffusers than the oldest that is supported.

torchvision is not installed, so a processor that needs it gives way to another real class with the same methods.
"""

import diffusers
import torch
import transformers

from tests import tiny
from tests.tiny import WIDTH, seeded

_VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]


def ltx2_transformer(later=False, **config):
    """`later` gives LTX-2.3's blocks, in which spatio-temporal guidance skips attention."""
    defaults = {**tiny._SHAPE, "in_channels": 8, "out_channels": 8, "cross_attention_dim": 32, "rope_type": "split"}
    defaults |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 8, "audio_cross_attention_dim": 16}
    defaults |= {"audio_in_channels": 4, "audio_out_channels": 4, "caption_channels": WIDTH}
    if later:
        switches = ("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod", "perturbed_attn")
        defaults |= {**dict.fromkeys(switches, True), "use_prompt_embeddings": False}
    return diffusers.LTX2VideoTransformer3DModel(**{**defaults, **config})


@seeded
def ltx2(later=False, pipeline="LTX2Pipeline", **config):
    """Its default guidance perturbs block 28, so name another in `spatio_temporal_guidance_blocks`."""
    from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

    connectors = getattr(diffusers, "LTX2TextConnectors", LTX2TextConnectors)(
        caption_channels=WIDTH, text_proj_in_factor=3, rope_type="split", per_modality_projections=later,
        video_connector_num_attention_heads=2, video_connector_attention_head_dim=16 if later else 8,
        audio_connector_num_attention_heads=2, audio_connector_attention_head_dim=8,
        video_connector_num_layers=1, audio_connector_num_layers=1, video_hidden_dim=32, audio_hidden_dim=16,
        video_connector_num_learnable_registers=4, audio_connector_num_learnable_registers=4,
    )  # fmt: skip
    gemma = transformers.Gemma3Config(
        text_config={**tiny._LANGUAGE, "num_key_value_heads": 1, "head_dim": 16}, vision_config=tiny._VISION,
        mm_tokens_per_image=4,
    )  # fmt: skip
    return getattr(diffusers, pipeline)(
        transformer=ltx2_transformer(later, **config),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=8, block_out_channels=(8,) * 4, decoder_block_out_channels=(8, 16, 32),
            layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 4,
            spatial_compression_ratio=32, temporal_compression_ratio=8,
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(
            base_channels=4, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=2, mel_bins=8
        ),
        vocoder=LTX2Vocoder(in_channels=16, hidden_channels=32, resnet_kernel_sizes=[3], resnet_dilations=[[1]]),
        text_encoder=transformers.Gemma3ForConditionalGeneration(gemma),
        tokenizer=tiny.tokenizer(),
        connectors=connectors,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )  # fmt: skip


def _qwen25():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**tiny._LANGUAGE, "num_key_value_heads": 1, "rope_scaling": rope},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 16},
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def _processor(tokenizer, **images):
    """Text and pictures, where Qwen's own processors also want one for videos."""
    return transformers.LlavaProcessor(transformers.Qwen2VLImageProcessor(**images), tokenizer, patch_size=16)


def _kandinsky(transformer, **config):
    defaults = {"in_visual_dim": 4, "out_visual_dim": 4, "in_text_dim": WIDTH, "in_text_dim2": WIDTH, "time_dim": 16}
    defaults |= {"model_dim": 32, "ff_dim": 32, "num_text_blocks": 1, "num_visual_blocks": 2, "axes_dims": (4, 6, 6)}
    model = transformer(**{**defaults, "visual_cond": True, **config})
    for name, weight in model.named_parameters():
        if "modulation" in name:  # these start at zero, which would shut attention out
            torch.nn.init.normal_(weight, std=0.3)
    parts = {**tiny._hunyuan_parts(), "scheduler": tiny._flow(5.0), "tokenizer": _processor(tiny.tokenizer())}
    return {**parts, "text_encoder": _qwen25(), "transformer": model}


@seeded
def kandinsky5(image=False, **config):
    """Its template alone is some 600 byte-level tokens, so a `max_sequence_length` of 1024 lets the prompt in."""
    pipeline = diffusers.Kandinsky5I2VPipeline if image else diffusers.Kandinsky5T2VPipeline
    return pipeline(**_kandinsky(diffusers.Kandinsky5Transformer3DModel, **config))


@seeded
def kandinsky6(**config):
    config = {"in_audio_dim": 4, "out_audio_dim": 4, "visual_token_type_num_embeddings": 2, **config}
    return diffusers.Kandinsky6TI2VAPipeline(
        **_kandinsky(diffusers.Kandinsky6Transformer3DModel, **config),
        audio_vae=diffusers.MMAudioVAE(mel_bins=8, latent_channels=4, hidden_channels=4, layers_per_block=1),
        vocoder=diffusers.MMAudioVocoder(8, 64, resblock_kernel_sizes=(3,), resblock_dilation_sizes=((1,),)),
    )


@seeded
def minimax_h3_transformer(**config):
    defaults = {**tiny._SHAPE, "hidden_size": 32, "num_refiner_layers": 1, "ffn_dim": 32, "text_dim": WIDTH}
    defaults |= {"in_channels": 4, "audio_in_channels": 4, "rope_freq_dim": 2}
    defaults |= {"freq_dim": 16, "time_embed_hidden_dim": 16, "time_embed_dim": 16}
    return diffusers.MiniMaxH3Transformer3DModel(**{**defaults, **config})


@seeded
def minimax_h3(**config):
    """A modular pipeline with both transformers. It makes 124 frames or more, in a step fewer than it is asked."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": _VISION_TOKENS})
    start, end, picture = tokenizer.convert_tokens_to_ids(_VISION_TOKENS)
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    language = {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 16, "rope_scaling": rope}
    qwen = transformers.Qwen3VLConfig(
        text_config={**tiny._LANGUAGE, **language, "num_hidden_layers": 51},  # the pipeline reads the 50th
        vision_config={
            "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": WIDTH,
            "num_position_embeddings": 16, "deepstack_visual_indexes": [0],
        },
        vision_start_token_id=start, vision_end_token_id=end, image_token_id=picture,
    )  # fmt: skip
    tokenizer.image_token = _VISION_TOKENS[2]
    pipe = diffusers.MiniMaxH3Blocks().init_pipeline()
    pipe.update_components(
        transformer=minimax_h3_transformer(**config),
        transformer_ref=minimax_h3_transformer(seed=1, **config),
        vae=diffusers.AutoencoderKLMiniMaxH3(
            latent_channels=4, block_out_channels=(2,) * 6, layers_per_block=1, norm_num_groups=1,
            decoder_num_layers=1, decoder_num_attention_heads=1, decoder_attention_head_dim=16,
            latents_mean=(0.0,) * 4, latents_std=(1.0,) * 4,
        ),
        audio_vae=diffusers.AutoencoderKLMiniMaxH3Audio(
            encoder_dim=2, latent_dim=8, latent_channels=4, num_attention_heads=1, decoder_dim=8,
            decoder_rates=(20, 20, 2), decoder_kernel_sizes=(40, 40, 4), resblock_kernel_sizes=(3,),
            resblock_dilation_sizes=((1,),), latents_mean=[0.0] * 4, latents_std=[1.0] * 4,
        ),
        text_encoder=transformers.Qwen3VLForConditionalGeneration(qwen),
        tokenizer=tokenizer,
        processor=_processor(tokenizer, patch_size=16, size={"shortest_edge": 32 * 32, "longest_edge": 64 * 64}),
        scheduler=diffusers.MiniMaxH3Scheduler(shift=12.0),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
        reference_image_short_edge=64,
    )  # fmt: skip
    return pipe


def _wan_parts():
    """Patches take the place of the VAE's first level, which is most of its time."""
    vae = diffusers.AutoencoderKLWan(
        base_dim=2, dim_mult=[1, 1, 1], temperal_downsample=[True, True], num_res_blocks=1,
        patch_size=2, in_channels=12, out_channels=12,
    )  # fmt: skip
    vae.temperal_downsample = [False, True, True]  # some pipelines work the compression out from this
    return {**tiny._wan_parts(), "vae": vae}


def _wan_pictures():
    encoder = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**tiny._VISION))
    return {**_wan_parts(), "image_encoder": encoder, "image_processor": tiny._clip_images(32)}


_FROM_IMAGE = {**tiny._WAN, "in_channels": 36, "image_dim": WIDTH, "added_kv_proj_dim": 32}


@seeded
def wan_animate():
    transformer = diffusers.WanAnimateTransformer3DModel(
        **_FROM_IMAGE, motion_encoder_size=16, motion_encoder_channel_sizes={"4": 4, "8": 4, "16": 4},
        motion_style_dim=8, motion_dim=4, motion_encoder_dim=8, face_encoder_hidden_dim=8, face_encoder_num_heads=2,
        inject_face_latents_blocks=2,
    )  # fmt: skip
    return diffusers.WanAnimatePipeline(**_wan_pictures(), transformer=transformer)


@seeded
def chronoedit():
    transformer = diffusers.ChronoEditTransformer3DModel(**_FROM_IMAGE)
    return diffusers.ChronoEditPipeline(**_wan_pictures(), transformer=transformer)


@seeded
def skyreels(pipeline="SkyReelsV2Pipeline"):
    from_image = pipeline == "SkyReelsV2ImageToVideoPipeline"
    transformer = diffusers.SkyReelsV2Transformer3DModel(**_FROM_IMAGE if from_image else tiny._WAN)
    return getattr(diffusers, pipeline)(**_wan_pictures() if from_image else _wan_parts(), transformer=transformer)


class NoGuardrail(diffusers.ModelMixin, diffusers.ConfigMixin):
    """Cosmos' pipelines insist on a safety checker, whose own package downloads large models."""

    def __init__(self):
        super().__init__()
        self.register_buffer("device_marker", torch.zeros(1))

    def check_text_safety(self, prompt):
        return True


def _cosmos_shape(channels):
    shape = {**tiny._SHAPE, "in_channels": channels, "text_embed_dim": WIDTH, "adaln_lora_dim": 4, "mlp_ratio": 1.0}
    return {**shape, "concat_padding_mask": False}  # resizing that mask takes torchvision


@seeded
def cosmos(pipeline="Cosmos2VideoToWorldPipeline"):
    """Predict 2, or with `CosmosTextToWorldPipeline` Predict 1, here with the VAE of the later ones."""
    is_first = pipeline == "CosmosTextToWorldPipeline"
    transformer = diffusers.CosmosTransformer3DModel(**_cosmos_shape(16 if is_first else 17))
    parts = {**_wan_parts(), **tiny._t5(), "transformer": transformer, "safety_checker": NoGuardrail()}
    if is_first:
        parts["vae"].register_to_config(temporal_compression_ratio=4, spatial_compression_ratio=8)
    scheduler = (
        diffusers.EDMEulerScheduler() if is_first else diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    )
    return getattr(diffusers, pipeline)(**{**parts, "scheduler": scheduler})


@seeded
def cosmos_transfer():
    shape = {name: value for name, value in _cosmos_shape(17).items() if name.endswith(("heads", "dim", "ratio"))}
    shape["text_embed_dim"] = 2 * WIDTH  # it takes every layer of the encoder
    config = {**_cosmos_shape(17), **shape, "controlnet_block_every_n": 2, "extra_pos_embed_type": None}
    return diffusers.Cosmos2_5_TransferPipeline(
        **{**_wan_parts(), "text_encoder": _qwen25(), "safety_checker": NoGuardrail()},
        transformer=diffusers.CosmosTransformer3DModel(**config),
        controlnet=diffusers.CosmosControlNetModel(n_controlnet_blocks=1, model_channels=32, **shape),
    )


@seeded
def framepack():
    config = {**tiny.hunyuan_transformer().config, "has_image_proj": True, "image_proj_dim": WIDTH}
    vision = transformers.SiglipVisionConfig(**{**tiny._VISION, "patch_size": 8})
    return diffusers.HunyuanVideoFramepackPipeline(
        **tiny._hunyuan_parts(),
        text_encoder=transformers.LlamaModel(transformers.LlamaConfig(**tiny._LANGUAGE)),
        transformer=diffusers.HunyuanVideoFramepackTransformer3DModel.from_config(config, has_clean_x_embedder=True),
        image_encoder=transformers.SiglipVisionModel(vision),
        feature_extractor=transformers.SiglipImageProcessor(size={"height": 32, "width": 32}),
    )

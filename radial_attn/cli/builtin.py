"""The small Wan-architecture pipeline that `generate` runs when it is given no model."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from radial_attn.adapters.presets import Preset
from radial_attn.cli.checkpoint import Checkpoint, read_checkpoint

NOTICE = (
    "The built-in model has random weights, so its video is noise: it shows only that everything runs. "
    "Pass --model for a real video."
)
_TEXT_WIDTH = 32
_LATENT_CHANNELS = 4


def _own_defaults(preset: Preset) -> Preset:
    # 25 latent frames of 384 tokens: enough for sparse attention to pay on a GPU as well as on a CPU.
    return replace(preset, name="the built-in model", height=256, width=384, frames=97, steps=8)


@contextmanager
def open_model(model: str | None) -> Iterator[Checkpoint]:
    """The checkpoint that `--model` names, or the built-in one."""
    if model is not None:
        yield read_checkpoint(model)
        return
    with tempfile.TemporaryDirectory(prefix="radial-attn-") as folder:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _random_pipeline().save_pretrained(folder)
        checkpoint = read_checkpoint(folder)
        yield replace(checkpoint, preset=_own_defaults(checkpoint.preset))


def _random_pipeline() -> WanPipeline:
    letters = ["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    by_byte = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, merges=[]))
    by_byte.pre_tokenizer = pre_tokenizers.ByteLevel()
    text_config = UMT5Config(vocab_size=len(letters), d_model=_TEXT_WIDTH, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    return WanPipeline(
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=by_byte, pad_token="<pad>"),
        text_encoder=UMT5EncoderModel(text_config),
        transformer=WanTransformer3DModel(
            num_layers=3,
            num_attention_heads=1,
            attention_head_dim=64,
            ffn_dim=128,
            in_channels=_LATENT_CHANNELS,
            out_channels=_LATENT_CHANNELS,
            text_dim=_TEXT_WIDTH,
        ),
        # Wan 2.1's compression, with the last doubling done by patches, which a CPU decodes far sooner.
        vae=AutoencoderKLWan(
            base_dim=4,
            z_dim=_LATENT_CHANNELS,
            dim_mult=[1, 1, 1],
            num_res_blocks=1,
            temperal_downsample=[True, True],
            patch_size=2,
            in_channels=12,
            out_channels=12,
            latents_mean=[0.0] * _LATENT_CHANNELS,
            latents_std=[1.0] * _LATENT_CHANNELS,
        ),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
    )

"""Filling the cache. The text encoders and the VAE are loaded in turn, and only if something is missing."""

from collections.abc import Mapping

import diffusers
import torch
from accelerate.utils import release_memory
from torch import Tensor
from tqdm import tqdm

from radial_attn.errors import RadialError
from radial_attn.generation.loading.components import load_components, load_model
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.run.truncation import saying_what_is_cut
from radial_attn.training.cache import Cache, ClipCache
from radial_attn.training.clips import Clip, decode
from radial_attn.training.job import TrainingJob


@torch.no_grad()
def encode_clips(job: TrainingJob, cache: ClipCache, clips: list[Clip], ranks: Ranks) -> None:
    """Encode this process's share of the clips."""
    share = slice(ranks.rank % ranks.count, None, ranks.count)
    captions = list({clip.caption: clip for clip in clips}.values())[share]
    encode_texts(job, cache, {clip.caption: f"the caption of {str(clip.path)!r}" for clip in captions}, ranks)
    videos = list({clip.digest: clip for clip in clips}.values())[share]
    if missing := [clip for clip in videos if not cache.has(cache.latents(clip.digest))]:
        _encode_videos(job, cache, missing, ranks)
        release_memory()


@torch.no_grad()
def encode_texts(job: TrainingJob, cache: Cache, texts: Mapping[str, str], ranks: Ranks) -> None:
    """`texts` maps each text to what messages call it."""
    if missing := {text: name for text, name in texts.items() if not cache.has(cache.text(text))}:
        _encode_texts(job, cache, missing, ranks)
        release_memory()


def _encode_texts(job: TrainingJob, cache: Cache, texts: Mapping[str, str], ranks: Ranks) -> None:
    checkpoint, place = job.checkpoint, job.placement
    kind, left_out = getattr(diffusers, checkpoint.pipeline_class), ("vae", *checkpoint.experts)
    pipe = load_components(checkpoint, kind, {"default": place.dtype}, left_out)
    pipe.to(place.device)
    for text, name in tqdm(texts.items(), "Encoding text", unit="text", disable=not ranks.leads):
        with saying_what_is_cut(pipe, {name: text}):
            conditions = job.training.conditions(pipe, text, place.device)
        cache.put(cache.text(text), _finite(conditions, name))


def _encode_videos(job: TrainingJob, cache: ClipCache, clips: list[Clip], ranks: Ranks) -> None:
    checkpoint, device, dtype = job.checkpoint, job.placement.device, cache.vae_dtype
    vae = load_model(checkpoint, "vae", dtype)
    vae.to(device)
    if cache.tile_vae:
        vae.enable_tiling()
    for clip in tqdm(clips, "Encoding clips", unit="clip", disable=not ranks.leads):
        pixels = torch.tensor(decode(clip.path, job.record), device=device).permute(3, 0, 1, 2)[None]
        latents = vae.encode(pixels.float().div_(127.5).sub_(1).to(dtype)).latent_dist.mode().float()
        latents = job.training.normalize(vae.config, latents)
        cache.put(cache.latents(clip.digest), _finite({"latents": latents}, repr(str(clip.path))))


def _finite(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise RadialError(f"encoding {name} gave NaN; check the model's weights, or try --dtype float32")
    return tensors

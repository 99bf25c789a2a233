"""Loading a job's pipeline: precision, scheduler, LoRAs, savings, decoding and device."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from radial_attn.adapters.diffusers.chunking import chunk_blocks
from radial_attn.generation.loading.components import load_components
from radial_attn.generation.loading.lora.adapter import load_loras
from radial_attn.generation.request.job import Job
from radial_attn.generation.run.wan_decoder import streamline


def load_pipeline(job: Job) -> Any:
    """The pipeline, ready to run and not yet patched."""
    checkpoint, loading, savings = job.checkpoint, job.checkpoint.family.loading, job.savings
    dtypes = {"default": job.placement.dtype, **dict.fromkeys(loading.float32, torch.float32)}
    dtypes |= {"vae": savings.vae_dtype} if savings.vae_dtype else {}
    loaded = {"scheduler": job.schedule.scheduler(checkpoint)} if job.schedule.changes else {}
    unused = job.task.unused(checkpoint)
    pipe = load_components(checkpoint, job.task.pipeline_class, dtypes, unused, loaded, savings.files)
    if loading.after_loading is not None:
        loading.after_loading(pipe, checkpoint.preset)
    if job.guider:
        pipe.guider = pipe.guider.new(enabled=True, **job.guider)  # a distilled checkpoint has it off
    if checkpoint.family.can_chunk and not job.settings.compile:
        chunk_blocks(pipe)
    load_loras(pipe, job.loras)
    savings.apply(pipe, job.placement)
    if job.placement.device.type == "cuda" and type(pipe.vae).__name__ == "AutoencoderKLWan":
        streamline(pipe.vae.decoder)
    if job.tile_vae or (job.tile_vae is None and loading.tile_vae):
        pipe.vae.enable_tiling(**_strides(pipe.vae, job))
    elif job.tile_vae is None:
        pipe.vae.decode = _tiling_if_needed(pipe.vae)
    else:
        pipe.vae.disable_tiling()
    job.placement.move(pipe)
    return pipe


def _strides(vae: Any, job: Job) -> dict[str, int]:
    """Tile strides that avoid a last tile one latent wide (as at 480 pixels), which breaks LTX-2's reflect padding."""
    if vae.config.get("decoder_spatial_padding_mode") != "reflect":
        return {}
    latent, strides = job.checkpoint.preset.vae_stride[1], {}
    for side in ("height", "width"):
        name = f"tile_sample_stride_{side}"
        strides[name] = next(n for n in range(getattr(vae, name), 0, -latent) if job.arguments[side] % n != latent)
    return strides


def _tiling_if_needed(vae: Any) -> Callable[..., Any]:
    """A `decode` that tries again in tiles when memory runs out, rather than lose the denoising."""
    decode = vae.decode

    def decode_or_tile(*args: Any, **kwargs: Any) -> Any:
        try:
            return decode(*args, **kwargs)
        except torch.OutOfMemoryError:
            if vae.use_tiling:
                raise
        # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
        warnings.warn(
            "decoding ran out of memory, and is tried again in tiles; --tile-vae does so at once", stacklevel=2
        )
        vae.enable_tiling()
        return decode(*args, **kwargs)

    return decode_or_tile

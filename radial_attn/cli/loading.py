"""Loading a job's pipeline: precision, scheduler, LoRAs, decoding and device."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from radial_attn.cli.console import explain
from radial_attn.cli.job import Job
from radial_attn.errors import InputError, one_line

# Their decoders take the whole clip at once, which no GPU holds at the default sizes.
_NEED_TILES = (
    "AutoencoderKLHunyuanVideo",
    "AutoencoderKLHunyuanVideo15",
    "AutoencoderKLMochi",
    "AutoencoderKLCogVideoX",
)


def load_pipeline(job: Job) -> Any:
    """The stock pipeline, ready to run and not yet patched."""
    dtypes = {"default": job.placement.dtype}
    if job.checkpoint.preset.transformer_class.startswith("Wan"):  # as Wan's authors run these two
        dtypes |= {"vae": torch.float32, "image_encoder": torch.float32}
    pipe = from_pretrained(job.task.pipeline_class, job.checkpoint.source, dtypes)
    if job.scheduler:
        pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, **job.scheduler)
    if job.guider:
        pipe.guider = pipe.guider.new(enabled=True, **job.guider)  # a distilled checkpoint has it off
    for lora in job.loras:
        lora.load(pipe)
    if job.tile_vae or (job.tile_vae is None and type(pipe.vae).__name__ in _NEED_TILES):
        pipe.vae.enable_tiling()
    elif job.tile_vae is None:
        pipe.vae.decode = _tiling_if_needed(pipe.vae)
    job.placement.move(pipe)
    return pipe


def from_pretrained(kind: Any, source: str, dtype: torch.dtype | dict[str, torch.dtype], **keywords: Any) -> Any:
    """A pipeline or a model of the class `kind`, or a refusal in one line."""
    try:
        with warnings.catch_warnings():
            # Newer releases prefer `dtype`, which older ones would ignore.
            warnings.filterwarnings("ignore", message=".*torch_dtype", category=FutureWarning)
            return kind.from_pretrained(source, torch_dtype=dtype, **keywords)
    except Exception as error:  # a missing or damaged file surfaces in many classes, from three libraries
        if explain(error):
            raise
        raise InputError(
            f"cannot load the model {source!r} ({one_line(error)}); check that its download is whole"
        ) from error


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

"""From a VAE's output to frames of bytes, a few frames at a time where the VAE makes them so."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from radial_attn.errors import RadialError

# These decode once, and return all that their VAE decodes.
_STREAMING_PIPELINES = ("WanPipeline", "WanImageToVideoPipeline", "WanVideoToVideoPipeline", "WanVACEPipeline")
_FRAMES_AT_ONCE = 4


def to_bytes(video: Tensor, dtype: torch.dtype) -> np.ndarray:
    """uint8 `[frames, height, width, 3]` from `[frames, 3, height, width]` in 0 to 1. `dtype` is the model's."""
    video = video.permute(0, 2, 3, 1)
    frames = torch.empty(video.shape, dtype=torch.uint8, device="cpu")
    for source, target in zip(video.split(_FRAMES_AT_ONCE), frames.split(_FRAMES_AT_ONCE), strict=True):
        if not source.isfinite().all():
            wider = "bfloat16" if dtype == torch.float16 else "float32"
            raise RadialError(
                f"the model produced NaN, so there is no video; try --dtype {wider}, and check the weights and guidance"
            )
        target.copy_((source.float() * 255).round_().to(torch.uint8, memory_format=torch.contiguous_format))
    return frames.numpy()


@contextmanager
def taking_frames(pipe: Any, dtype: torch.dtype, on_frames: Callable[[np.ndarray], None]) -> Iterator[list[np.ndarray]]:
    """Take the frames that Wan's decoder makes from each latent frame, and yield the list that they are added to.

    The VAE is left none of them, so the pipeline returns a video of no frames. Other pipelines, and a VAE that decodes
    in tiles, return their video as usual.
    """
    taken: list[np.ndarray] = []
    vae = pipe.vae
    if type(pipe).__name__ not in _STREAMING_PIPELINES or type(vae).__name__ != "AutoencoderKLWan":
        yield taken
        return
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    def take(decoder: Any, args: Any, output: Tensor) -> Tensor:
        if vae.use_tiling:
            return output
        pixels = unpatchify(output, vae.config.patch_size or 1).clamp(-1, 1)
        taken.append(to_bytes(pipe.video_processor.postprocess_video(pixels, output_type="pt")[0], dtype))
        on_frames(taken[-1])
        return output[:, :, :0]

    try:
        with vae.decoder.register_forward_hook(take):
            yield taken
    finally:
        vae.clear_cache()  # after an error it would hold gigabytes through a batch's next video

"""From a VAE's output to frames of bytes, a few frames at a time where the VAE makes them so."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from radial_attn.errors import RadialError

# These decode once, and return all that their VAE decodes.
_WAN_PIPELINES = ("WanPipeline", "WanImageToVideoPipeline", "WanVideoToVideoPipeline", "WanVACEPipeline")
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
    """Give `on_frames` each few frames that the VAE has finished, and yield the list that they are added to.

    This covers Wan's VAE and HunyuanVideo's. If the pipeline still returns a video, that is the true one.
    """
    taken: list[np.ndarray] = []

    def take(pixels: Tensor) -> None:
        taken.append(to_bytes(pipe.video_processor.postprocess_video(pixels, output_type="pt")[0], dtype))
        on_frames(taken[-1])

    with ExitStack() as stack:
        if type(pipe.vae).__name__ == "AutoencoderKLWan" and type(pipe).__name__ in _WAN_PIPELINES:
            stack.enter_context(_taking_from_wan(pipe.vae, take))
        elif type(pipe.vae).__name__ == "AutoencoderKLHunyuanVideo":
            stack.enter_context(_copying_from_hunyuan(pipe.vae, take))
        yield taken


@contextmanager
def _taking_from_wan(vae: Any, take: Callable[[Tensor], None]) -> Iterator[None]:
    """Unless the VAE runs in tiles, it is left no frames, which saves their memory. The pipeline then returns none."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    def after_decoder(decoder: Any, args: Any, output: Tensor) -> Tensor:
        if vae.use_tiling:
            return output
        take(unpatchify(output, vae.config.patch_size or 1).clamp(-1, 1))
        return output[:, :, :0]

    try:
        with vae.decoder.register_forward_hook(after_decoder):
            yield
    finally:
        vae.clear_cache()  # after an error it would hold gigabytes through a batch's next video


@contextmanager
def _copying_from_hunyuan(vae: Any, take: Callable[[Tensor], None]) -> Iterator[None]:
    """This VAE decodes overlapping clips, and blends them only at the end. Here a copy of each is blended at once."""
    stride, decode_in_tiles = vae.tile_sample_stride_num_frames, vae.tiled_decode
    earlier: Tensor | None = None
    is_in_tiles = False

    def after_clip(clip: Tensor) -> None:
        nonlocal earlier
        if earlier is None:
            earlier, finished = clip, stride + 1
        else:
            overlap = vae.tile_sample_min_num_frames - stride
            earlier, finished = vae.blend_t(earlier, clip[:, :, 1:].clone(), overlap), stride
        if earlier.shape[2]:  # the last clip may have only the frame that each later clip drops
            take(earlier[:, :, :finished])

    def tiled_decode(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_in_tiles
        is_in_tiles = True
        output = decode_in_tiles(*args, **kwargs)
        after_clip(output[0])
        return output

    vae.tiled_decode = tiled_decode
    try:
        with vae.decoder.register_forward_hook(lambda _, args, clip: None if is_in_tiles else after_clip(clip)):
            yield
    finally:
        del vae.tiled_decode

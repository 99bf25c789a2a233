"""Wan's decoder with fewer passes over its frames, which otherwise take much of its time on a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from radial_attn.adapters.diffusers.own_forward import set_forward
from radial_attn.adapters.diffusers.stock_code import checksum

_CLASSES = "WanCausalConv3d", "WanRMS_norm", "WanUpsample"
# The checksums of those classes' `forward`, in diffusers 0.36 to 0.44.
_CONVOLUTIONS, _NORMS, _UPSAMPLINGS = {0xACC6A450}, {0x0893544C, 0x1B4CE732}, {0xAF893A86}
_LEAST_LENGTH = 1e-12  # as in `F.normalize`


def streamline(decoder: nn.Module) -> None:
    """Keep the channels last, as cuDNN wants them, and replace the layers' code where it is the code that we know."""
    for layer in decoder.modules():
        known = checksum(type(layer).forward.__code__) if type(layer).__name__ in _CLASSES else None
        if known in _CONVOLUTIONS:
            layer.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
            set_forward(layer, _convolve, is_block=False)
        elif known in _NORMS and layer.channel_first and not isinstance(layer.bias, Tensor):
            set_forward(layer, _normalize, is_block=False)
        elif known in _UPSAMPLINGS and layer.mode == "nearest-exact":  # it only repeats values, and so needs no float32
            set_forward(layer, nn.Upsample.forward, is_block=False)


def _convolve(layer: Any, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
    """One copy puts the earlier frames, or zeros, before `x`. The convolution pads the sides by itself."""
    width, _, height, _, earlier, _ = layer._padding
    if earlier:
        shape = *x.shape[:2], earlier + x.shape[2], *x.shape[3:]
        frames = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last_3d)
        blank = earlier - (0 if cache_x is None else cache_x.shape[2])
        frames[:, :, :blank], frames[:, :, earlier:] = 0, x
        if cache_x is not None:
            frames[:, :, blank:earlier] = cache_x
        x = frames
    return F.conv3d(x, layer.weight, layer.bias, layer.stride, (0, height, width))


def _normalize(layer: Any, x: Tensor) -> Tensor:
    channels = x.shape[1]
    return F.rms_norm(x.movedim(1, -1), [channels], layer.gamma.flatten(), _LEAST_LENGTH**2 / channels).movedim(-1, 1)

"""Reading how far the denoising has come from the timestep that a transformer is given."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from radial_attn.families import built_in_family

_NAMES = ("timestep", "timesteps", "t")
_USUAL_RANGE = 1000.0, 0.0
# The timesteps of pure noise and of the finished video, for the transformer classes that do not use the usual range.
_RANGES = {
    "CosmosTransformer3DModel": (1.0, 0.0),
    "MochiTransformer3DModel": (0.0, 1000.0),
    "MiniMaxH3Transformer3DModel": (0.0, 1.0),
}


def falling_timestep(transformer: Any, inputs: Mapping[str, Any]) -> float | None:
    """The noisiest sample's or token's timestep, flipped if necessary so that it decreases. None if unreadable."""
    given = next((inputs[name] for name in _NAMES if name in inputs), None)
    start, end = _range_of(transformer)
    if isinstance(given, Tensor) and given.numel() and _can_read(given):
        given = (given.max() if start > end else given.min()).item()
    if not isinstance(given, numbers.Real) or not math.isfinite(given):
        return None
    return float(given) if start > end else end - float(given)


def pure_noise_of(transformer: Any, first_timestep: float | None) -> float:
    """`falling_timestep` at pure noise. An unknown model whose first timestep is at most 1 uses the range 1 to 0."""
    if built_in_family(transformer) is None and first_timestep is not None and first_timestep <= 1:
        return 1.0
    return max(_range_of(transformer))


def _range_of(transformer: Any) -> tuple[float, float]:
    return next(
        (_RANGES[base.__name__] for base in type(transformer).__mro__ if base.__name__ in _RANGES), _USUAL_RANGE
    )


def _can_read(tensor: Tensor) -> bool:
    return not tensor.is_meta and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())

"""`HeadChecks`: what each head of a call ran under a tolerance, and how far that lay from dense attention."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

# The relative error that rounding alone gives a call, by the name of its dtype.
ROUNDING = {"bfloat16": 0.002, "float16": 0.0003}


class Int8Rounding(NamedTuple):
    """The relative error of the `int8` backend, with a margin."""

    usual: float
    on_noise: float  # heads that are like noise run dense


WITH_INT8_VALUES, WITH_FP8_VALUES = Int8Rounding(0.008, 0.02), Int8Rounding(0.012, 0.045)


def int8_rounding(arch: int) -> Int8Rounding:
    return WITH_FP8_VALUES if arch == 90 else WITH_INT8_VALUES


class Kind(IntEnum):
    """What a head ran."""

    ADAPTIVE = 0
    RADIAL = 1
    DENSE = 2


class HeadChecks(NamedTuple):
    """Each field is float32 `[batch, heads]`, on the device. Under Ulysses, every rank has all the layer's heads.

    An item's relative error is the square root of the sum of its `squared_error` over that of its `squared_norm`. Both
    are 0 where the whole call ran dense without probes. They are NaN for a head whose output is not finite.

    Attributes:
        squared_error: Of the call's output against dense attention: a mean over the queries, estimated from the probes.
        squared_norm: The same of dense attention's output. Both may carry a common factor, so use only their ratio.
        density: The share of all blocks that the head computed exactly.
        kind: A `Kind`.
        is_capped: 1 for all heads of an item in which the ceiling on the density kept the tolerance from being held.
        is_quantized: 1 if the head's output was computed in 8 bits.
    """

    squared_error: Tensor
    squared_norm: Tensor
    density: Tensor
    kind: Tensor
    is_capped: Tensor
    is_quantized: Tensor

"""When `backend="auto"` runs a call in 8 bits, and which backend then runs the heads that need 16.

`auto` takes `int8` if the call's tolerance has room for its rounding, and if it is the faster on this GPU. The rule
does not look at the number of heads, so ranks of Ulysses with the same GPU choose alike.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

from radial_attn.backends import BACKENDS, choose_backend
from radial_attn.backends.base import Backend, Problem
from radial_attn.backends.int8 import BACKEND as INT8
from radial_attn.backends.machine import arch_of
from radial_attn.masks.adaptive.usual import usual_densities

LEAST_TOLERANCE = 0.025
# On Hopper, 8-bit products are only twice as fast. That gains nothing on narrow heads, where the softmax takes the
# time. Nor does it pay for rounding K and V and for the second pass, unless each query keeps many keys.
# It wins on Wan at 720p, where a query keeps about 8,000 keys, and loses at 480p.
LEAST_HEAD_DIM_ON_HOPPER, LEAST_KEPT_KEYS_ON_HOPPER = 65, 7_000
# On these they are up to four times as fast. Data-centre Blackwell, sm100, is left out because nothing is known of it.
ALWAYS_FASTER_ON = *range(80, 90), *range(120, 130)


def int8_works(problem: Problem) -> bool:
    """Whether this GPU's own `int8` kernel runs. On Hopper, the portable one would be slower than `hopper`."""
    if INT8.why_not(problem):
        return False
    kernel = INT8.portable if INT8.hopper.why_not(problem) else INT8.hopper
    if reason := kernel.why_broken(problem):
        warnings.warn(f"radial_attn stays in 16 bits, because 'int8' cannot run: {reason}", stacklevel=2)
    return not reason


def fastest_within(
    tolerance: float | None,
    pairs: int,
    exact: Backend[Any],
    problem: Problem,
    works: Callable[[Problem], bool] = int8_works,
) -> Backend[Any]:
    """`int8`, or else `exact`, which is `auto`'s choice in 16 bits. `pairs` is the queries times the keys."""
    if tolerance is None or tolerance < LEAST_TOLERANCE:
        return exact
    if exact.name == "hopper":
        tokens = math.isqrt(max(pairs, 1))
        kept_keys = usual_densities(tolerance, tokens).mean * tokens
        pays = problem.head_dim >= LEAST_HEAD_DIM_ON_HOPPER and kept_keys >= LEAST_KEPT_KEYS_ON_HOPPER
    else:
        pays = exact.gpu_kernels and arch_of(problem.device) in ALWAYS_FASTER_ON
    return INT8 if pays and works(problem) else exact


def backend_for(name: str, tolerance: float | None, pairs: int, problem: Problem) -> Backend[Any]:
    """The backend of an adaptive call. A named one that cannot run raises `BackendError`."""
    chosen = choose_backend(name, problem)
    return fastest_within(tolerance, pairs, chosen, problem) if name == "auto" else chosen


def exact_kernels(problem: Problem) -> Backend[Any]:
    """The backend for the heads that `int8` rounds too coarsely. On a CPU it runs in Triton's interpreter."""
    backend = choose_backend("auto", problem)
    return backend if backend.gpu_kernels else BACKENDS["triton"]

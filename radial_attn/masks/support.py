"""What a method supports beyond plain inference on one GPU. This is the one place that words a refusal of that.

`sparse_attention` and `ring_attention` lie below the methods, and check their own arguments.
"""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple


class Use(Enum):
    """A way of running a model that not every method supports.

    Each value has what an error says of a method without it, and how the user can do without the use.
    """

    GRADIENTS = "has no gradients", "use torch.no_grad() if you are not training"
    CAUSAL = "does not support causal chunks, where later chunks must not reach earlier ones", None
    KEY_CACHE = "does not support a key cache", "leave out query_frames"
    RING = "does not run under ring attention", "set ring_degree to 1"
    ULYSSES = "does not run under sequence parallelism", "run in one process"


EVERY_USE = frozenset(Use)


class Support(NamedTuple):
    """The uses that one method, or one setting, supports.

    Attributes:
        subject: What an error calls it.
        uses: Those that it supports.
        fix: How the user can do without it.
    """

    subject: str
    uses: frozenset[Use]
    fix: str = "leave it out"


# The settings that any method may be given. Summaries of the skipped blocks would mix later chunks into earlier ones,
# and measuring needs every query and all of a head's keys.
OF_SETTINGS = (
    Support("far_field", frozenset({Use.KEY_CACHE, Use.ULYSSES})),
    Support("measure", frozenset({Use.GRADIENTS, Use.ULYSSES})),
)

# What `adaptive_attention` supports under a tolerance, which bounds the output's error and not that of a gradient.
TOLERANCE = Support("a tolerance", frozenset({Use.KEY_CACHE, Use.ULYSSES}), "give a density in its place")

# The ways of sharing a forward that cannot train. The backward pass of diffusers' would run dense attention.
RING_ATTENTION = Support("ring attention", EVERY_USE - {Use.GRADIENTS}, "set ring_degree to 1")
PARALLELISM_OF_DIFFUSERS = Support(
    "enable_parallelism with sparse attention", EVERY_USE - {Use.GRADIENTS}, "call radial_attn.parallelize in its place"
)


def parallel_uses(ring_degree: int) -> tuple[Use, ...]:
    """What sequence parallelism asks of a method."""
    return (Use.RING, Use.ULYSSES) if ring_degree > 1 else (Use.ULYSSES,)


def why_unsupported(uses: Iterable[Use], supports: Iterable[Support]) -> str | None:
    """The message for the first of the uses that one of `supports` lacks, or None if all have them all."""
    for use, support in ((use, support) for support in supports for use in uses):
        if use not in support.uses:
            lack, other_fix = use.value
            return f"{support.subject} {lack}; {support.fix}" + (f", or {other_fix}" if other_fix else "")
    return None

"""The constants of adaptive attention, and what its stages hand on. Nothing here imports Triton.

docs/adaptive.md gives the method, and what each constant is worth.
"""

from typing import NamedTuple

from torch import Tensor

BLOCK = 128  # tokens on each side of a block
RUN = 64  # keys in one summary
PART = 32  # queries whose mean has one vote in the choice of blocks
DENSITY_BITS = 24  # a density is a fixed-point number, so that the host and the device round it alike

RANK = 16  # coordinates in which tokens are compared
MOMENT_SAMPLES = 2048
OUTLIER_RATIO = 16.0  # a token this many times the usual size stays out of the moments
FIT_ROUNDS = 3  # of subspace iteration, each over the queries and then the keys
FEATURE_LIMIT = 4.0  # in units of the features' root mean square norm

CUT_SAMPLES = 256
CUT_STARTS = 16
CUT_ROUNDS = 3

REACH = 2.0  # a run is judged by its mean score plus this many standard deviations
# Scores that vary about their mean give a run more weight than its summary has (Jensen's inequality). So the
# summary's log-weight is raised by this share of their standard deviation, up to a limit.
LIFT, LIFT_LIMIT = 0.2, 0.7

SLOPE_RUNS = 256  # the most runs that the slope is fitted on
SLOPE_PIECES = 16  # programs for each head. Their sums are added in a fixed order, so that results repeat.
SLOPE_VARIANCE = 8.0  # a run whose scores vary by this much is far from linear, and counts half
LOG_NO_SPREAD = -45.0  # values whose spread has a lower base-2 logarithm are all the same


class Counts(NamedTuple):
    """The sizes that depend on an item's padding. On the device they are an int32 tensor, in this order.

    An order lists the ordered blocks of video first. Every other token follows, in its old order, and stays exact:
    the leading tokens, the video's last few that fill no block, the trailing tokens and the padding.
    """

    q_blocks: int
    k_blocks: int
    kept: int  # of the ordered key blocks, by each ordered block of queries
    length: int  # valid keys


class Sizes(NamedTuple):
    """What the `Counts` follow from, beside an item's length."""

    leading: int
    q_blocks: int  # with no padding
    k_blocks: int
    density: int  # in units of its last bit


class Ordering(NamedTuple):
    """One batch item's orders, for each query head."""

    queries: Tensor  # int32 [heads, at least the queries]: the token at each place
    keys: Tensor
    q_moments: Tensor  # float32 [heads, 2, padded dim]: the mean and the variance of each channel of the queries
    q_means: Tensor  # [heads, parts, padded dim], set within the ordered blocks. NaN and infinity count as 0.
    counts: Tensor

    def of_heads(self, heads: slice) -> "Ordering":
        return Ordering(self.queries[heads], self.keys[heads], self.q_moments[heads], self.q_means[heads], self.counts)

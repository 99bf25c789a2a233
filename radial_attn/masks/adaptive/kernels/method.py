"""The constants of adaptive attention, and the data passed between its stages. Nothing here imports Triton.

Tokens are sorted so that similar ones are adjacent. A *run* is `RUN` consecutive sorted keys, and has one summary. A
*part* is `PART` consecutive sorted queries, which are scored through their mean. docs/adaptive.md describes the method.
"""

from typing import NamedTuple

from torch import Tensor

from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import SUMMARY_TILE

BLOCK = 128  # tokens on each side of a block
RUN = 64  # keys in one summary
PART = 32  # queries that are averaged to score the key blocks
MOST_HEADS_AT_ONCE = 64  # in one launch of the attention kernel
DENSITY_BITS = 24  # a density is a fixed-point number, so that the host and the device round it alike

RANK = 16  # dimensions of the features by which tokens are sorted
MOMENT_SAMPLES = 2048
OUTLIER_RATIO = 16.0  # a token this many times the usual size stays out of the moments
FIT_ROUNDS = 3  # of subspace iteration, each over the queries and then the keys
FEATURE_LIMIT = 4.0  # in units of the features' root mean square norm

# Each bisection runs 2-means on this many sampled tokens, from this many starts, for this many iterations.
CUT_SAMPLES = 256
CUT_STARTS = 16
CUT_ROUNDS = 3

REACH = 2.0  # a run is ranked by its mean score plus this many standard deviations
# Scores that vary about their mean give a run more weight than its summary has (Jensen's inequality). So the
# summary's log-weight is raised by this share of their standard deviation, up to a limit.
LIFT, LIFT_LIMIT = 0.2, 0.7

SLOPE_RUNS = 256  # the most runs that the slope is fitted on
SLOPE_PIECES = 16  # programs for each head. Their sums are added in a fixed order, so that results repeat.
SLOPE_VARIANCE = 8.0  # a run whose scores have this variance is far from linear, and has half the weight in the fit
LOG_NO_SPREAD = -45.0  # a run's values count as constant if log2 of their standard deviation is below this

# Under a tolerance, each head is tried on a few queries, the probes.
PROBES = 256
PROBE_TILE = 64  # probes that share one sketch
# A query's *misfit* is the variance of its scores about those of its part's mean, up to a limit, cubed. The few that
# fit worst hold most of the error, so this share of the probes is drawn in proportion to it, and the rest evenly.
BY_MISFIT, MISFIT_LIMIT, LEAST_MISFIT = 0.7, 64.0, 1e-18
SKETCH = 16  # the kernels compare outputs in this many random directions
LEVELS = 16  # densities that a head can take in each of its two orders. The last is dense.
# What a head may add to the log-weights of its summaries, in base 2.
LOG_GAINS = (*(step / 8 for step in range(-8, 17)), 2.25, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0)
# A level's error counts with this many standard errors on top, or the choice would favour heads with a lucky sample.
MARGIN = 0.5
# Where few queries hold the error, the sample can reach 0 a level too early. So a sorted level counts with at least
# this many times the largest error of one probe at the level below. That floor falls by so many powers of two a level.
UNSEEN, UNSEEN_DECAY = 1.5, 1.5
LOWEST_PRICE, PRICE_STEP, PRICE_BITS = -20.0, 1 / 16, 10  # the prices on squared error, as powers of two
OVERDRAFT = 1.05  # 8-bit rounding may take a call's error to this many times its tolerance before heads run again


def run_slots(kv_tokens: int) -> int:
    """The runs that the kernels' tables have room for: those of all keys, in whole tiles."""
    return ceil_div(kv_tokens, RUN * SUMMARY_TILE) * SUMMARY_TILE


class Counts(NamedTuple):
    """The sizes that depend on an item's padding. On the device they are an int32 tensor, in this order.

    A permutation lists the sorted video blocks first. All other tokens follow in their original order, and stay exact:
    the leading tokens, the video's last few that fill no block, the trailing tokens and the padding.
    """

    q_blocks: int
    k_blocks: int
    kept: int  # how many of the sorted key blocks each sorted query block keeps
    length: int  # valid keys


class Sizes(NamedTuple):
    """The inputs from which a kernel computes the `Counts`, given an item's length."""

    leading: int
    q_blocks: int  # with no padding
    k_blocks: int
    density: int  # in fixed point, with `DENSITY_BITS` fractional bits


class Curves(NamedTuple):
    """What the probes found of each head's options. tolerance/options.py explains the options and the levels."""

    table: Tensor  # [heads, 1 + options]: the mean squared norm, then each error; infinity for an option that it lacks
    log_gains: Tensor  # [heads, options]: the best of `LOG_GAINS`


class Choice(NamedTuple):
    options: Tensor  # [heads]
    is_capped: Tensor  # a scalar: whether the ceiling kept the call from holding the tolerance


class Decision(NamedTuple):
    """What the choice of blocks reads under a tolerance."""

    chosen: Tensor  # each head's option
    log_gains: Tensor  # as in `Curves`
    costs: Tensor  # [options]: the pairs of whole video blocks that a head keeps
    radial_levels: Tensor  # int8 [query blocks, key blocks]
    radial_starts: Tensor  # int32 [levels, query blocks + 1]: the blocks that a radial level keeps before each row
    in_16_bits: Tensor  # int32 [heads]: 1 for a head that the 16-bit kernel runs, and 0 for one that the 8-bit one does


class Ordering(NamedTuple):
    """One batch item's permutations of the queries and the keys, for each query head."""

    queries: Tensor  # int32 [heads, at least the queries]: the token at each sorted position
    keys: Tensor
    moments: Tensor  # float32 [heads, 3, padded dim]: each channel's mean and variance in Q, and its variance in K
    q_means: Tensor  # [heads, parts, padded dim], defined within the sorted blocks. NaN and infinity count as 0.
    misfits: Tensor  # float32, shaped like `queries` and in their sorted order; defined within the sorted blocks
    block_misfits: Tensor  # [heads, blocks]: their sums
    counts: Tensor

    def of_heads(self, heads: slice) -> "Ordering":
        return Ordering._make([*(field[heads] for field in self[:-1]), self.counts])

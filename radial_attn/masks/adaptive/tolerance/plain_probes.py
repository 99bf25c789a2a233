"""The probes of one head in plain torch: which queries they are, and their errors at every level."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.masks.adaptive.kernels.method import BLOCK, BY_MISFIT, LEVELS, LOG_GAINS, PROBES, RUN, Counts
from radial_attn.masks.adaptive.plain import Head
from radial_attn.ops.sampling import spread


class Probed(NamedTuple):
    dense: Tensor  # [probes, dim]
    errors: Tensor  # [probes, levels, gains]: the squared distance from `dense`


def draw_probes(misfits: Tensor) -> tuple[Tensor, Tensor]:
    """The probes' positions in the sorted order, and the share of all queries that each stands for.

    They are evenly spaced along the queries' chances, so every kind of query that is common enough gets one.
    """
    chances = BY_MISFIT * misfits / misfits.sum() + (1 - BY_MISFIT) / len(misfits)
    points = spread(PROBES, 2**24, misfits.device).to(misfits) / 2**24
    places = torch.searchsorted(chances.cumsum(0), points, right=True).clamp(max=len(misfits) - 1)
    return places, 1 / (chances[places] * len(misfits) * PROBES)


def levels_by_importance(importance: Tensor, kept: Tensor) -> Tensor:
    """For each pair of blocks, the first level that keeps it, where level `i` keeps `kept[i]` blocks in each row."""
    return torch.bucketize(importance.argsort(dim=1, descending=True, stable=True).argsort(dim=1), kept, right=True)


def probe(
    own: tuple[Tensor, Tensor, Tensor], head: Head, levels: Tensor, places: Tensor, counts: Counts, scale: float
) -> Probed:
    """Run the queries at these `places` of the head's order at every level, with every gain on the summaries."""
    tokens, runs, keys = head.q_order[places], len(head.log_weights), head.k_order[: counts.length]
    q, k, v = (x[rows].to(head.key.dtype) for x, rows in zip(own, (tokens, keys, keys), strict=True))
    scores, spare = q @ k.T * scale, -len(k) % BLOCK
    log_total = scores.logsumexp(1, keepdim=True)
    weights = F.pad(scores.sub_(log_total).exp_(), (0, spare)).unflatten(1, (-1, BLOCK))
    by_block = (weights.transpose(0, 1) @ F.pad(v, (0, 0, 0, spare)).unflatten(0, (-1, BLOCK))).transpose(0, 1)

    first_level = F.pad(levels[places // BLOCK], (0, weights.shape[1] - counts.k_blocks))  # the text is always kept
    is_kept = (first_level[:, None] <= torch.arange(LEVELS, device=q.device)[:, None]).to(q.dtype)
    kept_sum, kept_weight = is_kept @ by_block, is_kept @ weights.sum(2, keepdim=True)
    far = (q @ head.key[:runs].T * scale + head.log_weights * math.log(2) - log_total).exp()
    far = (1 - is_kept).repeat_interleave(BLOCK // RUN, 2)[..., :runs] * far[:, None]
    far_sum, far_weight = far @ head.value[:runs], far.sum(2, keepdim=True)
    if head.slope is not None:
        moved = q @ head.slope.matrix[0] - head.slope.offset
        far_sum += far_weight * (head.slope.size * moved * (1 + moved.square().sum(1, keepdim=True)).rsqrt())[:, None]

    # With a gain g, the output misses by (near + g * beyond) / (kept_weight + g * far_weight).
    dense, total, gains = kept_sum[:, -1] / kept_weight[:, -1], kept_weight + far_weight, 2 ** q.new_tensor(LOG_GAINS)
    near, beyond = (kept_sum - dense[:, None] * kept_weight) / total, (far_sum - dense[:, None] * far_weight) / total
    terms = [(x * y).sum(2, keepdim=True) for x, y in ((near, near), (near, beyond), (beyond, beyond))]
    errors = (terms[0] + 2 * gains * terms[1] + gains**2 * terms[2]).abs()
    errors /= ((kept_weight + gains * far_weight) / total).square()
    # Where both weights underflow, the level has missed all that this query attends to.
    errors = errors.where(errors.isfinite(), 4 * dense.square().sum(1)[:, None, None])
    errors = errors.where(dense.isfinite().all(1)[:, None, None], math.inf)
    errors[:, -1] = 0
    return Probed(dense, errors)

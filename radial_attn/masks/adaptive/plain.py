"""The plain torch version of `kernels/`, for one head. It selects equally good blocks, but not the same ones."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import Slope, Summaries
from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.method import BLOCK, PART, RUN, Counts
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.ops.sampling import spread

_TINY = 1e-30


class _Moments(NamedTuple):
    mean: Tensor
    covariance: Tensor


class Head(NamedTuple):
    """One head in one order of its tokens, before any block is chosen.

    Attributes:
        key: The summaries' keys, `[slots, dim]`, and likewise `value`.
        log_weights: Those of the summaries that stand for keys, `[runs]`.
        importance: Of each sorted key block to each sorted query block. Tokens in their own order have none.
        misfits: Of the queries in the sorted blocks.
    """

    q_order: Tensor
    k_order: Tensor
    key: Tensor
    value: Tensor
    log_weights: Tensor
    importance: Tensor | None = None
    slope: Slope | None = None
    misfits: Tensor | None = None

    def summaries(self, kept: Tensor, log_gain: float = 0.0) -> Summaries:
        """Those of the blocks that `kept`, which is boolean `[sorted query blocks, sorted key blocks]`, skips."""
        log_weights = self.key.new_full((ceil_div(len(self.q_order), BLOCK), len(self.key)), -math.inf)
        skipped = ~kept.repeat_interleave(BLOCK // RUN, 1)
        if skipped.numel():
            log_weights[: len(kept), : skipped.shape[1]] = (self.log_weights + log_gain).where(skipped, -math.inf)
        return Summaries(self.key[None, :, None], self.value[None, :, None], log_weights[None, None], BLOCK, self.slope)

    def most_important(self, counts: Counts) -> Tensor:
        """The `kept` in which each row has `counts.kept` blocks."""
        kept = self.key.new_zeros((counts.q_blocks, counts.k_blocks), dtype=torch.bool)
        return kept if self.importance is None else kept.scatter_(1, self.importance.topk(counts.kept).indices, True)


def order_head(
    q: Tensor, k: Tensor, v: Tensor, counts: Counts, rule: AdaptiveRule, scale: float, sorts: bool = True
) -> Head:
    """From `[tokens, dim]`. Without `sorts`, the video's tokens stay in their own order, and there is no slope."""
    wide, leading = torch.promote_types(q.dtype, torch.float32), rule.leading
    key, value = k.new_zeros((2, rule.summary_slots(len(k)), k.shape[1]), dtype=wide)
    q_order, k_order = (torch.arange(len(x), device=x.device) for x in (q, k))
    if not counts.q_blocks or not counts.k_blocks:
        return Head(q_order, k_order, key, value, key.new_zeros(0))

    queries = q[leading : leading + counts.q_blocks * BLOCK].to(wide)
    keys, values = (x[leading : leading + counts.k_blocks * BLOCK].to(wide) for x in (k, v))
    q_moments, q_tree, k_tree = _moments(queries), q_order[: len(queries)].clone(), k_order[: len(keys)].clone()
    if sorts:
        k_moments = _moments(keys)
        for_queries, for_keys = _projections(q_moments.covariance, k_moments.covariance)
        q_tree = _tree_order(_features(queries, q_moments, for_queries), PART)
        k_tree = _tree_order(_features(keys, k_moments, for_keys), RUN)
    for order, tree in ((q_order, q_tree), (k_order, k_tree)):
        order[: len(tree) + leading] = torch.cat([tree + leading, order[:leading]])

    keys, values = (x[k_tree].unflatten(0, (-1, RUN)) for x in (keys, values))
    runs, q_variance = len(keys), q_moments.covariance.diagonal().clamp(min=0)
    weights = (keys @ q_moments.mean * scale).softmax(1)
    key[:runs], value[:runs] = ((weights[..., None] * x).sum(1) for x in (keys, values))
    k_variance = keys.var(1, correction=0)
    deviation = scale * (k_variance @ q_variance).sqrt()
    lift = (method.LIFT * deviation).nan_to_num().clamp(max=method.LIFT_LIMIT)
    head = Head(q_order, k_order, key, value, (torch.special.entr(weights).sum(1) + lift) / math.log(2))
    if not sorts:
        return head

    log_spread = (values.var(1, correction=0).sum(1) + _TINY).log() / 2
    reach = method.REACH * scale * (k_variance @ (q_variance + q_moments.mean.square())).sqrt()
    queries = queries[q_tree].nan_to_num(0, 0, 0).unflatten(0, (-1, PART))
    parts = queries.mean(1)
    misfits = (queries - parts[:, None]).square() @ k_moments.covariance.diagonal() * scale**2
    misfits = misfits.flatten().nan_to_num().clamp(0, method.MISFIT_LIMIT) ** 3 + method.LEAST_MISFIT
    importance = (parts @ keys.mean(1).T * scale + reach).log_softmax(1)
    importance += log_spread
    importance = importance.view(counts.q_blocks, BLOCK // PART, counts.k_blocks, BLOCK // RUN).amax((1, 3))

    shares = weights / (1 + deviation[:, None].square() / method.SLOPE_VARIANCE) * scale
    slope = _slope(
        (keys - key[:runs, None]) * shares[..., None], values - value[:runs, None], log_spread, q_moments.mean
    )
    return head._replace(importance=importance, slope=slope, misfits=misfits)


def _slope(keys: Tensor, values: Tensor, log_spread: Tensor, q_mean: Tensor) -> Slope:
    """Fit the slope to the weighted keys and the values, `[runs, RUN, dim]`, each centred on its run's summary."""
    values = values / log_spread.exp()[:, None, None]
    matrix = (keys.flatten(0, 1).T @ values.flatten(0, 1) / len(keys)).nan_to_num(0, 0, 0)
    varies = (log_spread > method.LOG_NO_SPREAD * math.log(2)) & log_spread.isfinite()
    return Slope(matrix[None], (q_mean @ matrix)[None], log_spread[varies].mean().exp().nan_to_num()[None])


def _moments(x: Tensor) -> _Moments:
    x = x[spread(method.MOMENT_SAMPLES, len(x), x.device)]
    sizes = x.abs().amax(1)
    usual = sizes[(sizes > 0) & sizes.isfinite()].log().mean().nan_to_num().exp()
    x = x[sizes <= method.OUTLIER_RATIO * usual]
    mean = x.mean(0).nan_to_num()
    return _Moments(mean, ((x - mean).T @ (x - mean) / len(x)).nan_to_num(0, 0, 0))


def _projections(q_covariance: Tensor, k_covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Subspace iteration towards the leading singular vectors of the centred scores."""
    channel, index = (torch.arange(size, device=q_covariance.device) for size in (len(q_covariance), method.RANK))
    for_keys = (channel[:, None] % method.RANK == index).to(q_covariance.dtype)
    for _ in range(method.FIT_ROUNDS):
        for_queries = _other_side(k_covariance, for_keys)
        for_keys = _other_side(q_covariance, for_queries)
    return for_queries, for_keys


def _other_side(covariance: Tensor, projection: Tensor) -> Tensor:
    projection = F.normalize(projection, dim=0, eps=_TINY)
    result = covariance / (covariance.diagonal().max() + _TINY) @ projection
    gram = projection.T @ result
    root = torch.linalg.cholesky_ex(gram + (1e-4 * gram.diagonal().abs() + 1e-6).diag()).L
    return torch.linalg.solve_triangular(root.T, result, upper=True, left=False).nan_to_num(0, 0, 0)


def _features(x: Tensor, moments: _Moments, projection: Tensor) -> Tensor:
    size = (moments.covariance @ projection * projection).sum().clamp(min=_TINY).sqrt()
    return (
        ((x - moments.mean) @ projection / size).nan_to_num(0, 0, 0).clamp(-method.FEATURE_LIMIT, method.FEATURE_LIMIT)
    )


def _tree_order(features: Tensor, leaf: int) -> Tensor:
    """Sort tokens by recursive bisection: first down to single blocks, and then down to `leaf` tokens."""
    tokens, device = len(features), features.device
    order, blocks = torch.arange(tokens, device=device), tokens // BLOCK
    levels = [torch.arange(2**level + 1) * blocks // 2**level * BLOCK for level in range((blocks - 1).bit_length())]
    levels += [torch.arange(0, tokens + 1, size) for size in (BLOCK, BLOCK // 2) if size > leaf]
    for ends in levels:
        ends = ends.to(device)
        sizes, x = ends.diff(), features[order]
        samples = min(method.CUT_SAMPLES, int(sizes.max()))
        directions = _cut_directions(x[ends[:-1, None] + spread(samples, sizes[:, None], device)])
        node = torch.repeat_interleave(sizes, output_size=tokens)
        by_score = (x * directions[node]).sum(1).argsort(stable=True)
        order = order[by_score[node[by_score].argsort(stable=True)]]
    return order


def _cut_directions(x: Tensor) -> Tensor:
    """For each node's `[samples, rank]`: the best of several runs of 2-means, with the cut through the mean."""
    x = x - x.mean(1, keepdim=True)
    directions = x[:, :: x.shape[1] // method.CUT_STARTS]
    for turn in range(method.CUT_ROUNDS):
        scores = F.normalize(directions, dim=2, eps=_TINY) @ x.mT
        directions = (scores if turn == 0 else scores.sign()) @ x
    return directions.take_along_dim(directions.norm(dim=2).argmax(1)[:, None, None], 1)[:, 0]

"""Share a call's error among its heads, so that they keep as few blocks as they can.

At a *price* on squared error, each head takes the option with the lowest sum of its density and its error's cost. The
lowest price at which the call holds its tolerance gives the fewest blocks, and gives more of them to larger outputs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.method import LEVELS, Choice, Curves
from radial_attn.masks.adaptive.tolerance.options import DENSE


def curves_of(errors: Tensor, norms: Tensor) -> Curves:
    """From the probes' weighted squared errors, `[heads, probes, levels of one order or both, gains]`."""
    bounds = errors.sum(1) + method.MARGIN * errors.shape[1] ** 0.5 * errors.std(1, correction=0)
    bounds, best = bounds.nan_to_num(torch.inf, torch.inf).min(2)
    peaks, level = (
        errors.amax(1).gather(2, best[..., None])[:, None, :LEVELS, 0],
        torch.arange(LEVELS, device=best.device),
    )
    later = (level[:DENSE, None] - level - 1).to(peaks)
    unseen = (method.UNSEEN * peaks * 2 ** (-method.UNSEEN_DECAY * later)).where(later >= 0, 0).amax(2)
    bounds[:, :DENSE] = bounds[:, :DENSE].maximum(unseen)
    table = F.pad(torch.cat([norms[:, None], bounds], 1), (0, 2 * LEVELS - bounds.shape[1]), value=torch.inf)
    return Curves(table, table.new_tensor(method.LOG_GAINS)[best])


def choose(table: Tensor, costs: Tensor, tolerance: float, ceiling: int) -> Choice:
    """Each head's option.

    Args:
        table: That of the `Curves` of all the call's heads.
        costs: `[options]`: the blocks that a head keeps.
        tolerance: The relative L2 error that the heads may have together.
        ceiling: The option whose cost the heads may have on average.
    """
    heads, budget, most = len(table), tolerance**2, costs[ceiling] * len(table)
    # Outputs of zero have nothing to lose. If the norms overflow, nothing is known, and only dense attention is safe.
    total = table[:, 0].sum().clamp(min=torch.finfo(table.dtype).tiny).nan_to_num(0, 0)
    errors = (table[:, 1:] / total).nan_to_num(0, torch.inf)
    prices = 2 ** (method.LOWEST_PRICE + method.PRICE_STEP * torch.arange(2**method.PRICE_BITS).to(table))
    at_price = (costs.to(table) / costs[DENSE].clamp(min=1) + prices[:, None, None] * errors).argmin(2).T
    needed = (errors.gather(1, at_price[:, :-1]).sum(0) > budget).sum()
    allowed = (costs[at_price[:, 1:]].sum(0) <= most).sum()
    options = at_price[:, torch.minimum(needed, allowed), None]

    # A price passes over options that lie above the line between their neighbours, and leaves some of the budget.
    # So each head gets an equal part of what is left, which matters most where there are few heads.
    if allowed < needed:
        own = costs[options]
        options = errors.where(costs <= own + (most - own.sum()).clamp(min=0) // heads, torch.inf).argmin(1, True)
    spent = errors.gather(1, options)
    left = budget - spent.sum()
    holds = errors <= (spent + left.clamp(min=0) / heads).nan_to_num()
    return Choice(costs.where(holds, torch.iinfo(costs.dtype).max).argmin(1), (left < 0) & (ceiling != DENSE))

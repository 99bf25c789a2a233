"""Share a call's error among its heads, so that they keep as few blocks as they can. Nothing here waits for the device.

At a *price* on squared error, each head takes the option with the lowest sum of its density and its error's cost. The
lowest price at which the call holds its tolerance gives the fewest blocks, and gives more of them to larger outputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from radial_attn.masks.adaptive.tolerance.options import DENSE

_PRICES = -20, 44, 1024  # the first and the last power of two, and the count


class Choice(NamedTuple):
    options: Tensor  # [heads]
    is_capped: Tensor  # a boolean: whether the ceiling kept the call from holding the tolerance


def choose(errors: Tensor, norms: Tensor, costs: Tensor, tolerance: float, ceiling: int) -> Choice:
    """Each head's option.

    Args:
        errors: `[heads, options]`: the squared error on the probes, or infinity for an option that a head lacks.
        norms: `[heads]`: the squared norm of dense attention's output on them.
        costs: `[options]`: the blocks that a head keeps.
        tolerance: The relative L2 error that the probes may have together.
        ceiling: The option whose cost the heads may have on average.
    """
    heads, budget = len(errors), tolerance**2
    # Outputs of zero have nothing to lose. If the norms overflow, nothing is known, and only dense attention is safe.
    total = norms.sum().clamp(min=torch.finfo(errors.dtype).tiny).nan_to_num(0, 0)
    errors = (errors / total).nan_to_num(0, torch.inf)
    prices = torch.logspace(*_PRICES, base=2, dtype=errors.dtype, device=errors.device)
    at_price = torch.addcmul(costs / costs[DENSE].clamp(min=1), prices[:, None, None], errors).argmin(2).T
    spent = errors.gather(1, at_price)
    price = needed = (spent[:, :-1].sum(0) > budget).sum(0, keepdim=True)
    if ceiling != DENSE:
        most = costs[ceiling].long() * heads
        price = torch.minimum(needed, (costs[at_price[:, 1:]].sum(0) <= most).sum(0, keepdim=True))
    options = at_price[:, price]

    # A price passes over options that lie above the line between their neighbours, and leaves some of the budget.
    # So each head gets an equal part of what is left, which matters most where there are few heads.
    if ceiling != DENSE:
        own = costs[options]
        closest = errors.masked_fill(costs > own + (most - own.sum()) // heads, torch.inf).argmin(1, keepdim=True)
        options = torch.where(price < needed, closest, options)
    own = errors.gather(1, options)
    left = budget - own.sum()
    options = costs.masked_fill(errors > own + left.clamp(min=0) / heads, torch.iinfo(costs.dtype).max).argmin(1)
    return Choice(options, (left < 0) & (ceiling != DENSE))

"""torch's own dense attention, on tensors that are laid out as ours are."""

import torch
import torch.nn.functional as F
from torch import Tensor


def torch_attention(kv_lengths: Tensor | None, scale: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Tensors are `[batch, tokens, heads, head_dim]`."""
    mask = None
    if kv_lengths is not None:
        valid = torch.arange(k.shape[1], device=k.device) < kv_lengths[:, None]
        k, v = (t.masked_fill(~valid[..., None, None], 0) for t in (k, v))  # a zero weight does not cancel a NaN
        mask = valid[:, None, None]
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return out.transpose(1, 2)

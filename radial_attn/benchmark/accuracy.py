"""How far an attention output is from the same computation in float32."""

import torch
from torch import Tensor

from radial_attn.layout import BlockLayout

_SAMPLED_QUERIES = 256


@torch.no_grad()
def relative_error(out: Tensor, q: Tensor, k: Tensor, v: Tensor, layout: BlockLayout | None) -> float:
    """Relative L2 error over queries spread from first to last, in the first and last head. No layout means dense."""
    query = torch.linspace(0, q.shape[1] - 1, min(_SAMPLED_QUERIES, q.shape[1]), dtype=torch.float64).long()
    out, q, k, v = (t[:, :, [0, -1]].float().transpose(1, 2) for t in (out[:, query], q[:, query], k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if layout is not None:
        kept = layout.to_dense()[query // layout.q_block].to(q.device).repeat_interleave(layout.kv_block, -1)
        scores.masked_fill_(~kept[:, : layout.kv_tokens], -torch.inf)
    expected = scores.softmax(-1) @ v
    return float((out - expected).norm() / expected.norm())

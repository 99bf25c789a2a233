"""Sparse-linear attention (Zhang et al., arXiv 2509.24006), as TurboDiffusion runs it.

Each block of queries attends to the blocks of keys whose means score highest. Linear attention over all the keys is
added through the layer `proj_l`, which the heads share.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from radial_attn.grid import TokenGrid, ceil_div
from radial_attn.layout.device_layout import DeviceLayout
from radial_attn.masks.base import Attended, AttentionCall, MaskSettings, Selector
from radial_attn.masks.support import Use
from radial_attn.masks.trained import TrainedMask, TrainedSelector, at_least_float32, top_blocks
from radial_attn.ops.attention import sparse_attention

_BLOCK = 128, 64  # queries and keys
_EPSILON = 1e-5  # in the denominator of linear attention


@dataclass(frozen=True)
class SlaMask(TrainedMask):
    name = "sla"
    layer = "proj_l"
    default_density = 0.1
    supports = frozenset({Use.GRADIENTS, Use.ULYSSES})

    def layer_width(self, heads: int, head_dim: int) -> int:
        return head_dim

    def prepare(self, grid: TokenGrid, settings: MaskSettings) -> Selector:
        self.check_grid(grid)
        blocks = ceil_div(grid.tokens, _BLOCK[1])
        return _SlaSelector(self, _BLOCK, max(1, int((settings.density or self.default_density) * blocks)), blocks)


class _SlaSelector(TrainedSelector):
    def attend(self, call: AttentionCall) -> Attended:
        projection, (q, k, v) = self.mask.layer_of(call), call[:3]
        with torch.autocast(q.device.type, enabled=False):
            # The authors first centre the keys. That moves all the scores of a row alike, and only helps in 16 bits.
            scores = _block_means(q.detach(), _BLOCK[0]) @ _block_means(k.detach(), _BLOCK[1]).mT
            linear = _linear_attention(q, k, v)
        layout = DeviceLayout(top_blocks(scores, self.kept), q.shape[1], _BLOCK)
        return Attended(sparse_attention(q, k, v, layout, None, call.scale, call.backend) + projection(linear))


def _block_means(x: Tensor, size: int) -> Tensor:
    """`[batch, heads, blocks, head_dim]`. The last block may be shorter than the others."""
    whole, dtype = x.shape[1] // size, at_least_float32(x)
    means = [torch.unflatten(x[:, : whole * size], 1, (whole, size)).mean(2, dtype=dtype)]
    if x.shape[1] % size:
        means.append(x[:, whole * size :].mean(1, keepdim=True, dtype=dtype))
    return torch.cat(means, 1).transpose(1, 2)


def _linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The features of a query or a key are the softmax over its channels."""
    dtype = torch.float32 if q.dtype == torch.float16 else q.dtype  # a sum over all the keys can overflow float16
    queries, keys = (x.softmax(3, dtype=dtype).transpose(1, 2) for x in (q, k))
    weighted = queries @ (keys.mT @ v.to(dtype).transpose(1, 2))
    return (weighted / (queries @ keys.sum(2)[..., None] + _EPSILON)).transpose(1, 2).to(q.dtype)


MASKS = {SlaMask.name: SlaMask()}

"""Dense attention on a sample of the queries, against which a sparse call's result is measured."""

from typing import NamedTuple

import torch
from torch import Tensor

from radial_attn.grid import ceil_div
from radial_attn.layout.device_layout import DeviceLayout
from radial_attn.ops.attention import sparse_attention
from radial_attn.ops.recall import SAMPLED_QUERIES
from radial_attn.ops.sampling import spread

_BLOCK = 128


class DenseSample(NamedTuple):
    queries: Tensor
    is_padding: Tensor  # [batch, queries]
    out: Tensor
    lse: Tensor

    @classmethod
    def of(
        cls,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        among: tuple[int, int],
        kv_lengths: Tensor | None,
        scale: float,
        use_kernels: bool,
    ) -> "DenseSample":
        """The queries come from the tokens `range(*among)`, and are the ones that recall is measured on."""
        start, end = among
        queries = start + spread(count := min(SAMPLED_QUERIES, end - start), end - start, q.device)
        full = q.new_ones((1, 1, ceil_div(count, _BLOCK), ceil_div(k.shape[1], _BLOCK)), dtype=torch.bool)
        layout, backend = DeviceLayout(full, count, _BLOCK, k.shape[1]), "auto" if use_kernels else "reference"
        tensors = q.detach()[:, queries], k.detach(), v.detach()
        out, lse = sparse_attention(*tensors, layout, kv_lengths, scale, backend, return_lse=True)
        return cls(
            queries, queries >= (queries.new_full((1,), end) if kv_lengths is None else kv_lengths)[:, None], out, lse
        )

    def error(self, out: Tensor) -> Tensor:
        """The relative L2 error of the whole call's `out`, over all heads and items, as a float32 scalar."""
        got, dense = (
            x.float().masked_fill(self.is_padding[..., None, None], 0)
            for x in (out.detach()[:, self.queries], self.out)
        )
        return (got - dense).norm() / dense.norm().clamp(min=torch.finfo(torch.float32).tiny)

    def recall(self, lse: Tensor) -> Tensor:
        """Each head's recall, `[heads, 1]`, from the sparse call's log-sum-exp. It is the minimum over the batch."""
        kept = (lse[:, :, self.queries] - self.lse).exp().float().masked_fill(self.is_padding[:, None], torch.nan)
        return kept.nanmean(2).amin(0).clamp(max=1)[:, None]

"""Plain torch, on any device and dtype: one block row at a time, over its kept keys only."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from radial_attn.backends.base import Backend, Problem, why_too_small
from radial_attn.backends.upload import upload
from radial_attn.layout import BlockLayout

_ROWS_AT_ONCE = 128  # bounds the score buffer, whatever the layout's block size


@dataclass(frozen=True)
class _Plan:
    layout: BlockLayout
    indices: Tensor  # on the device

    def pieces(self, group: int) -> Iterator[tuple[slice, slice, slice, Tensor]]:
        """Each piece of work: query tokens, query heads, key heads, and the key tokens that they see."""
        layout = self.layout
        bounds, columns = layout.indptr.tolist(), layout.indices
        within = torch.arange(min(layout.kv_block, layout.kv_tokens), device=self.indices.device)
        for entry in range(len(bounds) - 1):
            start, end = bounds[entry : entry + 2]
            if start == end:
                continue
            head, row = divmod(entry, layout.rows)
            q_heads = kv_heads = slice(None)
            if layout.heads is not None:
                q_heads, kv_heads = slice(head, head + 1), slice(head // group, head // group + 1)
            keys = (self.indices[start:end, None] * layout.kv_block + within).flatten()
            overhang = max(0, int(columns[end - 1]) * layout.kv_block + len(within) - layout.kv_tokens)
            row_end = min((row + 1) * layout.q_block, layout.q_tokens)
            for first in range(row * layout.q_block, row_end, _ROWS_AT_ONCE):
                yield slice(first, min(first + _ROWS_AT_ONCE, row_end)), q_heads, kv_heads, keys[: len(keys) - overhang]


class Reference(Backend):
    name = "reference"

    def why_not(self, problem: Problem) -> str | None:
        return None

    def why_no_gain(self, layout: BlockLayout, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"only the reference backend can run here, and on {device.type} it is slower than dense attention"
        return why_too_small(layout, min_tokens=2048, max_density=0.6)

    def plan(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> _Plan:
        return _Plan(layout, upload(layout.indices, q.device))

    def forward(
        self, plan: _Plan, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        batch, tokens, heads, dim = q.shape
        wide = torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros(q.shape)
        lse = q.new_full((batch, heads, tokens), -math.inf, dtype=wide)
        for rows, q_heads, kv_heads, keys in plan.pieces(heads // k.shape[2]):
            key, value = (t[:, :, kv_heads].index_select(1, keys).transpose(1, 2).to(wide) for t in (k, v))
            # Query heads that share a key head are stacked as more rows, so K and V are never repeated.
            query = q[:, rows, q_heads].transpose(1, 2).to(wide) * scale
            scores = query.reshape(batch, key.shape[1], -1, dim) @ key.mT
            if kv_lengths is not None:
                padding = (keys >= kv_lengths[:, None])[:, None]
                scores.masked_fill_(padding[:, :, None], -math.inf)
                value.masked_fill_(padding[..., None], 0)  # a zero weight does not cancel a NaN
            top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(wide).min)
            total = scores.sub_(top).exp_().sum(-1, keepdim=True)
            # The total is at least 1, or 0 for a query with no key, whose output is then 0.
            out[:, rows, q_heads] = (scores @ value / total.clamp(min=1)).view(query.shape).transpose(1, 2)
            lse[:, q_heads, rows] = (top + total.log()).view(query.shape[:-1])
        return out, lse

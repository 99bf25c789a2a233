"""The far field: the keys that a layout skips take part in the softmax through pools of similar keys.

Each head's keys are pooled around evenly spread seed keys. A block row then sees each pool as one more key, the pool's
mean, with its mean value, counted as many times as the row skips members of it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from radial_attn.backends.machine import arch_of
from radial_attn.backends.upload import upload
from radial_attn.kernels.launch import key_counts
from radial_attn.layout import BlockLayout, ceil_div
from radial_attn.sampling import spread

_KEPT_KEYS_PER_POOL = 64  # so the far field's products are the same small share of the work at every length
_FEWEST_POOLS = 512  # half as many gain about half as much on the built-in model
_POOL_TILE = 64
_TOKENS_AT_ONCE = 1024


@dataclass(frozen=True)
class FarField:
    """The part of the work that depends on the layout alone. The tensors are on the device."""

    skipped: Tensor  # bool [the layout's heads or 1, rows, columns]
    pooled: Tensor  # the tokens of each column that some row skips; the text and a sink frame stay out of the pools
    pools: int
    q_block: int
    kv_block: int

    @classmethod
    def of(cls, layout: BlockLayout, device: torch.device) -> "FarField | None":
        """None if the layout skips nothing."""
        if layout.density == 1:
            return None
        skipped = ~layout.to_dense().view(-1, layout.rows, layout.columns)
        tokens = torch.arange(layout.kv_tokens, device="cpu")
        pooled = tokens[skipped.flatten(0, 1).any(0)[tokens // layout.kv_block]]
        kept_keys = min(int(layout.indptr.diff().median()) * layout.kv_block, layout.kv_tokens)
        pools = max(_FEWEST_POOLS, ceil_div(kept_keys, _KEPT_KEYS_PER_POOL * _POOL_TILE) * _POOL_TILE)
        return cls(upload(skipped, device), upload(pooled, device), pools, layout.q_block, layout.kv_block)

    def add(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor | None,
        scale: float,
        choice: Tensor | None,
        result: tuple[Tensor, Tensor],
        use_kernels: bool,
    ) -> None:
        """Extend `result`, the output and the log-sum-exp over the kept blocks, in place."""
        if use_kernels:
            from radial_attn.kernels import far_field as kernels

        arch, lengths = arch_of(q.device), key_counts(kv_lengths, k)
        seeds = k[torch.arange(len(k), device=k.device)[:, None], self.seeds(lengths)].contiguous()
        half_norms = (seeds.to(result[1].dtype).square().sum(-1).mT / 2).contiguous()
        pool_of = kernels.nearest(k, seeds, half_norms, arch) if use_kernels else _nearest(k, seeds, half_norms)
        members = self._members(pool_of, lengths)
        sizes = members.sum(2)
        pooled_k, pooled_v = (kernels.means if use_kernels else _means)((k, v), pool_of, sizes)
        # bfloat16 has the range that float16 lacks, and its rounding of a count is nothing beside the pooling itself.
        counting = torch.bfloat16 if use_kernels else result[1].dtype
        log_counts = self._counts(members.to(counting), choice, q.shape[2]).to(result[1].dtype).log().contiguous()
        if use_kernels:
            kernels.extend(q, pooled_k, pooled_v, log_counts, *result, self.q_block, scale, arch)
        else:
            _extend(q, pooled_k, pooled_v, log_counts, *result, self.q_block, scale)

    def seeds(self, lengths: Tensor) -> Tensor:
        """`[batch, pools]`: tokens from all over the pooled ones that are not padding."""
        valid = torch.searchsorted(self.pooled, lengths.long())
        return self.pooled[spread(self.pools, valid[:, None], lengths.device)]

    def _members(self, pool_of: Tensor, lengths: Tensor) -> Tensor:
        """Each block column's keys in each pool, `[batch, heads, columns, pools]`.

        Keys that belong in no pool are first moved, in `pool_of`, to a spare one after the last.
        """
        batch, heads, tokens = pool_of.shape
        token, columns = torch.arange(tokens, device=pool_of.device), self.skipped.shape[2]
        is_pooled = torch.zeros_like(token, dtype=torch.bool).index_fill_(0, self.pooled, True)
        pool_of.masked_fill_(~(is_pooled & (token < lengths[:, None, None])), self.pools)
        members = pool_of.new_zeros((batch, heads, columns * (self.pools + 1)))
        members.scatter_add_(2, token // self.kv_block * (self.pools + 1) + pool_of, torch.ones_like(pool_of))
        return members.view(batch, heads, columns, -1)[..., :-1]

    def _counts(self, members: Tensor, choice: Tensor | None, heads: int) -> Tensor:
        """The keys of each pool that each block row skips, `[batch, heads, rows, pools]`."""
        kv_heads = members.shape[1]
        skipped = self.skipped if choice is None else self.skipped[choice]
        skipped = skipped.unflatten(0, (kv_heads if len(skipped) > 1 else 1, -1)).to(members.dtype)
        counts = torch.einsum("hgrc,bhcp->bhgrp", skipped, members)
        return counts.expand(-1, -1, heads // kv_heads, -1, -1).flatten(1, 2)


# The three passes in plain torch. `kernels/far_field.py` has their twins.


def _nearest(k: Tensor, seeds: Tensor, half_norms: Tensor) -> Tensor:
    """Each key's nearest seed, int32 `[batch, heads, tokens]`."""
    seeds = seeds.permute(0, 2, 3, 1).to(half_norms.dtype)
    nearest = [
        (part.transpose(1, 2).to(seeds.dtype) @ seeds).sub_(half_norms[:, :, None]).max(-1).indices
        for part in k.split(_TOKENS_AT_ONCE, dim=1)
    ]
    return torch.cat(nearest, dim=2).int()


def _means(tensors: tuple[Tensor, ...], pool_of: Tensor, sizes: Tensor) -> list[Tensor]:
    """Each tensor's mean over each pool, `[batch, pools, heads, dim]`; zeros for an empty pool."""
    batch, heads, pools = sizes.shape
    first = torch.arange(batch * heads, device=sizes.device).view(batch, heads, 1) * (pools + 1)
    slot, results = (first + pool_of).mT.flatten(), []
    for x in tensors:
        rows = x.flatten(0, 2).to(torch.promote_types(x.dtype, torch.float32))
        sums = rows.new_zeros((batch * heads * (pools + 1), x.shape[3])).index_add_(0, slot, rows)
        results.append(
            (sums.view(batch, heads, pools + 1, -1)[:, :, :-1] / sizes.clamp(min=1)[..., None]).transpose(1, 2)
        )
    return results


def _extend(
    q: Tensor, k: Tensor, v: Tensor, log_counts: Tensor, out: Tensor, lse: Tensor, q_block: int, scale: float
) -> None:
    k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // k.shape[2], dim=1) for x in (k, v))
    block_row = torch.arange(q.shape[1], device=q.device) // q_block
    for first in range(0, q.shape[1], _TOKENS_AT_ONCE):
        rows = slice(first, first + _TOKENS_AT_ONCE)
        near, near_lse = out[:, rows].transpose(1, 2), lse[:, :, rows, None]
        scores = (q[:, rows].transpose(1, 2).to(k.dtype) @ k.mT).mul_(scale).add_(log_counts[:, :, block_row[rows]])
        top = torch.maximum(scores.amax(-1, keepdim=True), near_lse).clamp_(min=torch.finfo(k.dtype).min)
        weights, near_weight = scores.sub_(top).exp_(), (near_lse - top).exp_()
        total = weights.sum(-1, keepdim=True) + near_weight  # at least 1, or 0 for a query with no key
        near.copy_((weights @ v + near_weight * near) / total.clamp(min=1))
        near_lse.copy_(top + total.log())

"""The summaries for `far_field`, through which the keys that a layout skips still take part in the softmax.

Each head's keys are clustered around evenly spaced seed keys. A cluster's summary is its mean key and mean value. A
block row attends to each summary as one extra key, weighted by the number of the cluster's keys that the row skips.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.backends.machine import arch_of, upload
from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import SUMMARY_TILE, Summaries, key_counts
from radial_attn.layout import BlockLayout
from radial_attn.ops.sampling import spread

_KEPT_KEYS_PER_CLUSTER = 64  # so the summaries are the same small share of the work at every length
_FEWEST_CLUSTERS = 512  # half as many gain about half as much on the built-in model
_TOKENS_AT_ONCE = 1024


@dataclass(frozen=True)
class SummaryPlan:
    """The part of building summaries that depends only on the layout. The tensors are on the device."""

    skipped: Tensor  # bool [the layout's heads or 1, rows, columns], padded to an aligned number of columns
    clustered_columns: Tensor  # bool: the columns that some row skips, so not those of the text or a sink frame
    clustered: Tensor  # those columns' tokens
    unpadded_seeds: Tensor  # what `seeds` gives for an item with no padding
    q_block: int
    kv_block: int

    @classmethod
    def of(cls, layout: BlockLayout, device: torch.device) -> "SummaryPlan | None":
        """None if the layout skips nothing."""
        if layout.density == 1:
            return None
        skipped = F.pad(~layout.to_dense().view(-1, layout.rows, layout.columns), (0, -layout.columns % 8))
        columns, tokens = skipped.flatten(0, 1).any(0), torch.arange(layout.kv_tokens, device="cpu")
        clustered = tokens[columns[tokens // layout.kv_block]]
        kept_keys = min(int(layout.indptr.diff().median()) * layout.kv_block, layout.kv_tokens)
        clusters = max(_FEWEST_CLUSTERS, ceil_div(kept_keys, _KEPT_KEYS_PER_CLUSTER * SUMMARY_TILE) * SUMMARY_TILE)
        arrays = skipped, columns, clustered, clustered[spread(clusters, len(clustered), "cpu")]
        skipped, columns, clustered, seeds = (upload(array, device) for array in arrays)
        return cls(skipped, columns, clustered, seeds, layout.q_block, layout.kv_block)

    def seeds(self, lengths: Tensor) -> Tensor:
        """The seed token of each cluster, `[batch, clusters]`, spread evenly over the valid clustered tokens."""
        valid = torch.searchsorted(self.clustered, lengths.long())
        return self.clustered[spread(len(self.unpadded_seeds), valid[:, None], lengths.device)]

    def summarise(
        self, k: Tensor, v: Tensor, kv_lengths: Tensor | None, heads: int, choice: Tensor | None, use_kernels: bool
    ) -> Summaries:
        """The summaries for `heads` query heads, in K's dtype with `use_kernels` and otherwise in at least float32."""
        wide, lengths = torch.promote_types(k.dtype, torch.float32), key_counts(kv_lengths, k)
        if kv_lengths is None:
            seeds = k[:, self.unpadded_seeds].contiguous()
        else:
            seeds = k[torch.arange(len(k), device=k.device)[:, None], self.seeds(lengths)].contiguous()
        half_norms = (seeds.to(wide).square().sum(-1).mT / 2).contiguous()
        arguments = k, seeds, half_norms, self.clustered_columns, lengths, self.kv_block
        if use_kernels:
            from radial_attn.kernels.portable import clustering

        slots, members = clustering.assign(*arguments, arch_of(k.device)) if use_kernels else _assign(*arguments)
        slots, order = slots.flatten().sort(stable=True)
        starts = torch.searchsorted(slots, torch.arange(half_norms.numel() + 1, dtype=slots.dtype, device=k.device))
        k, v = (clustering.means(x, slots, order, starts) if use_kernels else _means(x, order, starts) for x in (k, v))
        # bfloat16 has the range that float16 lacks, and rounding a count matters far less than the clustering does.
        log_weights = self._counts(members.to(torch.bfloat16 if use_kernels else wide), choice).to(wide).log2_()
        log_weights = log_weights.expand(-1, -1, heads // k.shape[2], -1, -1).flatten(1, 2).contiguous()
        return Summaries(k, v, log_weights, self.q_block)

    def _counts(self, members: Tensor, choice: Tensor | None) -> Tensor:
        """How many keys of each cluster each block row skips, `[batch, kv_heads, group or 1, rows, clusters]`."""
        skipped = self.skipped if choice is None else self.skipped[choice]
        skipped = skipped.unflatten(0, (members.shape[1] if len(skipped) > 1 else 1, -1))
        return skipped.to(members.dtype) @ members[:, :, None]


# The plain torch versions of the kernels in `kernels/portable/clustering.py`.


def _assign(
    k: Tensor, seeds: Tensor, half_norms: Tensor, clustered_columns: Tensor, lengths: Tensor, kv_block: int
) -> tuple[Tensor, Tensor]:
    """Each key's slot, `[batch, heads, tokens]`, and the member counts, `[batch, heads, columns, clusters]`."""
    batch, heads, clusters = half_norms.shape
    seeds = seeds.permute(0, 2, 3, 1).to(half_norms.dtype)
    nearest = [
        (part.transpose(1, 2).to(seeds.dtype) @ seeds).sub_(half_norms[:, :, None]).max(-1).indices
        for part in k.split(_TOKENS_AT_ONCE, dim=1)
    ]
    cluster, token = torch.cat(nearest, dim=2), torch.arange(k.shape[1], device=k.device)
    clustered = clustered_columns[token // kv_block] & (token < lengths[:, None, None])
    members = k.new_zeros((batch, heads, len(clustered_columns) * clusters), dtype=torch.int32)
    members.scatter_add_(2, token // kv_block * clusters + cluster, clustered.int().expand_as(cluster))
    first = torch.arange(batch * heads, device=k.device).view(batch, heads, 1) * clusters
    return torch.where(clustered, first + cluster, half_norms.numel()), members.view(batch, heads, -1, clusters)


def _means(x: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    """Each cluster's mean, `[batch, clusters, heads, dim]`. Unlike `index_add_`, this is deterministic on a GPU."""
    batch, _, heads, dim = x.shape
    rows = x.transpose(1, 2).flatten(0, 2).to(torch.promote_types(x.dtype, torch.float32))
    return F.embedding_bag(order, rows, starts, mode="mean")[:-1].view(batch, heads, -1, dim).transpose(1, 2)

"""Recall: the share of dense attention's weight that falls on a layout's kept blocks, from a sample of queries."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.backends.machine import arch_of, upload, working_on
from radial_attn.kernels.common.launch import key_counts
from radial_attn.layout import BlockLayout
from radial_attn.ops.plan_cache import cached_plan, layout_of, planning_op
from radial_attn.ops.sampling import spread

SAMPLED_QUERIES = 256
_BLOCKS_AT_ONCE = 32


def sampled_recall(
    q: Tensor,
    k: Tensor,
    layout: BlockLayout,
    among: tuple[int, int],
    kv_lengths: Tensor | None,
    scale: float,
    use_kernels: bool,
) -> Tensor:
    """Every head's recall under each of the layout's heads: float32 `[heads, the layout's heads or 1]`.

    The queries come from the tokens `range(*among)`, and the result is the minimum over the batch. The layout is
    square, with blocks of 64 or 128, and may be longer than the tensors. `use_kernels` selects Triton over torch.
    """
    geometry = layout.indptr, layout.indices, layout.tokens, layout.kv_block
    return _recall_op(q.detach(), k.detach(), *geometry, *among, kv_lengths, scale, use_kernels)


def block_weights(q: Tensor, k: Tensor, lengths: Tensor, block: int, scale: float, use_kernels: bool) -> Tensor:
    """Dense attention's weight on each block of keys, as float32 `[batch, heads, queries, blocks]`."""
    if use_kernels:
        from radial_attn.kernels.portable.block_scores import block_scores

        scores = block_scores(q, k, lengths, block, scale, arch_of(q.device))
    else:
        scores = _block_scores(q, k, lengths, block, scale)
    return scores.mT.softmax(3).float()  # on a GPU, far faster along the last axis


def sparsest_meeting(recall: Tensor, budget: float) -> Tensor:
    """For each head, the first layout whose recall meets the budget, or else the last. NaN meets none."""
    return (~(recall[..., :-1] >= budget)).long().cumprod(-1).sum(-1)


@planning_op("radial_attn::sampled_recall")
def _recall_op(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    indices: Tensor,
    tokens: int,
    block: int,
    start: int,
    end: int,
    kv_lengths: Tensor | None,
    scale: float,
    use_kernels: bool,
) -> Tensor:
    def plan() -> tuple[Tensor, Tensor]:
        layout = layout_of(indptr, indices, tokens, tokens, block, block)
        queries = start + spread(min(SAMPLED_QUERIES, end - start), end - start, "cpu")
        kept = layout.to_dense().view(-1, layout.rows, layout.columns)[:, queries // block]
        return upload(queries, q.device), upload(kept.float(), q.device)

    with working_on(q.device):
        queries, kept = cached_plan(indices, ("recall", start, end, q.device), q.device, plan)
        weights = block_weights(q[:, queries], k, key_counts(kv_lengths, k), block, scale, use_kernels)
        return (
            (weights.flatten(2) @ kept[..., : weights.shape[3]].flatten(1).T).amin(0).div_(len(queries)).clamp_(max=1)
        )


@_recall_op.register_fake
def _shape(q: Tensor, k: Tensor, indptr: Tensor, indices: Tensor, tokens: int, block: int, *_: object) -> Tensor:
    return q.new_empty((q.shape[2], (len(indptr) - 1) // math.ceil(tokens / block)), dtype=torch.float32)


def _block_scores(q: Tensor, k: Tensor, lengths: Tensor, block: int, scale: float) -> Tensor:
    """The plain torch version of `kernels/portable/block_scores.py`."""
    wide = torch.promote_types(q.dtype, torch.float32)
    queries = (q.to(wide) * scale).unflatten(2, (k.shape[2], -1))
    padding = torch.arange(k.shape[1], device=k.device) >= lengths[:, None]
    parts = []
    for keys, hidden in zip(*(t.split(block * _BLOCKS_AT_ONCE, dim=1) for t in (k, padding)), strict=True):
        scores = torch.einsum("bqhgd,bkhd->bhgqk", queries, keys.to(wide)).flatten(1, 2)
        scores = F.pad(
            scores.masked_fill_(hidden[:, None, None], -math.inf), (0, -keys.shape[1] % block), value=-math.inf
        )
        parts.append(scores.unflatten(-1, (-1, block)).logsumexp(-1))
    return torch.cat(parts, dim=-1).mT

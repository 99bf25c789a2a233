"""FlashInfer's block-sparse (BSR) attention.

It takes one sequence and whole key blocks only. So each batch item's keys are split: the whole blocks of video go to
FlashInfer, the *tail* (text and the ragged end) goes to our portable kernel, and the two merge by log-sum-exp.
"""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from radial_attn.backends.base import Backend, Feature, Problem, why_too_small
from radial_attn.backends.machine import (
    arch_of,
    host_lengths,
    packed,
    upload,
    why_no_import,
    why_not_ampere,
    why_not_half,
    why_trial_fails,
)
from radial_attn.backends.portable import Portable
from radial_attn.kernels.common.launch import Tiles
from radial_attn.layout import BlockLayout

_LONGEST_TAIL = 1024  # tokens
_WORKSPACE_BYTES = 128 << 20  # the size that FlashInfer recommends


@dataclass(frozen=True)
class _Split:
    tokens: int  # the keys before this go to FlashInfer
    wrapper: Any  # None if no block lies there
    unseen: Tensor | None  # the queries with no kept block there, for which FlashInfer's output is undefined
    tail: Tiles | None
    shrink: float  # multiplies both Q and K for the wrapper, whose scale makes up for it


@dataclass(frozen=True)
class _Plan:
    block: int
    text_column: int  # where the text starts. Every prompt ends after it, so all prompt lengths share one split.
    split_at: Callable[[int], _Split]


class FlashInfer(Backend[_Plan]):
    name = "flashinfer"
    rank = 200
    features = frozenset({Feature.LSE})

    def why_not_here(self, problem: Problem) -> str | None:
        if reason := why_no_import("flashinfer", 'run `pip install "flashinfer-python>=0.6.17"`'):
            return reason
        if reason := why_not_ampere(problem.device) or why_not_half(problem):
            return reason
        if problem.head_dim not in (64, 128):
            return f"it takes head sizes 64 and 128, not {problem.head_dim}"
        return Portable().why_not(problem)

    def why_broken(self, problem: Problem) -> str | None:
        reason = why_trial_fails(self, problem)
        return reason and f"{reason}; FlashInfer compiles with nvcc on first use"

    def why_no_gain(self, tokens: int, density: float, device: torch.device) -> str | None:
        return why_too_small(tokens, density, min_tokens=8192, max_density=0.7)

    def plan_key(self, q: Tensor, k: Tensor, scale: float) -> Hashable:
        return q.shape[2], k.shape[2], scale

    def plan(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> _Plan:
        mask = layout.to_dense()
        text_columns = min(int(mask.all(0).flip(0).cumprod(0).sum()), _LONGEST_TAIL // layout.kv_block)
        q, k = (t.new_empty((1, 0, *t.shape[2:])) for t in (q, k))  # stand-ins that hold no memory
        split_at = functools.lru_cache(maxsize=4)(functools.partial(_split, layout, q, k, scale))
        return _Plan(layout.kv_block, layout.columns - text_columns, split_at)

    def forward(  # type: ignore[override]  # it declares no feature that takes the optional arguments
        self, plan: _Plan, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        batch, tokens, heads, _ = q.shape
        out, lse = q.new_empty(q.shape), q.new_empty((batch, heads, tokens), dtype=torch.float32)
        for item, length in enumerate(host_lengths(k, kv_lengths)):
            split = plan.split_at(min(plan.text_column, length // plan.block))
            item_lse = _run_whole_blocks(split, q[item], k[item], v[item], out[item])
            if split.tail is not None and length > split.tokens:
                one = slice(item, item + 1)
                tail_k, tail_v = k[one, split.tokens : length], v[one, split.tokens : length]
                tail_out, tail_lse = Portable().forward(split.tail, q[one], tail_k, tail_v, None, scale)
                tail_share = torch.where(tail_lse[0].T.isneginf(), 0, torch.sigmoid(tail_lse[0].T - item_lse))
                out[item].lerp_(tail_out[0], tail_share[..., None].to(out.dtype))
                item_lse = torch.logaddexp(item_lse, tail_lse[0].T)
            lse[item] = item_lse.T
        return out, lse


def planned_wrapper(layout: BlockLayout, q: Tensor, k: Tensor, scale: float, kernel: str) -> Any:
    """FlashInfer's own wrapper, ready to run `layout` (whole key blocks only) with its `"fa2"` or `"fa3"` kernel."""
    from flashinfer import BlockSparseAttentionWrapper

    wrapper = BlockSparseAttentionWrapper(q.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8), backend=kernel)
    wrapper.plan(
        *layout.to_bsr(q.device),
        M=layout.q_tokens,
        N=layout.kv_tokens,
        R=layout.q_block,
        C=layout.kv_block,
        num_qo_heads=q.shape[2],
        num_kv_heads=k.shape[2],
        head_dim=q.shape[3],
        sm_scale=scale,
        q_data_type=q.dtype,
        o_data_type=q.dtype,
    )
    return wrapper


def _split(layout: BlockLayout, q: Tensor, k: Tensor, scale: float, column: int) -> _Split:
    mask, tokens = layout.to_dense(), column * layout.kv_block
    wrapper = unseen = tail = None
    # FlashInfer masks a key by setting its product with the query to -50,000, which a tiny scale would bring back to
    # nearly zero. So powers of two move from the scale to Q and K until it is at least 1/16, as the usual ones are.
    shrink = 2.0 ** min(0, round(math.log2(8 * scale) / 2))
    if mask[:, :column].any():
        whole = BlockLayout.from_dense(mask[:, :column], layout.q_tokens, layout.block_size, kv_tokens=tokens)
        wrapper = planned_wrapper(whole, q, k, scale / shrink**2, "fa3" if arch_of(q.device) == 90 else "fa2")
        empty_rows = whole.indptr.diff() == 0
        if empty_rows.any():
            unseen = upload(empty_rows.repeat_interleave(layout.q_block)[: layout.q_tokens], q.device)
    if mask[:, column:].any():
        tail_tokens = layout.kv_tokens - tokens
        rest = BlockLayout.from_dense(mask[:, column:], layout.q_tokens, layout.block_size, kv_tokens=tail_tokens)
        tail = Portable().plan(rest, q, k, scale)
    return _Split(tokens, wrapper, unseen, tail, shrink)


def _run_whole_blocks(split: _Split, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
    """Fill `out` for one sequence, and return its natural log-sum-exp, `[tokens, heads]`."""
    if split.wrapper is None:
        out.zero_()
        return q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
    k, v = k[: split.tokens], v[: split.tokens]
    if split.shrink != 1:
        q, k = q * split.shrink, k * split.shrink
    _, lse = split.wrapper.run(*map(packed, (q, k, v)), out=out, return_lse=True)
    if split.unseen is not None:
        out.masked_fill_(split.unseen[:, None, None], 0)
        lse.masked_fill_(split.unseen[:, None], -math.inf)
    return lse * math.log(2)  # FlashInfer's is in base 2


BACKEND = FlashInfer()

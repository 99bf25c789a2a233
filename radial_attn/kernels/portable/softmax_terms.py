"""The two numbers for each query that the backward kernels need from the forward pass.

With them, `weights = exp(scale * (q . k + score_term))` and `score_grad = weights * (out_grad . v + value_term)`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.portable.tiles import HeadSlice, load_tile, strided

PADDING = tl.constexpr(128)  # each row of terms is whole tiles long, so the kernels read it without a mask


@triton.jit
def terms_of(terms: tl.tensor, batch_head: tl.tensor, q_tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the score terms and the value terms of one head of one batch item."""
    length = tl.cdiv(q_tokens, PADDING) * PADDING
    score_terms = terms + batch_head.to(tl.int64) * 2 * length
    return score_terms, score_terms + length


@triton.jit(do_not_specialize=["heads", "tokens"])
def _compute(
    out: tl.tuple,
    lse: tl.tensor,
    out_grad: tl.tuple,
    lse_grad: tl.tensor,
    terms: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, PADDING)
    batch_head, at = tl.program_id(0) // tiles, tl.program_id(0) % tiles * PADDING
    result = load_tile(
        HeadSlice(out, batch_head // heads, batch_head % heads), at, tokens, PADDING, DIM, PADDED_DIM, False
    )
    grad = load_tile(
        HeadSlice(out_grad, batch_head // heads, batch_head % heads), at, tokens, PADDING, DIM, PADDED_DIM, False
    )
    query = at + tl.arange(0, PADDING)
    row = batch_head.to(tl.int64) * tokens + query
    row_lse = tl.load(lse + row, mask=query < tokens, other=float("-inf"))
    unused = row_lse == float("-inf")  # a query past the end, or with no key: all its weights must be 0
    value_term = tl.load(lse_grad + row, mask=~unused, other=0.0) - tl.sum(result.to(tl.float32) * grad, 1)
    score_terms, value_terms = terms_of(terms, batch_head, tokens)
    tl.store(score_terms + query, tl.where(unused, row_lse, -row_lse / scale))
    tl.store(value_terms + query, value_term)


def compute(out: Tensor, lse: Tensor, out_grad: Tensor, lse_grad: Tensor, scale: float) -> Tensor:
    batch, tokens, heads, dim = out.shape
    tiles = triton.cdiv(tokens, PADDING.value)
    terms = out.new_empty((batch, heads, 2, tiles * PADDING.value), dtype=torch.float32)
    _compute[(batch * heads * tiles,)](
        strided(out),
        lse.contiguous(),
        strided(out_grad),
        lse_grad.contiguous(),
        terms,
        scale,
        heads,
        tokens,
        dim,
        triton.next_power_of_2(dim),
        num_warps=8,
        enable_fp_fusion=True,
    )
    return terms

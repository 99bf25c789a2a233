"""Tensors in torch's order of axes, with the heads before the tokens, are refused by every operator."""

import pytest
import torch
import torch.nn.functional as F

from radial_attn import BlockLayout, InputError, adaptive_attention, packed_attention, sparse_attention


def sparse(q, k):
    return sparse_attention(q, k, k, BlockLayout.full(q.shape[1], kv_tokens=k.shape[1]))


def adaptive(q, k):
    return adaptive_attention(q, k, k, density=1.0)


def packed(q, k):
    return packed_attention(q[0], k[0], k[0], [0, q.shape[1]], [0, k.shape[1]])[None]


def tensors(*shapes):
    return [torch.randn(1, *shape, 8, generator=torch.Generator().manual_seed(0)) for shape in shapes]


@pytest.mark.parametrize(("operator", "axes"), [(sparse, "1, 2"), (adaptive, "1, 2"), (packed, "0, 1")])
@pytest.mark.parametrize(
    "shapes",
    [
        [(12, 512)] * 2,
        [(1, 129)] * 2,
        [(40, 256)] * 2,
        [(8, 512), (2, 512)],
        [(12, 512), (12, 77)],
        [(12, 1), (12, 512)],
    ],
    ids=["self-attention", "one head", "many heads", "grouped heads", "cross-attention", "key cache"],
)
def test_heads_before_tokens_are_refused(operator, axes, shapes):
    with pytest.raises(InputError, match=rf"heads, head_dim\], so use \.transpose\({axes}\)"):
        operator(*tensors(*shapes))


def test_short_sequences_in_that_order_are_refused_too():
    [x] = tensors((12, 100))
    for call in (
        lambda: adaptive_attention(x, x, x),
        lambda: sparse_attention(x, x, x, BlockLayout.full(100)),
        lambda: packed_attention(x[0], x[0], x[0], [0, 100], [0, 100]),
    ):
        with pytest.raises(InputError, match=r"use \.transpose"):
            call()


@pytest.mark.parametrize(
    ("operators", "shapes"),
    [
        ((sparse, adaptive, packed), [(1, 40), (512, 40)]),
        ((sparse, adaptive, packed), [(2, 256), (100, 8)]),
        ((sparse, adaptive, packed), [(100, 256), (3, 256)]),
        ((sparse, adaptive, packed), [(1, 64), (1, 64)]),
        ((sparse, packed), [(2, 128), (2, 128)]),
    ],
    ids=["key cache", "many heads over a cache", "few keys", "one token", "a language model's first tokens"],
)
def test_real_calls_with_more_heads_than_tokens_run(operators, shapes):
    q, k = tensors(*shapes)
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, k)), enable_gqa=True)
    for operator in operators:
        torch.testing.assert_close(operator(q, k), expected.transpose(1, 2))

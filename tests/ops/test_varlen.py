"""What causal and packed calls refuse, and how they work with torch's tools."""

import pytest
import torch

from radial_attn import BackendError, BlockLayout, DeviceLayout, InputError, packed_attention, sparse_attention
from radial_attn.layout.varlen import VarlenLayout, split_at_chunks
from tests import oracle

X = torch.randn(1, 300, 2, 16, generator=torch.Generator().manual_seed(0))
FULL = BlockLayout.full(300)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": [0, 200, 100]}, "cu_seqlens_q falls from 200 to 100 at sequence 1"),
        ({"cu_seqlens_k": torch.tensor([0, 100, 301])}, "cu_seqlens_k ends at 301, past the 300 tokens"),
        ({"cu_seqlens_q": [100, 200]}, "must start at 0"),
        ({"cu_seqlens_q": [0, 300]}, "1 sequences and cu_seqlens_k has 2"),
        ({"cu_seqlens_q": torch.tensor([0.0, 100, 300])}, "row of integers"),
        ({"cu_seqlens_q": torch.tensor([[0, 100], [0, 200]])}, "row of integers"),
        ({"cu_seqlens_q": None}, "row of integers"),
        ({"layouts": FULL}, "for each of the 2 sequences"),
        ({"layouts": [None, FULL]}, r"layouts\[1\] is for 300 x 300 tokens, but q has 200"),
        ({"q": X}, r"q must be a \[tokens, heads, head_dim\]"),
        ({"v": X[0, :200]}, "same tokens and heads"),
        ({"v": X[0].double()}, "one dtype"),
        ({"causal": 0}, "causal"),
    ],
)
def test_a_bad_packed_call_is_refused(change, message):
    call = {"q": X[0], "k": X[0], "v": X[0], "cu_seqlens_q": [0, 100, 300], "cu_seqlens_k": [0, 100, 300]}
    with pytest.raises(InputError, match=message):
        packed_attention(**call | change)


def test_what_could_leak_a_later_chunk_is_refused():
    with pytest.raises(InputError, match="far_field would let later chunks"):
        sparse_attention(X, X, X, FULL, causal=100, far_field=True)
    with pytest.raises(InputError, match="DeviceLayout does not take causal"):
        sparse_attention(X, X, X, DeviceLayout(FULL.to_dense()[None, None], 300), causal=100)
    with pytest.raises(BackendError, match="does not take a causal mask; use auto, hopper, triton, reference"):
        sparse_attention(X, X, X, FULL, causal=100, backend="int8")
    with pytest.raises(BackendError, match="does not take packed sequences"):
        packed_attention(X[0], X[0], X[0], [0, 300], [0, 300], backend="int8")


def test_queries_that_all_lie_in_the_last_chunk_make_a_plain_call():
    layout = BlockLayout.from_dense(torch.tensor([[True, False, True]]), 100, kv_tokens=300)
    plain = sparse_attention(X[:, 200:], X, X, layout, far_field=True)
    assert torch.equal(sparse_attention(X[:, 200:], X, X, layout, causal=100, far_field=True), plain)


def test_true_is_ordinary_causal_attention():
    expected = torch.nn.functional.scaled_dot_product_attention(*[X.transpose(1, 2)] * 3, is_causal=True)
    torch.testing.assert_close(sparse_attention(X, X, X, FULL, causal=True), expected.transpose(1, 2))
    assert torch.equal(sparse_attention(X, X, X, FULL, causal=False), sparse_attention(X, X, X, FULL))


def test_hidden_blocks_are_skipped():
    whole, rest = split_at_chunks(BlockLayout.full(1024), 1)
    assert torch.equal(whole.to_dense(), torch.ones(8, 8).tril(-1).bool())
    by_query, by_key = VarlenLayout.of_one(rest, 1).tiles(64)
    assert len(by_query.indices) == len(by_key.indices) == 8 * 3


def test_a_causal_call_compiles_into_one_graph_with_its_gradient():
    x = X.double().requires_grad_()
    compiled = torch.compile(lambda x: sparse_attention(x, x, x, FULL, causal=70), fullgraph=True, backend="aot_eager")
    outs = compiled(x), oracle.attention(x, x, x, FULL, causal=70)[0]
    torch.testing.assert_close(*((out, torch.autograd.grad(out.square().sum(), x)) for out in outs))


def test_a_plan_from_generation_serves_training():
    ends, x = [0, 7, 300], X[0].clone().requires_grad_()
    with torch.inference_mode():
        packed_attention(x, x, x, ends, ends)
    outs = packed_attention(x, x, x, ends, ends), oracle.packed(x, x, x, ends, ends)[0]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))

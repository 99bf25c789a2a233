"""What the `sage` backend does around its libraries. The contract suite runs the libraries themselves, on a GPU."""

import sys

import pytest
import torch

from radial_attn import BackendError, BlockLayout, sparse_attention
from radial_attn.backends import BACKENDS, Problem
from radial_attn.backends.machine import why_no_import
from radial_attn.backends.rescaling import attend_in_range
from tests import oracle
from tests.contract import DEVICE, Subject, assert_close, available, scattered, subjects


@pytest.fixture(params=subjects("sage"))
def sage(request, monkeypatch):
    return available(request, monkeypatch)


def attention_in_float16(q, k, v):
    """Attention whose inputs, weighted sums and output must all fit float16."""
    q, k, v = (x.half().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q.float() @ (k - k.mean(2, keepdim=True)).float().mT
    weights = (scores - scores.amax(3, keepdim=True)).exp()
    return ((weights.half() @ v) / weights.sum(3, keepdim=True)).half()


@pytest.mark.parametrize(
    ("dtype", "key_size", "value_size"),
    [(torch.bfloat16, 1e6, 1e6), (torch.bfloat16, 1e-9, 1e-9), (torch.bfloat16, 1, 1e37), (torch.float16, 1e4, 65504)],
)
def test_rescaled_inputs_fit_float16(dtype, key_size, value_size):
    q, k, v = Subject("sage", dtype).inputs(64, heads=4, kv_heads=2)
    k, v, scale = k * key_size, v.abs().clamp(max=1) * value_size, 0.02 / key_size
    v[:, :, 1] /= 1000
    v[..., 0], v[..., 1] = 0, value_size
    before, out = [x.clone() for x in (q, k, v)], torch.empty_like(q)
    attend_in_range(attention_in_float16, q, k, v, scale, torch.float16, out)
    expected = oracle.attention(q, k, v, BlockLayout.full(64), scale=scale)[0]
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(dtype).eps * 2, atol=0)
    assert all(map(torch.equal, (q, k, v), before))


def test_every_missing_library_is_named_at_once(monkeypatch):
    for library in ("spas_sage_attn", "sageattention"):
        monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.setattr("radial_attn.backends.sage.why_no_import", why_no_import.__wrapped__)
    reason = BACKENDS["sage"].why_not(Problem(DEVICE, torch.float16, 64))
    assert "spas_sage_attn is not installed" in reason and "no extra brings it" in reason
    assert "pip install sageattention" in reason


def test_an_item_too_large_for_32_bit_offsets_is_refused():
    x = torch.empty(1, 2**18, 64, 128, dtype=torch.float16, device="meta")
    with pytest.raises(BackendError, match="index with 32 bits"):
        BACKENDS["sage"].forward(None, x, x, x, None, 1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [scattered(300), BlockLayout.full(256)], ids=["sparse", "full"])
def test_a_side_stream_is_waited_for_and_the_host_is_not(sage, layout):
    q, k, v = sage.inputs(layout.tokens)
    expected, side = sage.run(q, k, v, layout), torch.cuda.Stream()
    late = torch.zeros_like(v)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            out = sage.run(q, k, late.copy_(-v), layout).neg()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    side.synchronize()
    assert_close(sage, out, expected)


@pytest.mark.gpu
def test_capture_in_a_cuda_graph_is_refused(sage):
    q, k, v = sage.inputs(300)
    layout = scattered(300)
    sage.run(q, k, v, layout)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(BackendError, match="CUDA graph"):
        sparse_attention(q * 1, k, v, layout, backend="sage")

"""The contract for causal chunks and packed sequences: results and gradients against float64."""

import math
from functools import partial
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from radial_attn import BlockLayout, packed_attention, radial_layout, sparse_attention
from radial_attn.backends import BACKENDS, Feature, Problem
from tests import oracle
from tests.contract import (
    DEVICE,
    INTERPRETER_NOISE,
    VIEWS,
    Subject,
    assert_close,
    available,
    having,
    lengths,
    scattered,
    subjects,
)

pytestmark = INTERPRETER_NOISE


@pytest.fixture(params=subjects(*having(Feature.CAUSAL)))
def backend(request, monkeypatch):
    return available(request, monkeypatch)


def results(attend, tensors, dtype=None):
    """The output, the log-sum-exp, and the gradients of a fixed random mix of the two."""
    leaves = [t.detach().to(dtype or t.dtype).requires_grad_() for t in tensors]
    out, lse = attend(*leaves)
    mix = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.device, tensors[0].dtype)
    loss = (out * mix).sum() + (lse.nan_to_num(neginf=0) * mix[..., 0].mT).sum()
    return out.detach(), lse.detach(), *torch.autograd.grad(loss, leaves)


def check(ours, plain, tensors):
    """Each result may have three times the error of PyTorch at the same precision."""
    got, exact, rough = results(ours, tensors), results(plain, tensors, torch.float64), results(plain, tensors)
    assert got[0].is_contiguous() and got[0].dtype == tensors[0].dtype
    assert torch.equal(got[1].isneginf(), exact[1].isneginf())
    for name, *three in zip(("out", "lse", "dq", "dk", "dv"), got, exact, rough, strict=True):
        own, expected, other = (t.masked_fill(three[1].isneginf(), 0) for t in three)
        assert own.shape == expected.shape
        assert (own - expected).norm() <= 3 * (other - expected).norm() + 1e-5 * max(1, expected.norm()), name
    return got


def check_causal(backend, tensors, layout, **options):
    ours = partial(sparse_attention, layout=layout, backend=backend.name, return_lse=True, **options)
    return check(ours, lambda *t: oracle.attention(*t, layout, dtype=t[0].dtype, **options), tensors)


def check_packed(backend, tensors, cu_q, cu_k, layouts=None, **options):
    offsets = [torch.tensor(ends, dtype=torch.int32, device=DEVICE) for ends in (cu_q, cu_k)]
    return check(
        lambda *t: packed_attention(*t, *offsets, layouts, backend=backend.name, return_lse=True, **options),
        lambda *t: oracle.packed(*t, cu_q, cu_k, layouts, **options),
        tensors,
    )


def packed_inputs(backend, tokens, v_dim=None, **sizes):
    q, k, v = (t[0] for t in backend.inputs(tokens, **sizes))
    return q, k, v if v_dim is None else backend.inputs(tokens, **sizes | {"dim": v_dim})[2][0]


@pytest.mark.parametrize("causal", [1, 50, 128, 200])
def test_any_chunk_length(backend, causal):
    check_causal(backend, backend.inputs(300, heads=1), BlockLayout.full(300), causal=causal)


@pytest.mark.parametrize(("tokens", "kv_tokens"), [(100, 390), (260, 70)])
def test_the_last_query_stands_at_the_last_key(backend, tokens, kv_tokens):
    layout = scattered(tokens, (64, 128), kv_tokens=kv_tokens)
    check_causal(backend, backend.inputs(tokens, heads=1, dim=21, kv_tokens=kv_tokens), layout, causal=30, scale=0.3)


def test_chunks_with_grouped_heads_their_own_layouts_and_padding(backend):
    q, k, v = (VIEWS["heads first"](t) for t in backend.inputs(200, heads=4, kv_heads=2, batch=2))
    k[1, 77:] = v[1, 77:] = math.nan
    got = check_causal(backend, (q, k, v), scattered(200, 64, heads=4), causal=70, kv_lengths=lengths(200, 77))
    assert not got[3][1, 77:].any() and not got[4][1, 77:].any()


@pytest.mark.parametrize("fill", [math.nan, math.inf])
def test_a_later_chunk_reaches_no_earlier_one_whatever_it_holds(backend, fill):
    q, k, v = backend.inputs(300, heads=1)
    attend = partial(sparse_attention, layout=BlockLayout.full(300), causal=90, backend=backend.name, return_lse=True)
    clean = results(attend, (q, k, v))
    v[:, 185, :, 3] = fill
    out = attend(q, k, v)[0]
    assert not out[:, 180:, :, 3].isfinite().any() and out[..., 4:].isfinite().all()
    k[:, 180:] = v[:, 180:] = fill
    spoilt = results(attend, (q, k, v))
    assert all(torch.equal(clean[part][:, :180], spoilt[part][:, :180]) for part in (0, 2))


def test_the_newest_frames_over_a_cache_in_a_larger_buffer(backend):
    layout = radial_layout(12, 50, query_frames=2, block_size=64)
    q, k, v = backend.inputs(100, heads=1, batch=2, kv_tokens=600)
    buffer = q.new_full((2, 2, 700, 1, 64), math.nan)
    buffer[:, :, :600] = torch.stack([k, v], 1)
    check_causal(backend, (q, buffer[:, 0, :600], buffer[:, 1, :600]), layout, causal=50)


@pytest.mark.parametrize("causal", [None, 1, 40])
def test_packed_sequences_of_any_lengths(backend, causal):
    cu_q, cu_k = [0, 1, 1, 71, 80, 210, 215], [0, 5, 9, 79, 79, 179, 250]
    q, k, v = packed_inputs(backend, 230, kv_heads=1, kv_tokens=260)
    q[215:] = k[250:] = v[250:] = math.nan
    check_packed(backend, (q, k, v), cu_q, cu_k, causal=causal)


@pytest.mark.parametrize(("dim", "v_dim"), [(64, 24), (192, 128), (20, 256)])
def test_a_head_size_of_its_own_for_v(backend, dim, v_dim):
    check_packed(backend, packed_inputs(backend, 100, v_dim, heads=1, dim=dim), [0, 70, 100], [0, 70, 100], scale=0.1)


@pytest.mark.parametrize(("long", "causal"), [(10**6, None), (150, 100)], ids=["in one launch", "long ones apart"])
def test_a_layout_for_each_sequence(backend, monkeypatch, long, causal):
    monkeypatch.setattr(BACKENDS[backend.name], "min_tokens", long, raising=False)
    ends, layouts = [0, 30, 230, 390, 490], [None, scattered(200, 64, heads=2), None, scattered(100, 64, seed=3)]
    check_packed(backend, packed_inputs(backend, 490), ends, ends, layouts, causal=causal)


def test_a_sequence_reaches_no_other_whatever_it_holds(backend):
    q, k, v = packed_inputs(backend, 100, heads=1)
    ends, others = [0, 30, 45, 100], [*range(30), *range(45, 100)]
    attend = partial(packed_attention, cu_seqlens_q=ends, cu_seqlens_k=ends, backend=backend.name, return_lse=True)
    clean = results(attend, (q, k, v))
    q[30:45] = k[30:45] = v[30:45] = math.nan
    spoilt = results(attend, (q, k, v))
    assert spoilt[0][30:45].isnan().all()
    assert all(torch.equal(clean[part][others], spoilt[part][others]) for part in (0, 2, 3, 4))


@pytest.mark.skipif(bool(BACKENDS["triton"].why_not(Problem(DEVICE, torch.float16, 16))), reason="needs Triton")
@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 80), st.integers(0, 80)), max_size=3), st.none() | st.integers(1, 90))
def test_the_kernel_on_drawn_lengths(sizes, causal):
    subject = Subject("triton", torch.float16)
    cu_q, cu_k = ([0, *accumulate(column)] for column in zip((3, 3), *sizes, strict=True))
    tensors = packed_inputs(subject, cu_q[-1], heads=1, dim=16, kv_tokens=cu_k[-1])
    check_packed(subject, tensors, cu_q, cu_k, causal=causal)


@pytest.mark.gpu
def test_thousands_of_sequences_take_one_launch():
    ends = [0, *accumulate(1 + i * 7 % 90 for i in range(4000))]
    subject = Subject("auto", torch.bfloat16)
    q, k, v = packed_inputs(subject, ends[-1])
    assert_close(subject, packed_attention(q, k, v, ends, ends), oracle.packed(q.double(), k, v, ends, ends)[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        packed_attention(q, k, v, ends, ends)
        torch.cuda.synchronize()
    assert [event.count for event in profile.key_averages() if "varlen_kernel" in event.key] == [1]


@pytest.mark.gpu
def test_packed_sequences_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB of GPU memory")
    ends, subject = list(range(0, 530_001, 100)), Subject("auto", torch.bfloat16)
    leaves = [torch.randn(ends[-1], 32, 128, device=DEVICE, dtype=subject.dtype, requires_grad=True) for _ in "qkv"]
    out = packed_attention(*leaves, ends, ends, causal=1)
    got = out, *torch.autograd.grad(out, leaves, out.detach())
    last = [leaf.detach()[-100:].double().requires_grad_() for leaf in leaves]
    expected = oracle.packed(*last, [0, 100], [0, 100], causal=1)[0]
    for own, wanted in zip(got, (expected, *torch.autograd.grad(expected, last, expected.detach())), strict=True):
        assert (own[-100:] - wanted).norm() < 0.02 * wanted.norm()

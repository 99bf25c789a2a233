"""What every backend promises, checked against float64.

An exact backend may have twice the error of plain PyTorch at the same precision. A quantised one has a fixed budget.
A backend that cannot run on this machine is skipped, and one that cannot run a case must refuse it.
"""

import math

import pytest
import torch

from radial_attn import BlockLayout, radial_layout, sparse_attention
from radial_attn.backends import BACKENDS, Problem
from tests import oracle
from tests.contract import (
    BUDGETS,
    DEVICE,
    HIDDEN,
    INTERPRETER_NOISE,
    VIEWS,
    Subject,
    available,
    lengths,
    scattered,
    subjects,
)

pytestmark = INTERPRETER_NOISE


@pytest.fixture(params=subjects(*BACKENDS, *HIDDEN))
def backend(request, monkeypatch):
    return available(request, monkeypatch)


@pytest.fixture(params=subjects(*(name for name, backend in BACKENDS.items() if backend.exact), "portable-gluon"))
def exact(request, monkeypatch):
    return available(request, monkeypatch)


# Triton's interpreter has no bfloat16, so there float32 is what reaches the frozen maximum.
@pytest.fixture(params=subjects("hopper", "triton", "reference", "int8", *HIDDEN, float32=("reference", "triton")))
def ours(request, monkeypatch):
    return available(request, monkeypatch)


@pytest.mark.parametrize("tokens", [1, 37, 128, 129, 512, 700])
def test_any_length(backend, tokens):
    backend.check(*backend.inputs(tokens), scattered(tokens))


@pytest.mark.parametrize("dim", [1, 21, 24, 100, 128])
def test_any_head_size(backend, dim):
    backend.check(*backend.inputs(300, dim=dim), scattered(300))


@pytest.mark.parametrize("block", [64, 32, 256, (64, 128), (128, 64)])
def test_any_block_size(backend, block):
    backend.check(*backend.inputs(450, heads=1, dim=128), scattered(450, block, seed=1))


def test_radial_mask_with_padded_text(backend):
    layout = radial_layout(9, 140, 200, "hunyuan", 0.2)
    assert layout.density < 1
    backend.check(*backend.inputs(layout.tokens, heads=1, batch=2), layout, kv_lengths=lengths(1260 + 7, 1260 + 150))


@pytest.mark.parametrize("tokens", [256, 300])
def test_full_layout(backend, tokens):
    q, k, v = backend.inputs(tokens, heads=4, kv_heads=2, batch=2)
    backend.check(q, k, v, BlockLayout.full(tokens), kv_lengths=lengths(tokens, 70), scale=0.2)


def test_queries_and_keys_of_different_lengths(backend):
    backend.check(*backend.inputs(200, kv_tokens=650), scattered(200, kv_tokens=650))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_query_heads(backend, kv_heads):
    backend.check(*backend.inputs(300, heads=4, kv_heads=kv_heads, batch=2), scattered(300))


@pytest.mark.parametrize("heads", [4, 1])
def test_a_layout_for_each_head(backend, heads):
    backend.check(*backend.inputs(390, heads=4, kv_heads=2, batch=2), scattered(390, heads=heads))


def test_scale(backend):
    backend.check(*backend.inputs(300), scattered(300), scale=0.03)


@pytest.mark.parametrize("view", VIEWS)
def test_strided_views_are_read_and_left_unchanged(backend, view):
    tensors = [VIEWS[view](t) for t in backend.inputs(260, batch=2)]
    before = [t.clone() for t in tensors]
    backend.check(*tensors, scattered(260))
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("fill", [math.nan, math.inf, 6e4])
@pytest.mark.parametrize("valid", [(500, 385), (384, 130), (5, 127)])
def test_padding_gets_no_weight_whatever_it_holds(backend, valid, fill):
    q, k, v = backend.inputs(500, heads=1, batch=2)
    layout = scattered(500, seed=2)
    clean = backend.run(q, k, v, layout, kv_lengths=lengths(*valid))
    for item, length in enumerate(valid):
        k[item, length:] = v[item, length:] = fill
    assert torch.equal(backend.check(q, k, v, layout, kv_lengths=lengths(*valid)), clean)


def test_nan_in_padded_queries_stays_in_their_rows(ours):
    q, k, v = ours.inputs(300)
    clean = ours.run(q, k, v, BlockLayout.full(300), kv_lengths=lengths(270))
    q[:, 270:] = k[:, 270:] = v[:, 270:] = math.nan
    out = ours.run(q, k, v, BlockLayout.full(300), kv_lengths=lengths(270))
    assert torch.equal(out[:, :270], clean[:, :270])
    assert out[:, 270:].isnan().all()


def test_nan_in_a_valid_key_is_not_hidden(ours):
    q, k, v = ours.inputs(300)
    k[0, 140, 0, 3] = math.nan
    out = ours.run(q, k, v, BlockLayout.full(300))
    assert out[:, :, 0].isnan().all()
    assert out[:, :, 1].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_lengths_outside_the_sequence_are_clamped(backend, dtype):
    kv_lengths = lengths(0, 9, -4, 9, torch.iinfo(dtype).max).to(dtype)[::2]
    out = backend.check(*backend.inputs(200, heads=1, batch=3), BlockLayout.full(200), kv_lengths=kv_lengths)
    assert not out[:2].any()


def test_a_batch_equals_its_items(backend):
    q, k, v = backend.inputs(300, batch=2)
    layout, kv_lengths = scattered(300), lengths(290, 260)
    together = backend.run(q, k, v, layout, kv_lengths=kv_lengths)
    alone = torch.cat([backend.run(q[[i]], k[[i]], v[[i]], layout, kv_lengths=kv_lengths[[i]]) for i in range(2)])
    torch.testing.assert_close(together, alone, atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("mask", [[[1, 0, 1], [0, 0, 0], [0, 0, 1]], [[0, 0, 0]] * 3])
def test_a_query_with_no_key_gets_zeros(backend, mask):
    out = backend.check(*backend.inputs(300), BlockLayout.from_dense(torch.tensor(mask).bool(), 300))
    assert not out[:, 128:256].any()


def test_channels_and_heads_that_are_all_zero(backend):
    q, k, v = backend.inputs(200, heads=3)
    q[:, :, 0], k[:, :, 1], v[:, :, 2, :5] = 0, 0, 0
    q[:, :9, 1] = 0  # against keys that are zero too
    backend.check(q, k, v, scattered(200))


def test_log_sum_exp(backend):
    q, k, v = backend.inputs(400, heads=4, kv_heads=2, batch=2)
    k += 1  # a mean that the int8 kernels remove, and must put back
    mask = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 0, 0, 1], [1, 1, 0, 0]]).bool()
    layout, kv_lengths = BlockLayout.from_dense(mask, 400), lengths(400, 300)
    _, lse = backend.run(q, k, v, layout, kv_lengths=kv_lengths, return_lse=True)
    assert lse.dtype == torch.float32
    expected = oracle.attention(q, k, v, layout, kv_lengths)[1]
    torch.testing.assert_close(lse.double(), expected, atol=0.05 if backend.name in BUDGETS else 1e-4, rtol=0)


def test_exactly_the_kept_keys_are_read(ours):
    """With zero queries and one-hot values, the output counts the keys: no tolerance can hide a wrong one."""
    q, k, _ = ours.inputs(600, dim=128, heads=5)
    one_hot = torch.eye(640, device=DEVICE, dtype=ours.dtype)[:600].view(1, 600, 5, 128)
    layout = scattered(600, seed=3)
    out = ours.run(q * 0, k, one_hot, layout, kv_lengths=lengths(555)).flatten(2)[0, :, :600]
    expected = layout.to_token_mask() & (torch.arange(600) < 555)
    counts = out.cpu().float() * expected.sum(1, True).clamp(min=1)
    rounding = 0.3 if ours.name in BUDGETS else 0  # an 8-bit V does not keep its zeros
    torch.testing.assert_close(counts, expected.float(), atol=rounding, rtol=1e-2)


def test_masked_blocks_are_never_read(exact):
    q, k, v = exact.inputs(384)
    layout = BlockLayout.from_dense(torch.tensor([[True, False, True]] * 3))
    clean = exact.run(q, k, v, layout)
    k[:, 128:256] = v[:, 128:256] = math.nan
    assert torch.equal(exact.run(q, k, v, layout), clean)


@pytest.mark.parametrize(
    "levels",
    [(0, 200, 400, 600), (600, 400, 200, 0), (0, 500, -500, 0), (-900,) * 4, (66, 0, 0, 0), (80, 0, 0, 0)],
    ids=str,
)
@pytest.mark.parametrize("queries", [slice(None), slice(70, 71)], ids=["every query", "one query"])
def test_scores_that_jump_between_blocks(ours, levels, queries):
    q, k, v = ours.inputs(512, heads=1)
    q[..., 0] = 0
    q[:, queries, :, 0] = 8
    k[0, :, 0, 0] = torch.tensor(levels).repeat_interleave(128)
    if ours.name in BUDGETS:
        q[..., 1:] = k[..., 1:] = 0  # beside such jumps, 8 bits could not hold them
    if ours.dtype != torch.float16:
        v *= 1e12  # overflows the weighted sum while the sum of the weights still fits
    out, lse = ours.run(q, k, v, BlockLayout.full(512), return_lse=True)
    assert out.isfinite().all()
    expected, expected_lse = oracle.attention(q, k, v, BlockLayout.full(512))
    if ours.name in BUDGETS:
        assert (out - expected).norm() <= BUDGETS[ours.name] * expected.norm()
        torch.testing.assert_close(lse.double(), expected_lse, atol=0.05, rtol=0.02)
    else:
        error = (out - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert error.max() < max(torch.finfo(ours.dtype).eps, 5e-4)
        torch.testing.assert_close(lse.double(), expected_lse, atol=1e-3, rtol=1e-6)


def test_huge_outlier_keys(exact):
    q, k, v = exact.inputs(512)
    k[:, [5, 300]] *= 3000
    out = exact.run(q, k, v, BlockLayout.full(512))
    expected = oracle.attention(q, k, v, BlockLayout.full(512))[0]
    assert (out - expected).norm() < max(torch.finfo(exact.dtype).eps, 1e-4) * expected.norm()


@pytest.mark.parametrize("ours", subjects("int8", "portable-int8", "portable-gluon-int8"), indirect=True)
def test_int8_keeps_a_long_flat_tail_and_the_values_beside_a_large_one(ours):
    """One key has a third of the weight, and 1,000 times any other's. A key with no weight has a huge value."""
    q, k, v = ours.inputs(64, heads=1, kv_tokens=2300)
    q, k = q * 0, k * 0
    q[..., 0], k[:, 5, :, 0], k[:, 700, :, 0] = 8, 7, -12
    v[:, 1150:] += 2
    v[:, 700] *= 30
    out = ours.run(q, k, v, BlockLayout.full(64, kv_tokens=2300))
    expected = oracle.attention(q, k, v, BlockLayout.full(64, kv_tokens=2300))[0]
    assert (out - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("subject", subjects("int8"))
def test_int8_withstands_keys_with_a_large_mean(subject):
    q, k, v = subject.inputs(512)
    if reason := BACKENDS["int8"].why_not(Problem.of(q, BlockLayout.full(512))):
        pytest.skip(reason)
    k[..., :4] += 30
    subject.check(q, k, v, BlockLayout.full(512))


@pytest.mark.parametrize("ours", subjects("int8", "portable-int8", "portable-gluon-int8"), indirect=True)
@pytest.mark.parametrize("dim", [40, 128])
def test_int8_withstands_a_large_channel_and_constant_queries(ours, dim):
    q, k, v = ours.inputs(256, heads=1, dim=dim)
    gain = torch.ones_like(q)
    gain[..., 3] = 12
    for queries, keys in ((q / gain, k * gain), (q * gain, k / gain), (q + 3, k / 3)):
        ours.check(queries, keys, v, BlockLayout.full(256))


@pytest.mark.gpu
def test_a_real_size_repeats_bit_for_bit(backend):
    """Enough programs to fill the GPU many times over, so that a race shows."""
    layout = radial_layout(12, 1560, 256, "hunyuan")
    q, k, v = backend.inputs(layout.tokens, heads=4, dim=128)
    k[:, 9000:9010, 0] *= 1 if backend.name in BUDGETS else 40  # some rows then take the second sweep
    options = {"kv_lengths": lengths(layout.tokens - 200)}
    first = backend.run(q, k, v, layout, **options)
    for _ in range(3 if backend.name == "reference" else 20):
        assert torch.equal(backend.run(q, k, v, layout, **options), first)
    expected = sparse_attention(q.double(), k.double(), v.double(), layout, **options)
    assert (first - expected).norm() < BUDGETS.get(backend.name, torch.finfo(first.dtype).eps + 1e-5) * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [24, 128])
def test_the_way_of_loading_that_older_gpus_use(ours, dim, monkeypatch):
    monkeypatch.setattr("radial_attn.backends.portable.arch_of", lambda device: 89)
    ours.check(*ours.inputs(700, dim=dim, batch=2), scattered(700), kv_lengths=lengths(700, 333))


def test_tokens_too_far_apart_for_32_bit_offsets_are_copied():
    strided = pytest.importorskip("radial_attn.kernels.portable.tiles").strided
    near, far = (torch.empty_strided((1, 128, 1, 64), (0, step, 64, 1), device="meta") for step in (2**20, 2**25))
    assert strided(near)[0] is near and strided(far)[1][1] == 64


@pytest.mark.parametrize(
    ("strides", "offset", "is_copied"),
    [
        ((0, 384, 64, 1), 128, False),  # a part of a fused projection
        ((0, 64, 8192, 1), 0, False),  # heads before tokens
        ((0, 2**25, 64, 1), 0, False),
        ((0, 2**26, 64, 1), 0, True),
        ((0, 136, 64, 1), 0, True),
        ((0, 128, 64, 1), 1, True),
        ((0, 256, 128, 2), 0, True),
    ],
)
def test_the_gluon_build_copies_only_what_it_cannot_read_in_place(strides, offset, is_copied):
    pytest.importorskip("triton", "3.6")
    from radial_attn.kernels.sm80.forward import _source

    view = torch.empty(2**34, dtype=torch.bfloat16, device="meta").as_strided((1, 128, 2, 64), strides, offset)
    source, _, head_stride, token_stride = _source(view, 32)
    assert (source is not view) == is_copied
    assert (token_stride, head_stride) == ((128, 64) if is_copied else strides[1:3])


@pytest.mark.gpu
def test_tokens_too_far_apart_for_32_bit_offsets_are_read_right(ours):
    q, k, v = ours.inputs(40, heads=1)
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GiB of free GPU memory")
    far = v.new_empty_strided(v.shape, (0, 2**26 + 2**23, 64, 1)).copy_(v)
    ours.check(q, k, far, BlockLayout.full(40))


@pytest.mark.gpu
def test_no_host_sync_even_on_a_new_layout(ours):
    q, k, v = ours.inputs(300)
    kv_lengths = lengths(290)
    expected = ours.run(q, k, v, scattered(300), kv_lengths=kv_lengths)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = ours.run(q, k, v, scattered(300), kv_lengths=kv_lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_side_streams_and_graph_replay(ours):
    q, k, v = ours.inputs(300)
    layout, kv_lengths, graph = scattered(300), lengths(290), torch.cuda.CUDAGraph()
    expected = ours.run(q, k, v, layout, kv_lengths=lengths(200))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.equal(ours.run(q, k, v, layout, kv_lengths=lengths(200)), expected)
    with torch.cuda.graph(graph):
        out = ours.run(q, k, v, layout, kv_lengths=kv_lengths)
    kv_lengths.fill_(200)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["hopper", "triton", "int8", "reference"])
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_tensors_past_two_to_the_31_elements(name, offset):
    tokens, heads = 2**18 + 200, 64
    subject = Subject(name, torch.bfloat16)
    if reason := BACKENDS[name].why_not(Problem(DEVICE, subject.dtype, 128)):
        pytest.skip(reason)
    if offset and name != "triton":
        pytest.skip("only this backend has a second way of loading")
    if torch.cuda.mem_get_info()[0] < 14 << 30:
        pytest.skip("needs 14 GiB of free GPU memory")
    x = torch.randn(tokens * heads * 128 + offset, device=DEVICE, dtype=subject.dtype)[offset:]
    x = x.view(1, tokens, heads, 128)
    assert x.numel() > 2**31
    layout = BlockLayout.from_dense(torch.eye(math.ceil(tokens / 128), dtype=torch.bool), tokens)
    out = subject.run(x, x, x, layout, scale=0.01)[:, -200:].clone()
    end = x[:, -200:].clone()
    del x
    torch.cuda.empty_cache()
    expected = oracle.attention(end, end, end, BlockLayout.from_dense(torch.eye(2).bool(), 200), scale=0.01)[0]
    assert (out - expected).norm() < BUDGETS.get(name, 0.01) * expected.norm()

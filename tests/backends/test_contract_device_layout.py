"""A `DeviceLayout` on each backend that takes one, against float64."""

import pytest
import torch

from radial_attn import BackendError, BlockLayout, DeviceLayout, InputError, sparse_attention
from radial_attn.backends import BACKENDS, Feature
from tests import oracle
from tests.contract import (
    DEVICE,
    INTERPRETER_NOISE,
    Subject,
    assert_close,
    available,
    having,
    lengths,
    subjects,
)

pytestmark = INTERPRETER_NOISE


@pytest.fixture(params=subjects(*having(Feature.DEVICE_LAYOUT)))
def ours(request, monkeypatch):
    return available(request, monkeypatch)


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def by_item(q, k, v, mask, block, kv_lengths=None):
    """The output and the log-sum-exp in float64, from one `BlockLayout` for each item."""
    results = [
        oracle.attention(
            *(t[i, None] for t in (q, k, v)),
            BlockLayout.from_dense(kept.cpu(), q.shape[1], block, kv_tokens=k.shape[1]),
            None if kv_lengths is None else kv_lengths[i, None],
        )
        for i, kept in enumerate(mask.expand(len(q), q.shape[2], -1, -1))
    ]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


@pytest.mark.parametrize(("block", "items", "heads"), [(128, 2, 2), (64, 1, 2), ((128, 64), 2, 1)], ids=str)
def test_each_item_and_head_gets_its_own_blocks(ours, block, items, heads):
    (q, k, v), kv_lengths = ours.inputs(200, batch=2, kv_heads=1, kv_tokens=300), lengths(300, 170)
    q_block, kv_block = block if isinstance(block, tuple) else (block, block)
    mask = noise(items, heads, -(-200 // q_block), -(-300 // kv_block)) < 0.5
    mask[0, 0, 1] = False
    layout = DeviceLayout(mask, 200, block, kv_tokens=300)
    out, lse = sparse_attention(q, k, v, layout, kv_lengths, backend=ours.name, return_lse=True)
    want, want_lse = by_item(q, k, v, mask, block, kv_lengths)
    assert_close(ours, out, want)
    torch.testing.assert_close(lse, want_lse.to(lse.dtype), atol=0.03, rtol=0)
    assert not out[0, q_block : 2 * q_block, 0].any()


def test_the_mask_refers_to_the_tokens_in_its_orders(ours):
    (q, k, v), mask = ours.inputs(256), torch.eye(2, device=DEVICE).bool()[None, None]
    q_order, kv_order = (noise(1, 2, 256, seed=seed).argsort() for seed in (1, 2))
    out = sparse_attention(q, k, v, DeviceLayout(mask, 256, q_order=q_order, kv_order=kv_order), backend=ours.name)
    kept = q_order.argsort()[..., None] // 128 == kv_order.argsort()[..., None, :] // 128
    want = torch.nn.functional.scaled_dot_product_attention(*(t.double().transpose(1, 2) for t in (q, k, v)), kept)
    assert_close(ours, out, want.transpose(1, 2))


def gradients(attend, *tensors):
    """Those of a fixed random mix of the output and the log-sum-exp."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    results = attend(*leaves)
    return torch.autograd.grad(results, leaves, [(noise(*x.shape) - 0.5).to(x.dtype) for x in results])


def test_gradients_with_orders_grouped_heads_padding_and_an_empty_row(ours):
    if Feature.GRADIENTS not in BACKENDS[ours.name].features:
        pytest.skip("it has none")
    (q, k, v), kv_lengths = ours.inputs(140, dim=32, batch=2, kv_heads=1, kv_tokens=200), lengths(200, 170)
    mask, orders = noise(2, 2, 2, 4) < 0.6, (noise(2, 2, 140).argsort(), noise(2, 1, 200).argsort())
    mask[0, 0, 1] = False
    layout = DeviceLayout(mask, 140, (128, 64), 200, *orders)

    def plain(q, k, v):
        ordered = (
            x.take_along_dim(order.mT[..., None], 1) for x, order in zip((q, k, v), (*orders, orders[1]), strict=True)
        )
        (out, lse), back = by_item(*ordered, mask, (128, 64), kv_lengths), orders[0].argsort()
        return out.take_along_dim(back.mT[..., None], 1), lse.take_along_dim(back, 2)

    got = gradients(lambda *x: sparse_attention(*x, layout, kv_lengths, backend=ours.name, return_lse=True), q, k, v)
    for own, want in zip(got, gradients(plain, q.double(), k.double(), v.double()), strict=True):
        assert_close(ours, own, want)


@pytest.mark.gpu
def test_the_backward_pass_has_no_host_sync_and_equals_a_block_layouts(ours):
    if not BACKENDS[ours.name].gpu_kernels or Feature.GRADIENTS not in BACKENDS[ours.name].features:
        pytest.skip("it needs GPU kernels with gradients")
    inputs, mask = [x.requires_grad_() for x in ours.inputs(4000, heads=3, dim=128)], noise(3, 32, 32) < 0.3

    def run(layout):
        return torch.autograd.grad(sparse_attention(*inputs, layout, backend=ours.name), inputs, inputs[0].detach())

    wanted = run(BlockLayout.from_dense(mask.cpu(), 4000))
    run(layout := DeviceLayout(mask[None], 4000))
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = run(layout)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, got, wanted))


@pytest.mark.gpu
def test_it_is_made_and_run_with_no_host_sync_and_in_a_cuda_graph(ours):
    if not BACKENDS[ours.name].gpu_kernels:
        pytest.skip("plain torch reads the mask on the host")
    (q, k, v), kv_lengths = ours.inputs(4000, heads=3, batch=2, dim=128), lengths(4000, 3100)

    def run():
        mask = torch.einsum("bqhd,bkhd->bhqk", q[:, ::128], k[:, ::128]) > 0
        order = torch.arange(4000, device=DEVICE).expand(2, 3, -1)
        layout = DeviceLayout(mask, 4000, q_order=order, kv_order=order)
        return sparse_attention(q, k, v, layout, kv_lengths, backend=ours.name), mask

    run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, mask = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(ours, out, by_item(q, k, v, mask, 128, kv_lengths)[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, mask = run()
    q.neg_()
    graph.replay()
    assert_close(ours, out, by_item(q, k, v, mask, 128, kv_lengths)[0])


def test_it_compiles_into_one_graph():
    q, k, v = Subject("reference", torch.float32).inputs(300)

    def attend(q):
        return sparse_attention(
            q, k, v, DeviceLayout(torch.einsum("bqhd,bkhd->bhqk", q, k)[..., ::128, ::128] > 0, 300)
        )

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for queries in (q.requires_grad_(), -q):
        got, want = compiled(queries), attend(queries)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(out, queries, v) for out in (got, want)))


def test_what_it_cannot_do_is_refused():
    (q, k, v), mask = Subject("reference", torch.float32).inputs(300), noise(1, 2, 3, 3) < 0.5
    for action, cause in [
        (lambda: DeviceLayout(mask.float(), 300), "need a boolean mask"),
        (lambda: DeviceLayout(mask, 500), r"heads or 1, 4, 4\]"),
        (lambda: DeviceLayout(mask, 300, q_order=torch.arange(300)), "q_order must be int64"),
        (lambda: sparse_attention(q, k, v, DeviceLayout(mask.repeat(2, 1, 1, 1), 300)), "does not fit"),
        (lambda: sparse_attention(q, k, v, DeviceLayout(mask, 300), far_field=True), "no far field"),
    ]:
        with pytest.raises(InputError, match=cause):
            action()
    with pytest.raises(BackendError, match="does not take a DeviceLayout; use auto"):
        sparse_attention(q, k, v, DeviceLayout(mask, 300), backend="flashinfer")
    with pytest.raises(BackendError, match="has no gradients"):
        sparse_attention(q.requires_grad_(), k, v, DeviceLayout(mask, 300), backend="int8")

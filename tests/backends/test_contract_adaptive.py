"""`adaptive_attention` on each backend that has it, against float64."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from radial_attn import BackendError, BlockLayout, InputError, adaptive_attention
from radial_attn.backends import BACKENDS, Feature
from radial_attn.masks.adaptive.arrangement import arrange
from radial_attn.masks.adaptive.attention import attend_adaptively
from radial_attn.masks.adaptive.rule import AdaptiveRule
from tests import oracle
from tests.contract import (
    BUDGETS,
    DEVICE,
    HIDDEN,
    INTERPRETER_NOISE,
    VIEWS,
    Subject,
    assert_close,
    available,
    having,
    lengths,
    subjects,
)

pytestmark = INTERPRETER_NOISE
ON_GPU = DEVICE.type == "cuda"
DIM = 64 if ON_GPU else 32
# The interpreter takes seconds for a call, so the README's command runs it in one test, and leaves the rest to CI.
SUBJECTS = (
    subjects(*having(Feature.ADAPTIVE), *HIDDEN)
    if ON_GPU
    else [
        pytest.param(Subject("reference", torch.float32), id="reference"),
        pytest.param(Subject("triton", torch.float16), id="triton", marks=pytest.mark.slow),
    ]
)
GPU_KERNELS = subjects(*(name for name in having(Feature.ADAPTIVE) if BACKENDS[name].gpu_kernels))


@pytest.fixture(params=SUBJECTS)
def ours(request, monkeypatch):
    return available(request, monkeypatch)


@pytest.fixture(params=GPU_KERNELS)
def kernels(request, monkeypatch):
    return available(request, monkeypatch)


def dense(q, k, v, kv_lengths=None):
    return oracle.attention(q, k, v, BlockLayout.full(q.shape[1]), kv_lengths)[0]


def error(got, want):
    return float((got - want).norm() / want.norm())


def clustered(subject, tokens, heads=1, batch=1):
    """Tokens of four kinds, in no order, each of which attends mostly to its own kind."""
    generator = torch.Generator().manual_seed(0)
    kind = (torch.randperm(tokens, generator=generator) % 4).to(DEVICE)
    centres = torch.randn(2, batch, 4, heads, DIM, generator=generator).to(DEVICE, subject.dtype)[:, :, kind]
    q, k, v = subject.inputs(tokens, heads, DIM, batch)
    return centres[0] + q / 2, centres[0] + k / 2, centres[1] + v


def check(subject, q, k, v, density=0.3, leading=0, trailing=0, kv_lengths=None, scale=None):
    out = adaptive_attention(q, k, v, density, leading, trailing, kv_lengths, scale, subject.name)
    assert (out.shape, out.dtype, out.is_contiguous()) == (q.shape, q.dtype, True)
    scale, rule = scale or q.shape[3] ** -0.5, AdaptiveRule(density, leading, trailing)
    parts = list(arrange(q, k, v, kv_lengths, rule, scale, BACKENDS[subject.name]))
    for part in parts:
        counts = rule.counts(q.shape[1], k.shape[1], int(part.length))
        assert tuple(part.counts.tolist()) == counts
        assert (part.kept()[:, : counts.q_blocks, : counts.k_blocks].sum(2) == counts.kept).all()
    assert_close(subject, out, oracle.arranged(parts, q, k, v, scale))
    return out


@pytest.mark.parametrize("tokens", [1, 127, 256, 385, 700, *([5000] if ON_GPU else [])])
def test_any_length(ours, tokens):
    check(ours, *ours.inputs(tokens, 1, DIM))


@pytest.mark.parametrize("dim", [20, 128] if ON_GPU else [20])
def test_grouped_heads_a_scale_and_other_head_sizes(ours, dim):
    check(ours, *ours.inputs(400, heads=4, kv_heads=2, dim=dim), scale=0.1)


@pytest.mark.parametrize(("tokens", "kv_tokens"), [(300, 700), (520, 260), (50, 400)])
def test_queries_and_keys_of_different_lengths(ours, tokens, kv_tokens):
    check(ours, *ours.inputs(tokens, 1, DIM, kv_tokens=kv_tokens), leading=3)


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(ours, view):
    if ours.dtype == torch.float16 and view != "unaligned":
        pytest.skip("these take long to build, and the dtype has no part in the addresses")
    check(ours, *map(VIEWS[view], ours.inputs(270, 2, DIM, batch=2)))


@pytest.mark.parametrize(
    "subject", [Subject("reference", torch.float32), Subject("triton", torch.float16)], ids=["torch", "kernels"]
)
def test_it_finds_what_is_scattered_and_keeps_both_ends_exact(subject):
    q, k, v = clustered(subject, 20 + 512 + 30)
    out, want = check(subject, q, k, v, 0.25, leading=20, trailing=30), dense(q, k, v)
    assert error(out, want) < 0.04
    for end in (slice(20), slice(-30, None)):
        assert_close(subject, out[:, end], want[:, end])


def test_every_query_sees_both_ends_exactly(ours):
    q, k, v = ours.inputs(5 + 384 + 9, 1, DIM)
    (part,) = arrange(q, k, v, None, AdaptiveRule(0.3, 5, 9), 1.0, BACKENDS[ours.name])
    for query in (5, 200, 388):
        exact = part.exact_keys(query)[0]
        assert exact[:5].all() and exact[-9:].all() and exact.sum() == 5 + 128 + 9
    assert part.exact_keys(0).all() and part.exact_keys(397).all()


def test_a_query_attends_exactly_to_its_own_kind_and_recall_says_so(ours):
    q, k, v = clustered(ours, 512)
    rule, scale = AdaptiveRule(0.25), DIM**-0.5
    (part,) = arrange(q, k, v, None, rule, scale, BACKENDS[ours.name])
    weights = (q[0, :, 0].double() @ k[0, :, 0].double().T * scale).softmax(1)
    kept = torch.stack([(weights[query] * part.exact_keys(query)[0]).sum() for query in range(0, 512, 8)]).mean()
    assert kept > 0.9
    assert float(attend_adaptively(q, k, v, None, rule, scale, ours.name, True)[1]) == pytest.approx(
        kept.item(), abs=0.03
    )


def test_density_one_is_dense_attention(ours):
    (q, k, v), kv_lengths = ours.inputs(300, 1, DIM, batch=2), lengths(300, 170)
    assert_close(
        ours, adaptive_attention(q, k, v, 1, kv_lengths=kv_lengths, backend=ours.name), dense(q, k, v, kv_lengths)
    )


@pytest.mark.parametrize("length", [420, 300, 100])
def test_padding_has_no_effect(ours, length):
    q, k, v = ours.inputs(440, 1, DIM)
    want = check(ours, q, k, v, trailing=40, kv_lengths=lengths(length))
    for x in (q, k, v):
        x[:, length:] = torch.nan
    got = adaptive_attention(q, k, v, 0.3, 0, 40, lengths(length), backend=ours.name)
    assert torch.equal(got[:, :length], want[:, :length])


def test_an_item_with_no_keys_gives_zeros(ours):
    assert not adaptive_attention(*ours.inputs(300, 1, DIM), kv_lengths=lengths(0), backend=ours.name).any()


def test_a_batch_equals_its_items_and_a_repeat(ours):
    inputs, kv_lengths = ours.inputs(3000 if ON_GPU else 400, 1, DIM, batch=2), lengths(3000, 270)
    out = adaptive_attention(*inputs, 0.3, kv_lengths=kv_lengths, backend=ours.name)
    for i in range(2):
        own = (x[i : i + 1] for x in inputs)
        assert torch.equal(
            adaptive_attention(*own, 0.3, kv_lengths=kv_lengths[i : i + 1], backend=ours.name)[0], out[i]
        )


def first_everywhere(x):
    return x[:, :1].expand_as(x).contiguous()


# With any of these the summaries lose nothing.
LOSSLESS = {
    "zeros": lambda q, k, v: (q * 0, k * 0, v * 0),
    "zero queries": lambda q, k, v: (q * 0, k, v + 1),
    "one query": lambda q, k, v: (first_everywhere(q), k, v + 1),
    "one key": lambda q, k, v: (q, first_everywhere(k), v + 1),
    "one value": lambda q, k, v: (q, k, first_everywhere(v)),
}


@pytest.mark.parametrize("case", LOSSLESS)
def test_constant_inputs_give_dense_attention(ours, case):
    inputs = LOSSLESS[case](*ours.inputs(400, 1, DIM))
    assert_close(ours, adaptive_attention(*inputs, 0.3, backend=ours.name), dense(*inputs))


def scaled(x, factor):
    x[:, 77] *= factor
    return x


HARD = {
    "repeated tokens": lambda *inputs: (x[:, :8].repeat(1, 64, 1, 1) for x in inputs),
    "rank one": lambda q, k, v: (q[..., :1] * q[:, :1] / 2, k[..., :1] * q[:, :1] / 2, v + 1),
    "rank one to bfloat16": lambda *inputs: (x.bfloat16().to(x.dtype) for x in HARD["rank one"](*inputs)),
    "a huge query": lambda q, k, v: (scaled(q, 1000), k, v),
    "a huge key": lambda q, k, v: (q, scaled(k, 1000), v),
    "a huge value": lambda q, k, v: (q, k, scaled(v, 1000)),
}


@pytest.mark.parametrize("case", HARD)
def test_degenerate_inputs_and_outliers(ours, case):
    inputs = list(HARD[case](*clustered(ours, 512)))
    # Beside a huge key, int8's step leaves nothing of the other keys in its block. Likewise for V, where it is rounded.
    limit = 0.3 if "int8" in ours.name and case == "a huge key" else 0.1
    limit = 0.5 if BUDGETS.get(ours.name) == BUDGETS["portable-int8"] and case == "a huge value" else limit
    assert error(adaptive_attention(*inputs, 0.5, backend=ours.name), dense(*inputs)) < limit


@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_a_nan_stays_in_its_own_head_and_item(ours, which):
    inputs = ours.inputs(260, 2, DIM, batch=2)
    want = adaptive_attention(*inputs, 0.5, backend=ours.name)
    inputs[which][1, 9, 0, 3] = torch.nan
    got = adaptive_attention(*inputs, 0.5, backend=ours.name)
    assert torch.equal(got[0], want[0]) and torch.equal(got[1, :, 1], want[1, :, 1])
    assert got[1, :, 0].isnan().any(1).sum() == (260 if which else 1)


@pytest.mark.gpu
def test_the_kernels_come_as_close_as_plain_torch(kernels):
    generator = torch.Generator().manual_seed(0)
    place, maps = torch.randn(1, 9000, 2, 6, generator=generator), torch.randn(3, 6, DIM, generator=generator)
    q, k, v = ((place @ map_).sin().to(DEVICE, kernels.dtype) * 1.5 for map_ in (maps[0] / 3, maps[0] / 3, maps[1]))
    got, plain = (
        error(adaptive_attention(q, k, v, 0.1, backend=name), dense(q, k, v)) for name in (kernels.name, "reference")
    )
    assert got < 1.15 * plain


@pytest.mark.gpu
def test_no_host_sync_little_memory_and_a_cuda_graph(kernels):
    (q, k, v), kv_lengths = kernels.inputs(20000, heads=12, dim=128), lengths(19900)

    def run():
        return adaptive_attention(q, k, v, 0.1, 0, 200, kv_lengths, backend=kernels.name)

    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before - q.nbytes < 1.5 * q.nbytes
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    q.neg_()
    kv_lengths.fill_(15000)
    graph.replay()
    assert torch.equal(out, run())


@pytest.mark.gpu
def test_a_long_call_survives_switches_to_another_process(kernels):
    work = "import torch\nx = torch.ones(4096, 4096).cuda()\nprint(flush=True)\nwhile True: (x @ x).sum().item()"
    inputs = kernels.inputs(65536, heads=8, dim=128)
    with subprocess.Popen([sys.executable, "-c", work], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            first, *others = (adaptive_attention(*inputs, 0.2, backend=kernels.name) for _ in range(3))
            assert all(torch.equal(first, out) for out in others)
        finally:
            other.kill()


def test_it_compiles_into_one_graph_and_counts_its_flops():
    q, k, v = Subject("reference", torch.float32).inputs(512)
    compiled = torch.compile(lambda q: adaptive_attention(q, k, v, 0.25) * 2, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q), adaptive_attention(q, k, v, 0.25) * 2)
    with FlopCounterMode(display=False) as counter:
        adaptive_attention(q, k, v, 0.25)
    assert counter.get_total_flops() == q.numel() * 512


def test_what_it_cannot_do_is_refused_by_name():
    q, k, v = Subject("reference", torch.float32).inputs(300)
    for options, cause in [
        ({"density": 0}, "density"),
        ({"density": 1.5}, "density"),
        ({"leading": -1}, "leading"),
        ({"leading": 200, "trailing": 101}, "leading=200 and trailing=101 are more tokens"),
    ]:
        with pytest.raises(InputError, match=cause):
            adaptive_attention(q, k, v, **options)
    with pytest.raises(BackendError, match=r"'flashinfer'.*adaptive"):
        adaptive_attention(q, k, v, backend="flashinfer")


def test_rows_with_a_negative_entry_in_the_order_keep_their_output(ours):
    backend = BACKENDS[ours.name]
    if not backend.gpu_kernels:
        pytest.skip("only the kernels read a launch order")
    q, k, v = ours.inputs(512, heads=1, dim=DIM)
    (part,) = arrange(q, k, v, None, AdaptiveRule(0.5), DIM**-0.5, backend)
    whole, half = torch.full_like(q, 7), torch.full_like(q, 7)
    part.attend(backend, DIM**-0.5, whole)
    part.tiles.order.masked_fill_(part.tiles.order >= 2, -1)
    part.attend(backend, DIM**-0.5, half)
    written, kept = part.q_order[0, :256].long(), part.q_order[0, 256:512].long()
    assert torch.equal(half[:, written], whole[:, written])
    assert (half[:, kept] == 7).all() and (whole != 7).all()

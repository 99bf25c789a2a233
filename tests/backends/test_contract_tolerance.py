"""`adaptive_attention` under a tolerance, on each backend that has it."""

import math

import pytest
import torch
import torch.nn.functional as F

from radial_attn import InputError, TokenGrid, adaptive_attention, radial_layout
from radial_attn.backends import BACKENDS, Feature
from radial_attn.benchmark.tolerance.hard_heads import HEAD_DIM, KINDS, hard_heads
from radial_attn.masks.adaptive.attention import attend_adaptively
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.adaptive.tolerance.call import CheckedItem
from radial_attn.masks.checks import HeadChecks, Kind
from tests import oracle
from tests.contract import (
    DEVICE,
    HIDDEN,
    INTERPRETER_NOISE,
    Subject,
    assert_close,
    available,
    having,
    lengths,
    subjects,
)

pytestmark = INTERPRETER_NOISE
ON_GPU = DEVICE.type == "cuda"
SIDES = (16, 32, 32) if ON_GPU else (5, 16, 32)
GRID = TokenGrid(SIDES[0], SIDES[1] * SIDES[2])
REFERENCE = pytest.param(Subject("reference", torch.float32), id="reference")
KERNELS = subjects(*(name for name in having(Feature.ADAPTIVE) if BACKENDS[name].gpu_kernels))
# The interpreter takes several seconds for a head, so it runs only the tests that ask for `anywhere`.
INTERPRETED = pytest.param(Subject("triton", torch.float16), id="triton", marks=pytest.mark.slow)


@pytest.fixture(params=KERNELS if ON_GPU else [REFERENCE])
def ours(request, monkeypatch):
    return available(request, monkeypatch)


@pytest.fixture(params=[REFERENCE, *([*KERNELS, *subjects(*HIDDEN)] if ON_GPU else [INTERPRETED])])
def anywhere(request, monkeypatch):
    return available(request, monkeypatch)


def heads(subject, *kinds, sides=SIDES, seed=0):
    return hard_heads(kinds, sides, seed, DEVICE, subject.dtype)


def dense(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2).float() for x in (q, k, v))).transpose(1, 2)


def error(got, want):
    return float((got - want).norm() / want.norm())


def checked(subject, q, k, v, tolerance, ceiling=None, grid=GRID, kv_lengths=None):
    rule = AdaptiveRule.of(ceiling, tolerance)
    rule = rule.on_grid(grid) if grid else rule
    out, _, fields = attend_adaptively(q, k, v, kv_lengths, rule, q.shape[3] ** -0.5, subject.name, reports=True)
    return out, HeadChecks(*fields.unbind(2))


def measured(checks):
    return math.sqrt(checks.squared_error.sum() / checks.squared_norm.sum())


@pytest.mark.parametrize("kind", KINDS)
def test_each_hard_head_holds_its_tolerance(ours, kind):
    inputs = heads(ours, kind)
    for tolerance in (0.012, 0.03, 0.05) if ON_GPU else (0.03,):
        assert error(checked(ours, *inputs, tolerance)[0], dense(*inputs)) < 1.5 * tolerance


def test_each_head_of_a_call_takes_what_suits_it(ours):
    inputs = heads(ours, "clustered", "retrieval", "same place", "itself", "tiny outputs")
    out, checks = checked(ours, *inputs, 0.03)
    assert error(out, dense(*inputs)) < 0.033
    assert measured(checks) == pytest.approx(error(out, dense(*inputs)), rel=0.25)
    assert checks.kind[0, 1:].tolist() == [Kind.DENSE, Kind.RADIAL, Kind.RADIAL, Kind.ADAPTIVE]
    assert checks.density[0, 2:4].max() <= radial_layout(GRID.frames, GRID.tokens_per_frame).density
    assert checks.density[0, 4] < checks.density[0, 0] < 1 and not checks.is_capped.any()


def test_what_is_chosen_is_what_runs_and_what_was_predicted(anywhere):
    """One head stays sorted and one takes a radial mask, with text at both ends, padding and a part of a block."""
    grid = TokenGrid(4, 272, text_tokens=30, leading_tokens=5)
    q, k, v = (
        F.pad(x, (0, 0, 0, 0, 5, 30), value=0.1) for x in heads(anywhere, "clustered", "itself", sides=(4, 16, 17))
    )
    length, backend, scale = grid.tokens - 10, BACKENDS[anywhere.name], HEAD_DIM**-0.5
    want, out = dense(q[:, :length], k[:, :length], v[:, :length]), torch.full_like(q, math.nan)
    k[:, length:], v[:, length:] = math.nan, math.nan

    item = CheckedItem(0, q, k, v, lengths(length), AdaptiveRule(1.0, tolerance=0.05).on_grid(grid), scale, backend)
    parts = list(item.arrange())
    for part in parts:
        part.attend(backend, scale, out)
    checks = HeadChecks(*item.checks(out).unbind(1))
    assert checks.kind.tolist() == [Kind.ADAPTIVE, Kind.RADIAL]
    assert torch.cat([part.kept().float().mean((1, 2)) for part in parts]).tolist() == pytest.approx(
        checks.density.tolist()
    )
    assert_close(anywhere, out, oracle.arranged(parts, q, k, v, scale))
    assert 0.02 < error(out[:, :length], want) < 0.06
    assert measured(checks) == pytest.approx(error(out[:, :length], want), rel=0.25)
    for text in (slice(5), slice(grid.video_end, length)):
        assert_close(anywhere, out[:, text], want[:, text])


def test_a_density_is_a_ceiling_on_the_mean_and_the_checks_say_when_it_bound(ours):
    inputs = heads(ours, "retrieval", "clustered", "tiny outputs")
    out, checks = checked(ours, *inputs, 0.02, ceiling=0.25)
    assert checks.density.mean() <= 0.25 < checks.density.max() and checks.is_capped.all()
    assert (
        0.02 < error(out, dense(*inputs)) < error(adaptive_attention(*inputs, 0.25, backend=ours.name), dense(*inputs))
    )
    loose, free = (checked(ours, *inputs, 0.5, ceiling) for ceiling in (0.78, None))
    assert torch.equal(loose[0], free[0]) and not loose[1].is_capped.any()


def test_noise_and_a_tolerance_of_zero_run_dense(ours):
    for kind, tolerance in ("noise", 0.05), ("clustered", 0):
        out, checks = checked(ours, *(inputs := heads(ours, kind)), tolerance)
        assert (checks.kind.item(), checks.density.item()) == (Kind.DENSE, 1)
        assert_close(ours, out, dense(*inputs))


def test_a_batch_equals_its_items_and_a_repeat(ours):
    items = [heads(ours, "clustered", kind, seed=seed) for seed, kind in enumerate(("itself", "large mean"))]
    batch, kv_lengths = [torch.cat(x) for x in zip(*items, strict=True)], lengths(GRID.tokens, GRID.tokens - 300)
    out, checks = checked(ours, *batch, 0.03, kv_lengths=kv_lengths)
    for i, inputs in enumerate(items):
        alone = checked(ours, *inputs, 0.03, kv_lengths=kv_lengths[i : i + 1])
        assert torch.equal(alone[0][0], out[i]) and torch.equal(torch.stack(alone[1])[:, 0], torch.stack(checks)[:, i])


@pytest.mark.parametrize("length", [1000, 200, 100, 0])
def test_padding_within_the_video_has_no_effect(ours, length):
    inputs = heads(ours, "clustered", "itself")
    want, checks = checked(ours, *inputs, 0.03, kv_lengths=lengths(length))
    assert all(field.isfinite().all() for field in checks) and Kind.RADIAL not in checks.kind
    assert error(want[:, :length], dense(*(x[:, :length] for x in inputs))) < 0.045 if length else not want.any()
    for x in inputs:
        x[:, length:] = math.nan
    assert torch.equal(checked(ours, *inputs, 0.03, kv_lengths=lengths(length))[0][:, :length], want[:, :length])


@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_a_nan_stays_in_its_own_head_and_leaves_the_others_their_tolerance(ours, which):
    inputs = heads(ours, "clustered", "four sinks")
    want = dense(*inputs)
    inputs[which][0, 9, 0, 3] = math.nan
    got = checked(ours, *inputs, 0.03)[0]
    assert got[0, :, 0].isnan().any(1).sum() == (GRID.tokens if which else 1)
    assert error(got.where(got.isfinite(), want), want) < 0.045 and got[:, :, 1].isfinite().all()


def test_grouped_heads_a_small_head_size_and_a_key_cache(ours):
    q, k, v = (x[..., :40] * 1.3 for x in heads(ours, "clustered"))
    grid = TokenGrid(GRID.frames, GRID.tokens_per_frame, query_frames=3)
    q = torch.cat([q, 0.5 * q], 2)[:, -grid.query_tokens :]
    out, checks = checked(ours, q, k, v, 0.05, grid=grid)
    assert error(out, dense(q, *(x.expand(-1, -1, 2, -1) for x in (k, v)))) < 0.06 and checks.density.max() < 0.9


@pytest.mark.parametrize("tokens", [1, 200, 256, 385])
def test_short_sequences_and_zeros(ours, tokens):
    q, k, v = ours.inputs(tokens)
    assert_close(ours, adaptive_attention(q, k, v, tolerance=0.03, backend=ours.name), dense(q, k, v))
    assert not adaptive_attention(q * 0, k * 0, v * 0, tolerance=0.03, backend=ours.name).any()


@pytest.mark.gpu
def test_no_host_sync_little_memory_and_a_cuda_graph(ours):
    grid = TokenGrid(20, 1024, text_tokens=200)
    q, k, v = (F.pad(x, (0, 0, 0, 0, 0, 200)) for x in heads(ours, *KINDS, sides=(20, 32, 32)))
    kv_lengths = lengths(grid.tokens - 50)

    def run():
        return checked(ours, q, k, v, 0.03, 0.5, grid, kv_lengths)[0]

    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before - q.nbytes < 0.9 * 3 * q.nbytes  # of Q, K and V
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    for x in (q, k, v):
        x.copy_(x.roll(1, 2))
    kv_lengths.fill_(grid.tokens - 150)
    graph.replay()
    assert torch.equal(out, run())


@pytest.mark.gpu
def test_auto_runs_a_short_call_dense():
    subject = Subject("auto", torch.bfloat16)
    out, checks = checked(subject, *(inputs := heads(subject, "clustered", sides=(8, 32, 32))), 0.05, grid=None)
    assert checks.kind.item() == Kind.DENSE and error(out, dense(*inputs)) < 0.004


def test_it_compiles_into_one_graph():
    q, k, v = hard_heads(["clustered"], (4, 16, 16), device=DEVICE)

    def attend(q):
        return adaptive_attention(q, k, v, tolerance=0.05, grid=grid) * 2

    grid = TokenGrid(4, 256)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(q), attend(q))


def test_a_bad_tolerance_or_grid_is_refused():
    q, k, v = Subject("reference", torch.float32).inputs(300)
    for tolerance in (-0.01, math.nan, math.inf, 3, "0.03", True):
        with pytest.raises(InputError, match="tolerance is a relative error"):
            adaptive_attention(q, k, v, tolerance=tolerance)
    for options, cause in [
        ({"grid": TokenGrid(2, 100)}, "as many tokens"),
        ({"grid": TokenGrid(3, 100, causal=100)}, "causal chunks"),
        ({"grid": TokenGrid(2, 100, text_tokens=100), "leading": 100}, "contradict"),
    ]:
        with pytest.raises(InputError, match=cause):
            adaptive_attention(q, k, v, tolerance=0.03, **options)

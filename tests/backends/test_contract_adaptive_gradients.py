"""The gradients of `adaptive_attention`, against float64 autograd through the same order and blocks."""

import functools
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from radial_attn import BackendError, InputError, adaptive_attention
from radial_attn.backends import BACKENDS, Feature
from radial_attn.masks.adaptive.arrangement import arrange
from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.ops.sampling import spread
from tests.contract import DEVICE, INTERPRETER_NOISE, TOLERANCES, VIEWS, Subject, available, having, lengths, subjects

pytestmark = INTERPRETER_NOISE
ON_GPU = DEVICE.type == "cuda"
DIM = 128 if ON_GPU else 16
PLAIN, KERNELS = Subject("reference", torch.float64), Subject("triton", torch.float16 if ON_GPU else torch.float32)
ABLE = [name for name in having(Feature.ADAPTIVE) if name in having(Feature.GRADIENTS)]


@pytest.fixture(params=subjects(*ABLE) if ON_GPU else [pytest.param(PLAIN, id="reference")])
def ours(request, monkeypatch):
    """The interpreter takes seconds for a call, so a CPU runs the kernels only in the tests that name them."""
    return available(request, monkeypatch)


def summaries_of(queries, keys, values, scale, by_kernels):
    """Those of the sorted keys and values, `[runs, 64, dim]`, and the correction of their values for any queries."""
    sizes = queries[spread(128 if by_kernels else 2048, len(queries), DEVICE)].abs().amax(1)
    sample = queries[spread(2048, len(queries), DEVICE)]
    sample = sample[sample.abs().amax(1) <= 16 * sizes.log().mean().exp()]
    mean = sample.mean(0)
    weights = (keys @ mean * scale).softmax(1)[..., None]
    key, value = (weights * keys).sum(1), (weights * values).sum(1)
    deviation = scale * (keys.var(1, correction=0) @ sample.var(0, correction=0)).sqrt()
    log_weight = -(weights * weights.log()).sum((1, 2)) + (method.LIFT * deviation).clamp(max=method.LIFT_LIMIT)

    spreads = values.var(1, correction=0).sum(1).sqrt()
    covariances = (weights * (keys - key[:, None])).mT @ (values - value[:, None])
    covariances = covariances * (scale / spreads / (1 + deviation**2 / method.SLOPE_VARIANCE))[:, None, None]
    runs = spread(256, len(keys), DEVICE) if by_kernels else slice(None)
    matrix, size = covariances[runs if len(keys) > 256 else slice(None)].mean(0), spreads[runs].log().mean().exp()

    def correction(q):
        moved = (q - mean) @ matrix
        return size * moved / (1 + moved.square().sum(1, keepdim=True)).sqrt()

    return key, value, log_weight, correction


def through(parts, leading, scale, q, k, v):
    """Adaptive attention in differentiable torch. It takes only the orders and the kept blocks from `parts`."""
    out, group = torch.zeros_like(q), q.shape[2] // k.shape[2]
    for part in parts:
        q_blocks, k_blocks, _, length = part.counts.tolist()
        for own, head in enumerate(range(q.shape[2])[part.heads]):
            q_order, k_order = part.q_order[own, : q.shape[1]].long(), part.k_order[own, :length].long()
            query = q[part.item, q_order, head]
            key, value = (x[part.item, k_order, head // group] for x in (k, v))
            kept = part.kept()[own].repeat_interleave(128, 0)[: len(query)]
            scores = (query @ key.T * scale).masked_fill(~kept.repeat_interleave(128, 1)[:, :length], -math.inf)
            if not k_blocks:
                out[part.item, q_order, head] = scores.softmax(1) @ value
                continue
            video = q[part.item, leading : leading + q_blocks * 128, head]
            runs = (x[: k_blocks * 128].unflatten(0, (-1, 64)) for x in (key, value))
            far_key, far_value, log_weight, correction = summaries_of(video, *runs, scale, part.tiles is not None)
            is_exact = kept[:, :k_blocks].repeat_interleave(2, 1)
            far = (query @ far_key.T * scale + log_weight).masked_fill(is_exact, -math.inf)
            near, far = torch.cat([scores, far], 1).softmax(1).split([length, len(far_key)], 1)
            out[part.item, q_order, head] = near @ value + far @ far_value + far.sum(1)[:, None] * correction(query)
    return out


def gradients(attend, tensors, dtype=None, rows=None):
    """The output, and the gradients of a fixed random mix of its first `rows`."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
    out = attend(*leaves)
    mix = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE, tensors[0].dtype)
    return out.detach(), *torch.autograd.grad(out[:, :rows], leaves, mix[:, :rows].to(out.dtype))


def attention(subject, density=0.3, **options):
    return functools.partial(adaptive_attention, density=density, backend=subject.name, **options)


def check(subject, q, k, v, density=0.3, leading=0, trailing=0, kv_lengths=None, scale=0.2, view=torch.clone):
    q, k, v = map(view, (q + 0.5, k, v + 0.5 * k))  # the mean query and the slope then count
    rule = AdaptiveRule(density, leading, trailing)
    parts = list(arrange(q, k, v, kv_lengths, rule, scale, BACKENDS[subject.name]))
    attend = attention(subject, density, leading=leading, trailing=trailing, kv_lengths=kv_lengths, scale=scale)
    got = gradients(attend, (q, k, v))
    wanted = gradients(functools.partial(through, parts, leading, scale), (q, k, v), torch.float64)
    # Whatever the inputs' dtype, the kernels fit the slope with weights in float16.
    tolerance = 1e-4 if subject == Subject("triton", torch.float32) else 2 * TOLERANCES.get(subject.dtype, 1e-12)
    for name, own, want in zip(["out", *"qkv"], got, wanted, strict=True):
        assert (own.shape, own.dtype, own.is_contiguous()) == (want.shape, subject.dtype, True)
        assert (own - want).norm() <= tolerance * want.norm(), name
    return got


@pytest.mark.parametrize(("tokens", "kv_tokens"), [(100, 100), (385, 385), (2200, 2200), (300, 700), (520, 260)])
def test_any_length(ours, tokens, kv_tokens):
    check(ours, *ours.inputs(tokens, 1, DIM, kv_tokens=kv_tokens), leading=3)


@pytest.mark.gpu
def test_more_runs_than_the_kernels_fit_the_slope_on(ours):
    check(ours, *ours.inputs(130, 1, DIM, kv_tokens=17000), density=0.05)


def test_grouped_heads_in_several_groups_with_text_and_padding(ours, monkeypatch):
    monkeypatch.setattr("radial_attn.masks.adaptive.gradients._FEWEST_TOKENS", 1)
    inputs = ours.inputs(560, heads=6, kv_heads=2, dim=20, batch=2)
    check(ours, *inputs, leading=7, trailing=40, kv_lengths=lengths(530, 400))


@pytest.mark.parametrize(
    "subject", [KERNELS, pytest.param(Subject("triton", torch.float16), marks=pytest.mark.slow)], ids=["wide", "half"]
)
def test_the_kernels_with_grouped_heads_text_and_padding(subject, monkeypatch):
    for name, pieces in (("_SUMMARY_PIECES", 2), ("_SLOPE_PIECES", 3)):  # a program then sums several tiles
        monkeypatch.setattr(f"radial_attn.kernels.portable.summary_backward.{name}", pieces)
    heads = 2 if subject is KERNELS else 1
    q, k, v = subject.inputs(430, heads, kv_heads=1, dim=20)
    # This query is left out of the moments. Were it to see one key alone, its rounding would outweigh all other errors.
    q[:, 50, :, 0], k[..., 0] = 100, 0.05 * k[..., 0]
    check(subject, q, k, v, leading=7, trailing=20, kv_lengths=lengths(300 if subject is KERNELS else 420))


@pytest.mark.parametrize(("length", "density"), [(420, 0.3), (300, 0.3), (100, 0.3), (0, 0.3), (420, 1.0)])
def test_padding_gets_no_gradient_and_gives_none_whatever_it_holds(ours, length, density):
    inputs, attend = ours.inputs(440, 1, DIM), attention(ours, density, trailing=40, kv_lengths=lengths(length))
    check(ours, *inputs, density, trailing=40, kv_lengths=lengths(length))
    wanted = gradients(attend, inputs, rows=length)[1:]
    for x in inputs:
        x[:, length:] = math.nan
    for got, want in zip(gradients(attend, inputs, rows=length)[1:], wanted, strict=True):
        assert torch.equal(got, want) and not got[:, length:].any()


@pytest.mark.parametrize("view", ["heads first", "fused", "unaligned"])
def test_any_strides(ours, view):
    check(ours, *ours.inputs(400, 2, DIM), view=VIEWS[view])


def test_a_key_that_is_only_summarised_gets_a_gradient(ours):
    inputs = ours.inputs(128, 1, DIM, kv_tokens=512)  # one row, which keeps one block of four
    assert all(grad.any(3).all() for grad in gradients(attention(ours, 0.25), inputs)[2:])


@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
@pytest.mark.parametrize("factor", [0, 1], ids=["zeros", "equal"])
def test_constant_inputs_have_finite_gradients(ours, which, factor):
    inputs = ours.inputs(400, 1, DIM)
    inputs[which] = inputs[which][:, :1].expand_as(inputs[which]) * factor
    assert all(grad.abs().max() < 100 for grad in gradients(attention(ours), inputs))


def test_finite_differences():
    inputs = [x.requires_grad_() for x in PLAIN.inputs(390, 1, 32)]
    assert torch.autograd.gradcheck(attention(PLAIN), inputs, eps=1e-7, fast_mode=True)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_output_is_that_of_inference_and_checkpointing_changes_no_bit(ours, is_reentrant):
    inputs = [x.requires_grad_() for x in ours.inputs(5000 if ON_GPU else 400, 2, DIM)]
    wanted = torch.autograd.grad(attention(ours)(*inputs).square().sum(), inputs)
    out = checkpoint(attention(ours), *inputs, use_reentrant=is_reentrant)
    out.square().sum().backward()
    assert all(torch.equal(x.grad, want) for x, want in zip(inputs, wanted, strict=True))
    with torch.no_grad():
        assert torch.equal(attention(ours)(*inputs), out)


def test_it_compiles_into_one_graph_and_counts_its_flops():
    inputs, attend = PLAIN.inputs(512, 1, DIM), attention(PLAIN, 0.25)
    compiled = torch.compile(lambda *tensors: attend(*tensors) * 1, fullgraph=True, backend="aot_eager")
    with FlopCounterMode(display=False) as counter:
        wanted = gradients(attend, inputs)
    assert counter.get_total_flops() == 14 * inputs[0].numel() * 128
    assert all(map(torch.equal, gradients(compiled, inputs), wanted))


def test_a_tolerance_and_an_8_bit_backend_are_refused_before_the_forward_pass():
    inputs = [x.requires_grad_() for x in PLAIN.inputs(300)]
    with pytest.raises(InputError, match="a tolerance has no gradients; give a density"):
        adaptive_attention(*inputs, tolerance=0.03)
    with pytest.raises(BackendError, match="'int8' cannot run: it has no gradients"):
        adaptive_attention(*inputs, backend="int8")


@pytest.mark.gpu
def test_no_host_sync_bounded_memory_and_the_same_bits(ours):
    if not BACKENDS[ours.name].gpu_kernels:
        pytest.skip("plain torch reads the mask on the host")
    inputs = [x.requires_grad_() for x in ours.inputs(70000, heads=16, dim=128)]
    attend, out_grad = attention(ours, 0.1, trailing=200, kv_lengths=lengths(69900)), torch.randn_like(inputs[0])
    first = torch.autograd.grad(attend(*inputs), inputs, out_grad)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = torch.autograd.grad(attend(*inputs), inputs, out_grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before - 4 * out_grad.nbytes < 6 * out_grad.nbytes
    assert all(map(torch.equal, first, second))

"""The subjects and inputs of the contract suite."""

import math
from dataclasses import dataclass

import pytest
import torch

from radial_attn import BackendError, BlockLayout, sparse_attention
from radial_attn.backends import BACKENDS, Feature, Problem
from radial_attn.backends.machine import arch_of, why_not_ampere, why_triton_is_too_old
from radial_attn.backends.portable import Portable
from radial_attn.kernels.configs import GLUON_BUILD, GLUON_INT8_BUILDS
from tests import oracle

INTERPRETER_NOISE = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Conversion of an array")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

# Kernels that no backend's name reaches here: what `int8` runs on GPUs other than Hopper, and the Gluon build.
HIDDEN = "portable-int8", "portable-gluon", "portable-gluon-int8"
BUDGETS = {"portable-int8": 0.025, "portable-gluon-int8": 0.025, "sage": 0.05}
BUDGETS["int8"] = BUDGETS["sage" if arch_of(DEVICE) == 90 else "portable-int8"]  # on Hopper, V is fp8
TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}
# These go through the code that `triton` in float16 does, but for their loads and products.
SLOW_IN_THE_INTERPRETER = ("int8", torch.float16), ("triton", torch.float32)


@dataclass
class Subject:
    name: str
    dtype: torch.dtype

    def inputs(self, tokens, heads=2, dim=64, batch=1, kv_heads=None, kv_tokens=None):
        generator = torch.Generator().manual_seed(tokens)
        kv = batch, kv_tokens or tokens, kv_heads or heads, dim
        shapes = (batch, tokens, heads, dim), kv, kv
        return [torch.randn(shape, generator=generator).to(DEVICE, self.dtype) for shape in shapes]

    def run(self, q, k, v, layout, **options):
        problem = Problem.of(q, layout).needing(Feature.LSE, options.get("return_lse", False))
        if reason := BACKENDS[self.name].why_not(problem):
            with pytest.raises(BackendError, match="cannot run"):
                sparse_attention(q, k, v, layout, backend=self.name, **options)
            assert self.name in ("flashinfer", "sage") or layout.q_block % 64, reason
            pytest.skip(f"refused: {reason}")
        return sparse_attention(q, k, v, layout, backend=self.name, **options)

    def check(self, q, k, v, layout, **options):
        out = self.run(q, k, v, layout, **options)
        expected = oracle.attention(q, k, v, layout, **options)[0]
        assert (out.shape, out.dtype, out.device, out.is_contiguous()) == (q.shape, q.dtype, q.device, True)
        if self.name in BUDGETS:
            assert (out - expected).norm() <= BUDGETS[self.name] * expected.norm()
        else:
            plain = oracle.attention(q, k, v, layout, **options, dtype=self.dtype)[0].nan_to_num(0, 0, 0)
            assert (out - expected).norm() <= 2 * (plain - expected).norm() + 1e-6 * expected.norm()
            assert (out - expected).abs().max() <= 3 * (plain - expected).abs().max() + 1e-6 * expected.abs().max()
        return out


def assert_close(subject, got, want):
    assert got.shape == want.shape
    assert (got - want).norm() <= BUDGETS.get(subject.name, TOLERANCES[subject.dtype]) * want.norm()


def having(feature):
    """The names of the backends that declare a feature."""
    return [name for name, backend in BACKENDS.items() if feature in backend.features]


def subjects(*names, float32=("reference",)):
    cases = [(name, dtype) for name in names for dtype in (torch.bfloat16, torch.float16)]
    cases += [(name, torch.float32) for name in float32 if name in names]
    return [
        pytest.param(
            Subject(name, dtype),
            id=f"{name}-{str(dtype).removeprefix('torch.')}",
            marks=[pytest.mark.slow] if DEVICE.type == "cpu" and (name, dtype) in SLOW_IN_THE_INTERPRETER else [],
        )
        for name, dtype in cases
    ]


def gluon_build(q, tiles, int8, arch):
    if not GLUON_BUILD.takes(q.shape[3], (tiles.height, tiles.width)):
        pytest.skip("the Gluon build is never chosen for this size")
    return GLUON_INT8_BUILDS[q.dtype == torch.float16] if int8 else GLUON_BUILD  # each dtype tries one of the two


def available(request, monkeypatch):
    subject = request.param
    if subject.name == "portable-int8" and BACKENDS["hopper"].why_not(Problem(DEVICE, subject.dtype, 64)):
        pytest.skip("the int8 cases run this kernel here")
    if "gluon" in subject.name:
        if reason := why_not_ampere(DEVICE) or why_triton_is_too_old((3, 6)):
            pytest.skip(reason)
        monkeypatch.setattr("radial_attn.backends.portable.build_for", gluon_build)
    if subject.name in HIDDEN:
        backend = Portable(int8=subject.name.endswith("int8"))
        backend.name = subject.name
        monkeypatch.setitem(BACKENDS, subject.name, backend)
    if reason := BACKENDS[subject.name].why_not(Problem(DEVICE, subject.dtype, 64)):
        pytest.skip(reason)
    return subject


def scattered(tokens, block=128, heads=None, kv_tokens=None, seed=0):
    """About half the blocks, at random, and at least one in each row."""
    q_block, kv_block = block if isinstance(block, tuple) else (block, block)
    rows, columns = math.ceil(tokens / q_block), math.ceil((kv_tokens or tokens) / kv_block)
    draw = torch.rand(heads or 1, rows, columns, generator=torch.Generator().manual_seed(seed))
    mask = (draw < 0.45) | (draw == draw.amin(-1, keepdim=True))
    return BlockLayout.from_dense(mask if heads else mask[0], tokens, block, kv_tokens=kv_tokens)


def lengths(*values):
    return torch.tensor(values, device=DEVICE)


VIEWS = {
    "heads first": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "fused": lambda t: torch.cat([t, t, t], 2).chunk(3, 2)[1],
    "every other token": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "expanded batch": lambda t: t[:1].expand_as(t),
    "unaligned": lambda t: torch.cat([t[..., :1], t], 3)[..., 1:],
    "channels first": lambda t: t.mT.contiguous().mT,
}

"""Every backend is as right on numbers near or past the ends of float16's range as on ordinary ones."""

import pytest
import torch

from radial_attn import BlockLayout, adaptive_attention, sparse_attention
from radial_attn.backends import BACKENDS, Feature
from tests import oracle
from tests.contract import HIDDEN, INTERPRETER_NOISE, assert_close, available, having, scattered, subjects

pytestmark = INTERPRETER_NOISE

# The second is what `sage` gives to SageAttention. Triton's interpreter has no bfloat16, so float32 stands in for it.
LAYOUTS = {"sparse": BlockLayout.from_dense(torch.tensor([[1, 1], [1, 0]]).bool(), 200), "full": BlockLayout.full(128)}
FLOAT32 = ("triton",) if not torch.cuda.is_available() else ()


@pytest.fixture(params=subjects(*BACKENDS, *HIDDEN, float32=FLOAT32))
def backend(request, monkeypatch):
    return available(request, monkeypatch)


@pytest.fixture(params=subjects(*having(Feature.FAR_FIELD), "portable-int8"))
def summarising(request, monkeypatch):
    if request.param.name != "reference" and not torch.cuda.is_available():
        pytest.skip("takes too long in Triton's interpreter")
    return available(request, monkeypatch)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_huge_and_tiny_values(backend, layout):
    """The values share a sign and the weights are nearly equal, so a sum of them in float16 overflows too."""
    q, k, v = backend.inputs(layout.tokens, heads=2, kv_heads=1)
    sizes = (2.0**13, 1, 2.0**-10, 65504) if backend.dtype == torch.float16 else (2.0**20, 1, 2.0**-40, 2.0**60)
    units = torch.tensor(sizes, device=v.device).repeat_interleave(16)
    q, v = q / 8, (v.abs().clamp(max=1) * units).to(v.dtype)
    v[..., -1] = sizes[-1]
    out = backend.run(q, k, v, layout)
    assert_close(backend, out.double() / units, oracle.attention(q, k, v, layout)[0] / units)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_huge_queries_and_keys_under_a_tiny_scale(backend, layout):
    q, k, v = backend.inputs(layout.tokens, heads=1)
    k[..., 0], k[:, 0, :, 0] = -1, 3.9  # in float16, this key less the mean is out of range
    unit = 2.0 ** (14 if backend.dtype == torch.float16 else 20)
    q, k, scale = q.clamp(-3.9, 3.9) * unit, k.clamp(-3.9, 3.9) * unit, 0.125 / unit**2
    assert_close(backend, backend.run(q, k, v, layout, scale=scale), oracle.attention(q, k, v, layout, scale=scale)[0])


def test_huge_keys_against_tiny_queries(backend):
    q, k, v = backend.inputs(200, heads=1)
    unit = 2.0 ** (10 if backend.dtype == torch.float16 else 24)
    q, k, layout = q / unit, k * unit, LAYOUTS["sparse"]
    assert_close(backend, backend.run(q, k, v, layout), oracle.attention(q, k, v, layout)[0])


@pytest.mark.parametrize("adaptive", [False, True], ids=["far field", "adaptive"])
def test_summaries_of_huge_keys_and_values(summarising, adaptive):
    def attend(q, k, v, scale):
        if adaptive:
            return adaptive_attention(q, k, v, density=0.5, scale=scale, backend=summarising.name)
        return sparse_attention(q, k, v, scattered(256), scale=scale, backend=summarising.name, far_field=True)

    q, k, v = summarising.inputs(512 if adaptive else 256, heads=1)
    unit = 2.0 ** (13 if summarising.dtype == torch.float16 else 20)
    assert_close(
        summarising, attend(q, k * unit, v * unit, 0.125 / unit).double() / unit, attend(q, k, v, 0.125).double()
    )

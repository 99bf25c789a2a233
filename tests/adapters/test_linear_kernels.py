"""Our kernels for 8-bit linear layers, against plain torch. On a CPU, Triton's interpreter runs the rounding."""

import os

import pytest
import torch
import torch.nn.functional as F

from radial_attn.adapters.linears import products
from radial_attn.adapters.linears.formats import Packed, to_fp8
from radial_attn.backends.machine import arch_of
from tests.adapters.oracle import distance

pytest.importorskip("triton", "3.6")
comfy_kitchen = pytest.importorskip("comfy_kitchen")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of NumPy, where a kernel relies on infinity
interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
places = pytest.mark.parametrize(
    ("device", "dtype"),
    [pytest.param("cpu", torch.half, marks=interpreted), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)],
)


def tokens(count, width, device, dtype):
    """Rows of very different sizes, the first of them zeros."""
    torch.manual_seed(0)
    sizes = torch.logspace(-2, 2, count).index_fill(0, torch.tensor(0), 0)
    return (torch.randn(count, width) * sizes[:, None]).to(device, dtype)


def activated(inputs, gelu):
    return F.gelu(inputs.float(), approximate="tanh").to(inputs.dtype) if gelu else inputs


@places
@pytest.mark.parametrize(
    ("width", "group", "gelu"),
    [(768, 256, False), (5120, 256, False), (8448, 256, True), (320, 64, True), (48, 16, False), (80, 0, False)],
)
def test_int8_is_rotated_as_a_weight_is_and_rounded_to_the_nearest(device, dtype, width, group, gelu):
    from radial_attn.kernels.portable.rounding import round_to_int8

    inputs = tokens(23 if width < 1000 else 4, width, device, dtype)
    inputs[-1, -1] = torch.nan
    values, scales = round_to_int8(inputs, group, gelu)
    found, want = Packed("int8", values, scales, group=group).unpacked(torch.float32), activated(inputs, gelu)
    assert ((found - want).square().mean(1).sqrt() <= 0.35 * scales[:, 0])[:-1].all()
    assert (values[1:-1].abs().amax(1) == 127).all() and not scales[-1].isfinite()


@places
@pytest.mark.parametrize(("by_row", "gelu"), [(True, False), (True, True), (False, False)])
def test_fp8_is_rounded_as_in_torch(device, dtype, by_row, gelu):
    from radial_attn.kernels.portable.rounding import round_to_fp8

    inputs = tokens(7, 320, device, dtype)
    values, scales = round_to_fp8(inputs, gelu, None if by_row else inputs.abs().max())
    want, want_scales = to_fp8(activated(inputs, gelu), by_row)
    assert torch.equal(scales, want_scales.expand(7, 1))
    assert device == "cpu" or distance(values.float(), want.float()) < 0.01  # the interpreter's cast is wrong
    assert (values.float() - want.float()).abs().median() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
@pytest.mark.parametrize("shape", [(1, 16, 32), (333, 272, 400), (9001, 1536, 8960), (4100, 5120, 1280)])
def test_hoppers_product_is_exact(shape, dtype):
    if arch_of(torch.device("cuda")) != 90:
        pytest.skip("needs a Hopper GPU")
    from radial_attn.kernels.sm90.linear import int8_product

    count, outputs, width = shape
    a, b = (torch.randint(-127, 128, (rows, width), dtype=torch.int8, device="cuda") for rows in (count, outputs))
    a_scales, b_scales = (torch.rand(rows, 1, device="cuda") / 300 for rows in (count, outputs))
    bias = torch.randn(outputs).to("cuda", dtype)
    want = (a.double() * a_scales) @ (b.double() * b_scales).T + bias
    torch.testing.assert_close(int8_product(a, a_scales, b, b_scales, bias, programs=132), want.to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize(("by_row", "gelu"), [(True, True), (False, True), (False, False)])
@torch.no_grad()
def test_a_layer_gives_the_same_without_our_kernels(monkeypatch, format, by_row, gelu):
    if fault := products.why_not_fast(format, torch.device("cuda"), torch.bfloat16, by_row):
        pytest.skip(fault)
    inputs, weight = tokens(300, 768, "cuda", torch.bfloat16), torch.randn(256, 768, device="cuda")
    packed = products._trial_weight(weight, format, by_row)
    if format == "int8" and not by_row:
        packed = Packed(format, *comfy_kitchen.quantize_int8_tensorwise(weight))
    found = products.product(inputs, packed, None, gelu)
    monkeypatch.setattr(products, "_WIDEST_ROW", 0)
    assert distance(found, products.product(inputs, packed, None, gelu)) < 0.01

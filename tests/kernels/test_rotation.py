"""On Hopper the queries are rotated by a matrix, and the keys by a fast transform. The two must agree."""

import pytest
import torch

from tests.contract import INTERPRETER_NOISE, Subject, available

pytestmark = INTERPRETER_NOISE


@pytest.fixture(params=[Subject("int8", torch.float16)], ids=["int8"])
def int8(request, monkeypatch):
    return available(request, monkeypatch)


@pytest.mark.parametrize("dim", [64, 128])
def test_the_matrix_is_the_rotation_of_the_keys(int8, dim):
    from radial_attn.kernels.common.int8_products import operand_key
    from radial_attn.kernels.common.quantize import quantize_keys, rotation_matrix

    k = int8.inputs(128, heads=1, dim=dim)[1]
    keys, scale, mean = quantize_keys(k, None, 128, dim)
    matrix = rotation_matrix(k, dim)[0, :, 0, operand_key.fn(torch.arange(dim))]
    rotated = (k - mean) @ matrix.float() * dim**-0.5
    assert (keys * scale - rotated).abs().max() <= 0.51 * scale.item()

import pytest
import torch

from radial_attn.adapters.fp8 import check_fp8, quantize_linears
from radial_attn.errors import InputError
from tests import tiny

torchao = pytest.importorskip("torchao.quantization")


def quantized(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, torchao.Float8Tensor)}


def test_the_blocks_linears_alone_are_quantised_and_zeros_give_no_nan(device, fp8_anywhere):
    model = tiny.wan_transformer().to(device, torch.bfloat16).requires_grad_(False)
    model.blocks[0].attn1.to_k.weight[3] = 0
    for weight in model.condition_embedder.text_embedder.parameters():
        weight.zero_()
    latents, text = torch.randn(1, 16, 2, 4, 4).to(device, torch.bfloat16), torch.zeros(1, 4, tiny.WIDTH)
    inputs = latents, torch.tensor([500], device=device), text.to(latents)
    want, tuning = model(*inputs).sample.float(), torch._inductor.config.coordinate_descent_tuning
    quantize_linears(model)
    assert len(quantized(model)) == 2 * 10 - 1 and all(name.startswith("blocks.") for name in quantized(model))
    assert 0 < (model(*inputs).sample - want).norm() / want.norm() < 0.05
    assert torch._inductor.config.coordinate_descent_tuning == tuning


def test_what_cannot_run_in_fp8_is_refused():
    with pytest.raises(InputError, match=r"sm89 .* not 'cpu'"):
        check_fp8(torch.device("cpu"))
    with pytest.raises(InputError, match="need bfloat16 weights"):
        quantize_linears(tiny.wan_transformer())

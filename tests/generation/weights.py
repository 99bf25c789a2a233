"""Weights that can be told apart, and checks that they were loaded."""

from functools import partial

import torch

from radial_attn.adapters.linears.layer import QuantizedLinear
from tests.single_files import write_safetensors

SCALED = partial(write_safetensors, fp8=torch.float8_e4m3fn, scale="scale_weight", rename=str)
TOKENIZER = {"spiece_model": torch.ones(9, dtype=torch.uint8)}


def stored_once(model):
    return {name: t for name, t in model.state_dict().items() if name != "encoder.embed_tokens.weight"}


def assert_weights(model, want, atol=0.0):
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            model.set_submodule(name, layer.unpacked(model.dtype))
    torch.testing.assert_close(stored_once(model), want, atol=atol, rtol=0)
    if "shared.weight" in want:
        assert torch.equal(model.encoder.embed_tokens.weight, model.shared.weight)


def distinct(model):
    """Norms start as ones, and would then pass for each other."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.state_dict().values():
        weight.copy_(torch.randn(weight.shape, generator=generator) / 5)
    return model.float()

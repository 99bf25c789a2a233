"""Weights reach the GPU through pinned memory, in pieces."""

import pytest
import torch

from radial_attn.adapters import upload


@pytest.mark.gpu
def test_large_weights_arrive_whole_and_stay_tied(monkeypatch):
    monkeypatch.setattr(upload, "_PIECE_BYTES", 300_000)
    model = torch.nn.Sequential(*(torch.nn.Linear(1000, 700, dtype=torch.bfloat16) for _ in range(3)))
    model[1].weight = model[0].weight
    want = {name: value.clone() for name, value in model.state_dict().items()}
    upload.upload_weights(model, torch.device("cuda"))
    assert model[1].weight is model[0].weight and all(layer.weight.is_cuda and layer.bias.is_cpu for layer in model)
    torch.testing.assert_close(model.cpu().state_dict(), want, rtol=0, atol=0)

"""Wan's decoder gives the same video with fewer passes."""

import pytest
import torch

from radial_attn.adapters.diffusers.own_forward import runs_class_forward
from radial_attn.generation.run.wan_decoder import streamline
from tests import tiny


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("build", [tiny.wan, tiny.wan_ti2v])
@torch.no_grad()
def test_it_replaces_every_layer_that_it_knows_and_keeps_the_video(build, tiled):
    vae, generator = build().vae.double(), torch.Generator().manual_seed(0)
    names = "WanCausalConv3d", "WanRMS_norm", "WanUpsample"
    layers = [layer for layer in vae.decoder.modules() if type(layer).__name__ in names]
    for layer in layers:
        if hasattr(layer, "gamma"):
            layer.gamma.uniform_(0.5, 1.5, generator=generator)
    if tiled:
        vae.enable_tiling(32, 32, 16, 16)
    latents = torch.randn(2, vae.config.z_dim, 3, 2, 5, generator=generator, dtype=torch.float64)
    want = vae.decode(latents).sample
    streamline(vae.decoder)
    assert layers and not any(map(runs_class_forward, layers))
    torch.testing.assert_close(vae.decode(latents).sample, want, atol=1e-5, rtol=0)  # diffusers upsamples in float32


def test_code_that_it_does_not_know_is_left_alone(monkeypatch):
    decoder = tiny.wan().vae.decoder
    monkeypatch.setattr(type(decoder.norm_out), "forward", torch.nn.Identity.forward)
    streamline(decoder)
    assert runs_class_forward(decoder.norm_out) and not runs_class_forward(decoder.conv_out)

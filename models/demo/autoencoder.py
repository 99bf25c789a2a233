"""The VAE. Its encoder is set to take thumbnails, and its decoder learns to draw full frames from them."""

import time
from dataclasses import replace
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d
from optimiser import Optimiser
from scenes import FRAME_STRIDE, GROUND, LATENT_STD, PIXEL_STRIDE, Scenes
from torch import Tensor, nn

_CROP, _FRAMES, _BATCH = 64, 9, 4


def build() -> AutoencoderKLWan:
    vae = AutoencoderKLWan(
        base_dim=4,
        decoder_base_dim=32,
        z_dim=3,
        dim_mult=[1, 1, 1],
        num_res_blocks=0,
        temperal_downsample=[True, True],
        patch_size=2,
        in_channels=12,
        out_channels=12,
        latents_mean=list(GROUND),
        latents_std=[LATENT_STD] * 3,
    )
    with torch.no_grad():
        _set_encoder(vae)
        for weight in vae.decoder.mid_block.attentions.parameters():  # it could learn nothing from crops
            weight.zero_().requires_grad_(False)
    return vae


def _set_encoder(vae: AutoencoderKLWan) -> None:
    """Three channels carry the colour. The fourth is a large constant, so the last norm and SiLU are linear."""
    encoder, same = vae.encoder, torch.eye(4)
    for weight in (*encoder.parameters(), *vae.quant_conv.parameters()):
        weight.zero_().requires_grad_(False)
    encoder.conv_in.weight[:3, :, -1, 1, 1] = torch.eye(3).repeat_interleave(4, 1) / 4
    encoder.conv_in.bias[3] = 128
    for block in encoder.down_blocks:
        block.resample[1].weight[:, :, :2, :2] = same[..., None, None] / 4
        block.time_conv.weight[:, :, -1, 0, 0] = same
    encoder.norm_out.gamma.fill_(1 / 8)
    encoder.conv_out.weight[:3, :3, -1, 1, 1] = 1024 * torch.eye(3)
    vae.quant_conv.weight[:3, :3, 0, 0, 0] = torch.eye(3)
    vae.quant_conv.bias[3:] = -30  # no variance


def _crops() -> tuple[Tensor, Tensor]:
    """Noisy latents of crops that a shape's edge is likely to cross, and their pixels."""
    scenes, frames = Scenes.random(_BATCH), torch.arange(_FRAMES)
    place = _CROP / 2 + 110 * (torch.rand(_BATCH, 2) - 0.5)
    video = replace(scenes, centre=scenes.centre - scenes.position(frames)[:, 4] + place).draw(frames, _CROP)
    latents = nn.functional.avg_pool3d(video[:, :, ::FRAME_STRIDE], (1, PIXEL_STRIDE, PIXEL_STRIDE))
    return latents + 0.08 * torch.rand(_BATCH, 1, 1, 1, 1) * torch.randn_like(latents), video


def train(folder: Path, deadline: float) -> None:
    """Train on the CPU until `deadline` on the monotonic clock."""
    vae = build()
    # Only the first convolution looks back in time, so that short crops hold every case and train quickly.
    for name, old in list(vae.decoder.named_modules()):
        if isinstance(old, WanCausalConv3d) and name != "conv_in":
            side = old.kernel_size[1]
            flat = WanCausalConv3d(old.in_channels, old.out_channels, (1, side, side), 1, (0, side // 2, side // 2))
            vae.decoder.set_submodule(name, flat)
    with torch.no_grad():  # start at the ground's colour, clear of the clamp on the output
        vae.decoder.conv_out.weight.mul_(0.05)
        vae.decoder.conv_out.bias.copy_(torch.tensor(GROUND).repeat_interleave(4))
    learning = {name: weight for name, weight in vae.named_parameters() if weight.requires_grad}
    hidden = [learning.pop(name) for name in list(learning) if "block" in name and name.endswith("weight")]
    optimiser = Optimiser(hidden, learning.values(), muon_rate=0.02, adam_rate=0.003)

    start, losses = time.monotonic(), []
    while (progress := (time.monotonic() - start) / max(deadline - start, 1)) < 1:
        latents, video = _crops()
        with torch.autocast("cpu", torch.bfloat16):
            drawn = vae.decode(latents).sample
        loss = nn.functional.smooth_l1_loss(drawn.float(), video, beta=0.05)
        optimiser.step(loss, progress)
        losses.append(loss.item())
        if len(losses) == 100:
            print(f"{progress:4.0%}  step {optimiser.steps}  loss {sum(losses) / 100:.5f}", flush=True)
            losses = []

    whole = build()
    with torch.no_grad():
        for target, trained in zip(whole.parameters(), vae.parameters(), strict=True):
            (target.zero_()[:, :, -1:] if target.shape != trained.shape else target).copy_(trained)
    whole.save_pretrained(folder)

"""The transformer, and its training by flow matching with dense attention."""

import time
from pathlib import Path
from typing import Any

import torch
import words
from diffusers import WanTransformer3DModel
from optimiser import Optimiser
from scenes import FRAME_STRIDE, FRAMES, GROUND, LATENT_STD, Scenes
from torch import Tensor

# (share of the run at which the stage ends, latent frames, clips in a batch)
STAGES = ((0.2, 3, 44), (0.45, 11, 12), (1.0, FRAMES // FRAME_STRIDE + 1, 5))


def build() -> WanTransformer3DModel:
    model = WanTransformer3DModel(
        num_layers=6,
        num_attention_heads=2,
        attention_head_dim=64,
        ffn_dim=512,
        in_channels=3,
        out_channels=3,
        text_dim=words.WIDTH,
        freq_dim=32,
    )
    with torch.no_grad():
        model.proj_out.weight.zero_()
        model.patch_embedding.bias.normal_()  # a large constant keeps the layer norms nearly linear in the input
        model.condition_embedder.time_embedder.linear_1.weight.view(-1, 2, 16)[..., :7] = 0  # the fast sinusoids
        model.condition_embedder.time_proj.weight.mul_(0.1)
        for block in model.blocks:
            block.scale_shift_table[0, 2::3] += 1  # the gates
            _start_local(block.attn1)
            for weight in (block.attn1.to_out[0].weight, block.attn2.to_out[0].weight, block.ffn.net[2].weight):
                weight.mul_(0.3)
            block.attn2.set_processor(_one_key)
            for norm in (block.attn1.norm_q, block.attn1.norm_k):  # torch fuses it only when the dtypes match
                norm.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    return model


def _start_local(attention: Any) -> None:
    """Point each head at a neighbourhood of its own, through the rotary phases, as a convolution would start."""
    query, key = (layer.bias.zero_().view(-1, 32, 2) for layer in (attention.to_q, attention.to_k))
    for first, pairs in ((0, 12), (12, 10), (22, 10)):  # time, height and width
        speeds = 10000 ** (-torch.arange(4) / pairs)
        angle = speeds * 1.2 * torch.randn(len(query), 1)
        size = torch.tensor([1.2, 2, 2, 1.5]).repeat(len(query), 1)
        size[1:, 0] = 0  # later heads are wider
        query[:, first : first + 4] = size[..., None] * torch.stack([angle.cos(), angle.sin()], -1)
        key[:, first : first + 4, 0] = size
    attention.norm_q.weight.fill_(2)
    attention.norm_k.weight.fill_(2)


def _one_key(attention: Any, hidden: Tensor, text: Tensor, *_: Any) -> Tensor:
    """Cross-attention where every key is the same, as the text encoder makes them."""
    return attention.to_out[0](attention.to_v(text))


def flow_loss(model: WanTransformer3DModel, frames: int, clips: int, ground: Tensor) -> Tensor:
    scenes = Scenes.random(clips, ground.device)
    clean = (scenes.thumbnails(frames) - ground) / LATENT_STD
    # Evenly spread quantiles, mostly of high noise: that is where a shape's place is settled.
    quantile = (torch.arange(clips) + torch.rand(clips)) / clips
    sigma = 0.2 + 0.8 * torch.sigmoid(1.5 + 1.4 * torch.special.ndtri(quantile.clamp(1e-4, 1 - 1e-4)))
    sigma, noise = sigma.to(ground.device, non_blocking=True), torch.randn_like(clean)
    with torch.autocast(ground.device.type, torch.bfloat16):
        noisy = clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1))
        velocity = model(noisy, 1000 * sigma, words.embed(scenes, dropped=0.08), return_dict=False)[0]
    return (velocity.float() - (noise - clean)).square().mean()


def train(folder: Path, deadline: float, device: torch.device) -> None:
    """Train until `deadline` on the monotonic clock. The folder is written after each stage."""
    model = build().to(device)
    ground = torch.tensor(GROUND, device=device).view(3, 1, 1, 1)
    flow_loss(model, 1, 1, ground).backward()  # shows which weights are in use
    used = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
    hidden = [used.pop(name) for name in list(used) if name.startswith("blocks") and used[name].dim() == 2]
    optimiser = Optimiser(hidden, used.values(), muon_rate=0.015, adam_rate=0.004)
    model.zero_grad()

    start, losses = time.monotonic(), []
    for end, frames, clips in STAGES:
        while (progress := (time.monotonic() - start) / max(deadline - start, 1)) < end:
            loss = flow_loss(model, frames, clips, ground)
            optimiser.step(loss, progress)
            losses.append(loss.detach())
            if len(losses) == 100:
                mean, losses = torch.stack(losses).mean().item(), []
                print(f"{progress:4.0%}  step {optimiser.steps}  {frames} frames  loss {mean:.5f}", flush=True)
        model.save_pretrained(folder)
    print(f"{optimiser.steps} steps in {time.monotonic() - start:.0f} s")

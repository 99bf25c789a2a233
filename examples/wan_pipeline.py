"""Add sparse attention to a diffusers script: one call, before the pipeline runs."""

from typing import Any

import torch
from diffusers import AutoencoderKLWan, WanPipeline
from diffusers.utils import export_to_video

import radial_attn


def main(model: str = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", device: str = "cuda", **size: Any) -> None:
    vae = AutoencoderKLWan.from_pretrained(model, subfolder="vae")  # stays in float32
    pipe = WanPipeline.from_pretrained(model, vae=vae, torch_dtype=torch.bfloat16).to(device)

    handle = radial_attn.apply(pipe)  # quality="balanced"; pattern="radial" gives the published mask

    frames = pipe(prompt="A fox trots through fresh snow at sunrise", **size).frames[0]
    export_to_video(frames, "fox.mp4", fps=16)
    print(handle.report())


if __name__ == "__main__":
    main()

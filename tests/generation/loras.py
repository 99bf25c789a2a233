"""Writing a LoRA for a tiny model."""

from pathlib import Path

import torch
from safetensors.torch import save_file

LAYER = "blocks.0.attn1.to_v"


def write_lora(path, layer=LAYER, width=32):
    generator = torch.Generator().manual_seed(0)
    down, up = torch.randn(2, width, generator=generator), torch.randn(width, 2, generator=generator)
    Path(path).parent.mkdir(exist_ok=True)
    save_file({f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": up}, path)

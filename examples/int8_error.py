"""Measure the int8 backend's error on real activations: python examples/int8_error.py VIDEO

Q, K and V come from facebook/dinov2-small, run on each frame alone, and are then attended across all the frames. It is
an image model, so this shows what real outliers do to the quantisation, and says nothing about video quality.
"""

import argparse
import itertools
from collections.abc import Iterable

import imageio.v3 as iio
import numpy as np
import torch
from transformers import AutoModel

import radial_attn

FRAMES, SIDE, LAYERS = 17, 448, (1, 5, 9)
MEAN, SPREAD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # ImageNet's


@torch.no_grad()
def activations(frames: Iterable[np.ndarray], model_id: str, device: str) -> dict[int, list[torch.Tensor]]:
    """For each layer, Q, K and V as `[1, tokens, heads, head_dim]`. The class token stays in: it is an outlier."""
    model = AutoModel.from_pretrained(model_id, dtype=torch.float32).to(device)
    pixels = (torch.from_numpy(np.stack(list(itertools.islice(frames, FRAMES)))) / 255 - MEAN) / SPREAD
    pixels = torch.nn.functional.interpolate(pixels.permute(0, 3, 1, 2), (SIDE, SIDE), mode="bilinear", antialias=True)
    states = model(pixels.to(device), output_hidden_states=True).hidden_states
    found = {}
    for number in LAYERS:
        layer = model.encoder.layer[number]
        projections = [module for module in layer.attention.modules() if isinstance(module, torch.nn.Linear)][:3]
        shape = 1, -1, model.config.num_attention_heads, model.config.hidden_size // model.config.num_attention_heads
        found[number] = [project(layer.norm1(states[number])).view(shape).bfloat16() for project in projections]
    return found


def report(frames: Iterable[np.ndarray], model_id: str = "facebook/dinov2-small") -> None:
    for number, (q, k, v) in activations(frames, model_id, "cuda").items():
        per_frame = (SIDE // 14) ** 2 + 1
        layout = radial_attn.radial_layout(q.shape[1] // per_frame, per_frame)
        exact = radial_attn.sparse_attention(q.float(), k.float(), v.float(), layout)
        error = (radial_attn.sparse_attention(q, k, v, layout, backend="int8") - exact).norm() / exact.norm()
        print(f"layer {number}: relative error {error:.4f}; K's largest value is {k.abs().max() / k.std():.0f} sigma")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    report(iio.imiter(parser.parse_args().video))

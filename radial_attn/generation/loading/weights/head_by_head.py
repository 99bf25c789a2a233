"""MiniMax-H3's joined Q, K and V, which come in two orders under one name.

ComfyUI's files have all of Q, then K, then V. The authors' shards and DiffSynth have the three of one head, then those
of the next.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from radial_attn.generation.loading.weights.weight import Weight

JOINED_LAYER = "attn.qkv_proj"
_FEWEST_HEADS = 8
_LAYERS_SAMPLED, _ROWS_SAMPLED = 8, 8  # of the model, and of each head
_CLEAR_EVIDENCE = 5  # chance passes this F statistic once in a few thousand tries with 3 layers, and far less with 8


def stacked_rows(config: Any) -> Tensor:
    """The rows that make Q, then K, then V out of a tensor that is stored head by head."""
    heads, head_dim = config["num_attention_heads"], config["attention_head_dim"]
    return torch.arange(3 * heads * head_dim).view(heads, 3, head_dim).transpose(0, 1).flatten()


def restacked(weights: Mapping[str, Weight], config: Any) -> dict[str, Weight]:
    """The weights, with the joined layers in ComfyUI's order if they are stored head by head."""
    joined = [name for name in weights if name.endswith(f"{JOINED_LAYER}.weight")]
    if not joined or not _is_head_by_head([weights[name] for name in joined], config):
        return dict(weights)
    return {**weights, **{name: weights[name].take(stacked_rows(config)) for name in joined}}


def _is_head_by_head(layers: list[Weight], config: Any) -> bool:
    """Nothing in a file states the order. But training leaves Q, K and V with sizes of their own.

    In a file that is stored head by head those sizes repeat with a period of three, which nothing brings about in the
    other order. This is an analysis of variance for that period.
    """
    heads, head_dim = config["num_attention_heads"], config["attention_head_dim"]
    if heads < _FEWEST_HEADS or any(layer.shape[0] != 3 * heads * head_dim for layer in layers):
        return False
    rows = torch.arange(3 * heads * head_dim).view(3 * heads, head_dim)[:, :_ROWS_SAMPLED].flatten()
    sampled = [layer.take(rows).unpacked(torch.float32) for layer in layers[:: max(1, len(layers) // _LAYERS_SAMPLED)]]
    sizes = torch.stack([values.view(heads, 3, -1).norm(dim=-1) / values.norm() for values in sampled])
    between, within = heads * sizes.mean(1).var(-1).mean(), sizes.var(1).mean()
    return bool(between > _CLEAR_EVIDENCE * within)

"""MiniMax-H3's fused QKV projection, whose rows come in two orders under the same tensor name.

ComfyUI's files stack all of Q, then K, then V. The original shards and DiffSynth interleave them "head by head".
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
    """Infer the order from the weights' norms, because the file does not state it.

    After training, Q, K and V have different norms. In an interleaved file the norms of successive heads' rows
    therefore repeat with a period of three, and in a stacked file they do not. This is an F-test for that period.
    """
    heads, head_dim = config["num_attention_heads"], config["attention_head_dim"]
    if heads < _FEWEST_HEADS or any(layer.shape[0] != 3 * heads * head_dim for layer in layers):
        return False
    rows = torch.arange(3 * heads * head_dim).view(3 * heads, head_dim)[:, :_ROWS_SAMPLED].flatten()
    sampled = [layer.take(rows).unpacked(torch.float32) for layer in layers[:: max(1, len(layers) // _LAYERS_SAMPLED)]]
    sizes = torch.stack([values.view(heads, 3, -1).norm(dim=-1) / values.norm() for values in sampled])
    between, within = heads * sizes.mean(1).var(-1).mean(), sizes.var(1).mean()
    return bool(between > _CLEAR_EVIDENCE * within)

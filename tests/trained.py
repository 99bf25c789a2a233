"""VSA and SLA in float64, token by token, and tiny checkpoints as their authors save them."""

import math

import torch
from torch import nn


def _kept_pairs(scores, count, query_block, key_block):
    """From the blocks' scores `[batch, heads, rows, columns]`, which pairs of tokens attend."""
    kept = scores.argsort(-1, descending=True).argsort(-1) < count
    return kept[:, :, query_block][..., key_block]


def _attend(q, k, v, pairs=None):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[3])
    scores = scores if pairs is None else scores.masked_fill(~pairs, -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v)


def _means(x, block):
    return torch.stack([x[:, block == number].mean(1) for number in block.unique()], 1)


def vsa(q, k, v, gate, shape, density):
    """Tensors are `[batch, tokens, heads, head_dim]`, and `shape` is the frames, rows and columns."""
    q, k, v, gate = (x.double() for x in (q, k, v, gate))
    cube = (torch.cartesian_prod(*map(torch.arange, shape)) // 4).unique(dim=0, return_inverse=True)[1].to(q.device)
    pooled = [_means(x, cube) for x in (q, k, v)]
    scores = torch.einsum("bqhd,bkhd->bhqk", *pooled[:2])
    pairs = _kept_pairs(scores, math.ceil(density * scores.shape[3] - 1e-9), cube, cube)
    return _attend(q, k, v, pairs) + gate * _attend(*pooled)[:, cube]


def sla(q, k, v, projection, density):
    q, k, v = (x.double() for x in (q, k, v))
    token = torch.arange(q.shape[1], device=q.device)
    scores = torch.einsum("bqhd,bkhd->bhqk", _means(q, token // 128), _means(k - k.mean(1, True), token // 64))
    pairs = _kept_pairs(scores, max(1, int(density * scores.shape[3])), token // 128, token // 64)
    weights = torch.einsum("bqhd,bkhd->bhqk", q.softmax(3), k.softmax(3))
    linear = torch.einsum("bhqk,bkhd->bqhd", weights / (weights.sum(3, True) + 1e-5), v)
    return _attend(q, k, v, pairs) + linear @ projection.weight.double().T + projection.bias.double()


def trained_layers(model, method):
    """For each block of a Wan transformer, the method's layer with seeded weights."""
    width = model.config.attention_head_dim * (model.config.num_attention_heads if method == "vsa" else 1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return [nn.Linear(width, width).requires_grad_(False) for _ in model.blocks]


def _with_layers(state, model, method, name):
    layers = enumerate(trained_layers(model, method))
    return state | {f"blocks.{i}.{name}.{key}": t for i, layer in layers for key, t in layer.state_dict().items()}


def as_fastwan(model):
    return _with_layers(dict(model.state_dict()), model, "vsa", "to_gate_compress")


def as_turbodiffusion(model):
    from tests.authors import as_authors

    state = as_authors(model)
    state["patch_embedding.weight"] = state["patch_embedding.weight"].flatten(1)
    return _with_layers(state, model, "sla", "self_attn.attn_op.local_attn.proj_l")

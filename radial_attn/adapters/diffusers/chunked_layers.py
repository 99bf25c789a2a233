"""A block whose largest tensors are made a chunk of the tokens at a time, while the rest of its code sees all tokens.

Those are the hidden values of its feed-forward layers, and in HunyuanVideo also the float32 copies of Q and K.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from radial_attn.adapters.diffusers.stock_code import can_skip, stock_name

# With four, self-attention is the peak of a block. More would only unpack and move the weights more often.
_MOST_CHUNKS = 4
_FEWEST_TOKENS = 8000  # in a chunk, so that its matrix products fill a GPU
_SINGLE_BLOCKS = "HunyuanVideoSingleTransformerBlock", "HunyuanVideoTokenReplaceSingleTransformerBlock"
_ROTATING_PROCESSORS = "HunyuanVideoAttnProcessor2_0", "HunyuanVideo15AttnProcessor2_0"


def count_chunks(tokens: int) -> int:
    return max(1, min(_MOST_CHUNKS, tokens // _FEWEST_TOKENS))


def with_chunked_layers(block: nn.Module) -> nn.Module:
    """A stand-in that shares the block's layers, and leaves the block as other threads see it."""
    stand_in = copy.copy(block)
    for name, layer in block.named_children():
        if stock_name(layer) == "FeedForward":
            vars(stand_in)[name] = partial(_feed_forward, layer)
        elif can_skip(layer, "Attention") and stock_name(layer.processor) in _ROTATING_PROCESSORS:
            vars(stand_in)[name] = partial(_attend, layer)
    if stock_name(block) in _SINGLE_BLOCKS and can_skip(block.act_mlp, "GELU"):
        mlp = _LateMlp(block)
        vars(stand_in).update(proj_mlp=mlp.put_off, proj_out=mlp.finish)
    return stand_in


def _by_chunks(compute: Callable[[slice], Tensor], tokens: int) -> Tensor:
    """`[batch, tokens, ...]`, from a function that computes some of the tokens."""
    if (count := count_chunks(tokens)) == 1:
        return compute(slice(0, tokens))
    bounds = pairwise(tokens * index // count for index in range(count + 1))
    return torch.cat([compute(slice(*ends)) for ends in bounds], 1)


def _feed_forward(layer: nn.Module, x: Tensor) -> Tensor:
    return _by_chunks(lambda chunk: layer(x[:, chunk]), x.shape[1])


def _attend(attn: Any, *args: Any, image_rotary_emb: tuple[Tensor, Tensor] | None = None, **kwargs: Any) -> Any:
    """The norms of Q and K also rotate them, so the processor is given no rotary embedding."""
    from diffusers.models.embeddings import apply_rotary_emb

    if image_rotary_emb is None or attn.norm_q is None or attn.norm_k is None:
        return attn(*args, image_rotary_emb=image_rotary_emb, **kwargs)
    cos, sin = image_rotary_emb

    def normalize_and_rotate(norm: nn.Module, x: Tensor) -> Tensor:
        def of_chunk(chunk: slice) -> Tensor:
            normed, angles = norm(x[:, chunk]), (cos[chunk], sin[chunk])
            if not (video := len(angles[0])):  # in a single block the text follows, and is not rotated
                return normed
            rotated: Any = apply_rotary_emb(normed[:, :video], angles, sequence_dim=1)
            return rotated if video == normed.shape[1] else torch.cat([rotated, normed[:, video:]], 1)

        return _by_chunks(of_chunk, x.shape[1])

    norm_q, norm_k = (partial(normalize_and_rotate, norm) for norm in (attn.norm_q, attn.norm_k))
    return with_norms(attn, norm_q, norm_k)(*args, **kwargs)


def with_norms(attn: Any, norm_q: Callable[[Tensor], Tensor], norm_k: Callable[[Tensor], Tensor]) -> Any:
    """The `forward` of an attention module's class, and so its own processor, with these norms of Q and K."""
    stand_in = copy.copy(attn)
    vars(stand_in).update(norm_q=norm_q, norm_k=norm_k)
    return partial(type(attn).forward, stand_in)


class _LateMlp:
    """A single block holds its MLP's hidden values during attention, and then concatenates the two for its last layer.

    Here it holds a tensor of no width, and the hidden values are made just before that layer takes them.
    """

    def __init__(self, block: Any) -> None:
        self.block = block

    def put_off(self, normed: Tensor) -> Tensor:
        self.normed = normed
        return normed[..., :0]

    def finish(self, attended: Tensor) -> Tensor:
        block, width = self.block, attended.shape[2]

        def of_chunk(chunk: slice) -> Tensor:
            joined = gelu_after(width, block.proj_mlp(self.normed[:, chunk]), block.act_mlp)
            joined[..., :width] = attended[:, chunk]
            return block.proj_out(joined)

        return _by_chunks(of_chunk, attended.shape[1])


def gelu_after(width: int, hidden: Tensor, gelu: nn.GELU) -> Tensor:
    """GELU of `hidden`, written straight after `width` empty channels, which saves a concatenation."""
    joined = hidden.new_empty((*hidden.shape[:2], width + hidden.shape[2]))
    torch.ops.aten.gelu.out(hidden, approximate=gelu.approximate, out=joined[..., width:])
    return joined

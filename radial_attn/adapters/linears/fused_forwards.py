"""The arithmetic between the linear layers of Wan's and HunyuanVideo's blocks, in fewer passes over the tokens.

Each function computes what a module of diffusers does, to within rounding, and takes that module's arguments. It
returns None, with nothing done, if it would have to skip a layer that is hooked or unknown.
"""

from functools import partial
from typing import Any

import comfy_kitchen
import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.adapters.diffusers.chunked_layers import gelu_after, with_norms
from radial_attn.adapters.diffusers.stock_code import can_skip, stock_name

Rotary = tuple[Tensor, Tensor]  # cosines and sines, each twice in a row


def wan_block(
    block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Rotary
) -> Tensor | None:
    if not (_is_bare_norm(block.norm1) and _is_bare_norm(block.norm3)):
        return None
    x, norm2 = hidden_states.contiguous(), block.norm2
    table, temb = block.scale_shift_table[0].to(x.dtype), temb if temb.dim() == 4 else temb[:, None]

    def term(index: int) -> Tensor:  # in Wan 2.2 5B each is as large as the tokens, so they are made one at a time
        return (temb[:, :, index] + table[index]).to(x.dtype)

    x = x.addcmul(block.attn1(_modulate(block.norm1, x, term(0), term(1)), None, None, rotary_emb), term(2))
    if can_skip(norm2, "FP32LayerNorm") and norm2.bias is not None:
        normed = F.layer_norm(x, x.shape[-1:], norm2.weight.to(x.dtype), norm2.bias.to(x.dtype), norm2.eps)
    else:
        normed = norm2(x.float()).type_as(x)
    x = x + block.attn2(normed, encoder_hidden_states, None, None)
    del normed
    return x.addcmul(block.ffn(_modulate(block.norm3, x, term(3), term(4))), term(5))


def wan_attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Rotary | None = None,
    **kwargs: Any,
) -> Tensor | None:
    if rotary_emb is None or stock_name(attn.processor) != "WanAttnProcessor":
        return None
    rotations = _rotations(rotary_emb, hidden_states.device)

    def rotated(x: Tensor) -> Tensor:  # Wan's norm spans all heads, and `rms_rope1`'s only one
        return comfy_kitchen.apply_rope1(x.unflatten(2, (attn.heads, -1)), rotations).flatten(2)

    forward = with_norms(attn, lambda q: rotated(attn.norm_q(q)), lambda k: rotated(attn.norm_k(k)))
    return forward(hidden_states, encoder_hidden_states, attention_mask, None, **kwargs)


def hunyuan_double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    freqs_cis: Rotary | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor] | None:
    if not (_is_bare_norm(block.norm2) and _is_bare_norm(block.norm2_context)):
        return None

    def finish(x: Tensor, attended: Tensor, terms: list[Tensor], norm: Any, layers: Any) -> Tensor:
        attention_gate, shift, scale, gate = (term[:, None] for term in terms)
        x = x.addcmul(attended, attention_gate)
        return x.addcmul(layers(_modulate(norm, x, shift, scale)), gate)

    hidden_states = hidden_states.contiguous()
    video, *video_terms = block.norm1(hidden_states, emb=temb)
    text, *text_terms = block.norm1_context(encoder_hidden_states, emb=temb)
    video, text = block.attn(
        hidden_states=video, encoder_hidden_states=text, attention_mask=attention_mask, image_rotary_emb=freqs_cis
    )
    return (
        finish(hidden_states, video, video_terms, block.norm2, block.ff),
        finish(encoder_hidden_states, text, text_terms, block.norm2_context, block.ff_context),
    )


def hunyuan_single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Rotary | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor] | None:
    if not can_skip(block.act_mlp, "GELU"):
        return None
    _, tokens, width = hidden_states.shape
    x = torch.cat([hidden_states, encoder_hidden_states], 1)
    normed, gate = block.norm(x, emb=temb)
    # Both branches write straight into the last layer's input, which diffusers concatenates.
    joined = gelu_after(width, block.proj_mlp(normed), block.act_mlp)
    joined[:, :tokens, :width], joined[:, tokens:, :width] = block.attn(
        hidden_states=normed[:, :tokens],
        encoder_hidden_states=normed[:, tokens:],
        attention_mask=attention_mask,
        image_rotary_emb=image_rotary_emb,
    )
    x = x.addcmul(block.proj_out(joined), gate[:, None])
    return x[:, :tokens], x[:, tokens:]


def hunyuan_attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Rotary | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor] | None:
    norms = attn.norm_q, attn.norm_k
    if image_rotary_emb is None or stock_name(attn.processor) != "HunyuanVideoAttnProcessor2_0":
        return None
    if not all(can_skip(n, "RMSNorm") and n.weight is not None and getattr(n, "bias", 0) is None for n in norms):
        return None
    if attn.add_q_proj is None and encoder_hidden_states is not None:  # the text passes these norms too, unrotated
        (cos, sin), text = image_rotary_emb, (0, 0, 0, encoder_hidden_states.shape[1])
        image_rotary_emb = F.pad(cos, text, value=1), F.pad(sin, text)
    rotations = _rotations(image_rotary_emb, hidden_states.device)
    fused = (partial(comfy_kitchen.rms_rope1, freqs_cis=rotations, scale=n.weight, epsilon=n.eps) for n in norms)
    return with_norms(attn, *fused)(hidden_states, encoder_hidden_states, attention_mask, **kwargs)


def adaptive_norm(layer: Any, x: Tensor, *args: Any, emb: Tensor | None = None, **kwargs: Any) -> Any:
    """`AdaLayerNormZero`, which has six terms, and `AdaLayerNormZeroSingle`, which has three."""
    if emb is None or getattr(layer, "emb", None) is not None or not _is_bare_norm(layer.norm):
        return None
    shift, scale, *others = layer.linear(layer.silu(emb)).split(x.shape[-1], 1)
    return _modulate(layer.norm, x, shift[:, None], scale[:, None]), *others


def feed_forward(layers: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """The last layer applies GELU while it rounds its inputs."""
    if len(layers.net) != 3:
        return None
    first, dropout, last = layers.net
    if not (can_skip(first, "GELU") and can_skip(dropout, "Dropout") and can_skip(last, "QuantizedLinear")):
        return None
    if first.approximate != "tanh" or (dropout.training and dropout.p):
        return None
    return last.forward(first.proj(hidden_states), gelu=True)


def _is_bare_norm(norm: Any) -> bool:
    return can_skip(norm, "LayerNorm", "FP32LayerNorm") and norm.weight is None


def _modulate(norm: Any, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """The CUDA kernel reads all three in the dtype of `x`, and does not check that they have it."""
    return comfy_kitchen.adaln(x, scale.to(x.dtype), shift.to(x.dtype), norm.eps)


def _rotations(rotary: Rotary, device: torch.device) -> Tensor:
    """A 2 x 2 matrix for each token and pair of channels, in the shape that comfy-kitchen takes."""
    cos, sin = (half[..., ::2].to(device, torch.float32) for half in rotary)
    return torch.stack([cos, -sin, sin, cos], -1).view(len(cos) if cos.dim() == 4 else 1, -1, 1, cos.shape[-1], 2, 2)


FORWARDS: dict[str | None, Any] = {
    "WanTransformerBlock": wan_block,
    "WanAttention": wan_attention,
    "HunyuanVideoTransformerBlock": hunyuan_double_block,
    "HunyuanVideoSingleTransformerBlock": hunyuan_single_block,
    "Attention": hunyuan_attention,
    "AdaLayerNormZero": adaptive_norm,
    "AdaLayerNormZeroSingle": adaptive_norm,
    "FeedForward": feed_forward,
}

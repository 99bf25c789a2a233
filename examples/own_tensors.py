"""Radial attention on your own tensors, checked against PyTorch with the same mask. It runs on a CPU or a GPU."""

import torch
from torch.nn.functional import scaled_dot_product_attention

import radial_attn

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

# 16 latent frames of 300 tokens, then 64 text tokens, of which 20 are real and the rest padding.
layout = radial_attn.radial_layout(16, 300, text_tokens=64, pattern="hunyuan", decay_factor=0.5)
kv_lengths = torch.tensor([16 * 300 + 20], device=device)
q, k, v = torch.randn(3, 1, layout.tokens, 2, 64, device=device, dtype=dtype)  # [batch, tokens, heads, head_dim]

out = radial_attn.sparse_attention(q, k, v, layout, kv_lengths=kv_lengths)

mask = layout.to_token_mask().to(device) & (torch.arange(layout.tokens, device=device) < kv_lengths)
expected = scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), attn_mask=mask).transpose(1, 2)
print(f"{layout}\nlargest difference from PyTorch: {(out - expected).abs().max():.1e}")

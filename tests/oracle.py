"""Slow, obvious versions of what the package computes."""

import math

import numpy as np
import torch

from radial_attn import BlockLayout


def attention(q, k, v, layout, kv_lengths=None, scale=None, dtype=torch.float64, causal=None):
    """Dense masked attention in `dtype`, with the token mask spelled out. Returns the output and the log-sum-exp."""
    group = q.shape[2] // k.shape[2]
    q, k, v = (t.to(dtype).transpose(1, 2) for t in (q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)))
    kept = layout.to_dense().repeat_interleave(layout.q_block, -2).repeat_interleave(layout.kv_block, -1)
    kept = kept[..., : q.shape[2], : k.shape[2]].to(q.device)
    if causal:
        place = torch.arange(k.shape[2] - q.shape[2], k.shape[2], device=q.device)
        kept = kept & (torch.arange(k.shape[2], device=q.device) // causal <= place[:, None] // causal)
    if kv_lengths is not None:
        valid = torch.arange(k.shape[2], device=q.device) < kv_lengths[:, None, None]
        kept = kept & valid[:, :, None]
        k, v = (t.masked_fill(~valid[..., None], 0) for t in (k, v))
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~kept, -math.inf)
    seen = kept.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen, 0)
    out = (scores.softmax(-1) * seen) @ v
    return out.transpose(1, 2), scores.logsumexp(-1).masked_fill(~seen[..., 0], -math.inf)


def packed(q, k, v, cu_q, cu_k, layouts=None, **options):
    """`attention` on one sequence after another, with zeros for the padding."""
    out, lse = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_full(q.shape[1::-1], -math.inf)
    for i, layout in enumerate(layouts or [None] * (len(cu_q) - 1)):
        queries, keys = slice(*cu_q[i : i + 2]), slice(*cu_k[i : i + 2])
        if len(q[queries]) and len(k[keys]):
            layout = layout or BlockLayout.full(len(q[queries]), kv_tokens=len(k[keys]))
            own = attention(q[None, queries], k[None, keys], v[None, keys], layout, dtype=q.dtype, **options)
            out[queries], lse[:, queries] = own[0][0], own[1][0]
    return out, lse


def band_width(frame_tokens, distance, pattern, block):
    """The half-width of the band between two frames, or None where thinning drops the pair."""
    if distance == 0:
        return frame_tokens
    base = 2 ** frame_tokens.bit_length() / 2 ** distance.bit_length()
    if base < pattern.thinning_width and distance % int(pattern.thinning_width / base):
        return None
    if distance == 1:
        return int(frame_tokens * pattern.neighbour_window)
    return int(np.float32(max(base * pattern.decay_factor, block)))


def block_mask(frames, frame_tokens, text, pattern, block, text_first=False, cached=0):
    """The rule of docs/mask.md, token by token. The first `cached` frames have no queries."""
    side = math.ceil((frames * frame_tokens + text) / block)
    first_query = text * text_first + cached * frame_tokens if cached else 0
    mask = np.zeros((math.ceil((frames * frame_tokens + text - first_query) / block), side), dtype=bool)
    position = np.arange(frame_tokens)
    blocks = [(text * text_first + frame * frame_tokens + position) // block for frame in range(frames)]
    for i in range(cached, frames):
        rows = (text * text_first + i * frame_tokens + position - first_query) // block
        for j in range(frames):
            if i == j or (j == 0 and pattern.sink):
                mask[np.ix_(np.unique(rows), np.unique(blocks[j]))] = True
            width = band_width(frame_tokens, abs(i - j), pattern, block)
            if width is None:
                continue
            mask[rows, blocks[j]] = True
            band = np.abs(position[:, None] - position) <= width
            for row in np.unique(rows):
                per_key = band[rows == row].sum(0)
                used = np.bincount(blocks[j], per_key > 0, side)
                heavy = np.bincount(blocks[j], per_key > block / 3, side)
                mask[row] |= 5 * heavy > 3 * used
    text_blocks = slice(math.ceil(text / block)) if text_first else slice(frames * frame_tokens // block, None)
    mask[:, text_blocks] = True
    if not cached:
        mask[text_blocks] = True
    elif text and not text_first:
        mask[(frames * frame_tokens - first_query) // block :] = True
    return torch.from_numpy(mask)


def far_field(q, k, v, layout, seeds, kv_lengths=None, scale=None):
    """Dense attention in float64, in which each key that a query skips is replaced by the means of its cluster.

    `seeds` holds the seed tokens of each batch item.
    """
    outs, lses, kept = [], [], layout.to_token_mask().to(q.device)
    kept = kept.expand(q.shape[2], *kept.shape[-2:])
    for item in range(len(q)):
        length = k.shape[1] if kv_lengths is None else int(kv_lengths[item])
        clustered = ~kept[..., :length].flatten(0, 1).all(0)
        for head in range(q.shape[2]):
            query = q[item, :, head].double() * (scale or q.shape[3] ** -0.5)
            key, value = (t[item, :, head // (q.shape[2] // k.shape[2])].double() for t in (k, v))
            cluster = (key[:length, None] - key[seeds[item]]).norm(dim=-1).argmin(1)
            key, value, near = key[:length], value[:length], kept[head, :, :length]
            fellows = ((cluster[:, None] == cluster) & clustered).double()
            mean_key, mean_value = (fellows @ t / fellows.sum(1, keepdim=True).clamp(min=1) for t in (key, value))
            scores = torch.where(near, query @ key.T, query @ mean_key.T)
            outs.append((scores.softmax(1) * near) @ value + (scores.softmax(1) * ~near) @ mean_value)
            lses.append(scores.logsumexp(1))
    return torch.stack(outs).unflatten(0, (len(q), -1)).transpose(1, 2), torch.stack(lses).unflatten(0, (len(q), -1))


def arranged(parts, q, k, v, scale):
    """In float64: exact on each arrangement's kept blocks, with its summaries and their slope for the rest."""
    out, group = torch.full_like(q, math.nan, dtype=torch.float64), q.shape[2] // k.shape[2]
    for part in parts:
        dim, length, summaries = q.shape[3], int(part.length), part.summaries
        for own, head in enumerate(range(q.shape[2])[part.heads]):
            q_order, k_order = part.q_order[own, : q.shape[1]].long(), part.k_order[own, :length].long()
            assert sorted(q_order.tolist()) == list(range(q.shape[1]))
            assert sorted(k_order.tolist()) == list(range(length))
            query, row = q[part.item, q_order, head].double(), torch.arange(q.shape[1], device=q.device) // 128
            key, value = (t[part.item, k_order, head // group].double() for t in (k, v))
            kept = part.kept()[own, row].repeat_interleave(128, 1)[:, :length]
            near = (query @ key.T * scale).masked_fill(~kept, -math.inf)
            far = query @ summaries.k[0, :, own].double().T * scale + summaries.log_weights[0, own, row] * math.log(2)
            near, far = torch.cat([near, far], 1).softmax(1).split([length, far.shape[1]], 1)
            result = near @ value + far @ summaries.v[0, :, own].double()
            if summaries.slope is not None:
                matrix, offset, size = (t[own].double() for t in summaries.slope)
                moved = query @ matrix[:dim, :dim] - offset[:dim]
                result += far.sum(1, keepdim=True) * size * moved / (1 + moved.square().sum(1, keepdim=True)).sqrt()
            out[part.item, q_order, head] = result
    return out

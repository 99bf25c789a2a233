"""The names and signatures of mit-han-lab/radial-attention's `attn_mask`, on this package's core.

docs/migration.md says where the results differ. New code should use `radial_layout` and `sparse_attention`.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from radial_attn.errors import InputError, whole_number
from radial_attn.layout import BlockLayout
from radial_attn.masks.radial.rule import PATTERNS, check_block_size, radial_layout
from radial_attn.ops.attention import sparse_attention

__all__ = [
    "MaskMap",
    "RadialAttention",
    "gen_log_mask_shrinked",
    "get_indices_from_mask",
    "get_indptr_from_mask",
    "pad_qkv",
    "shrinkMaskStrict",
    "sparge_mask_convert",
]


class MaskMap:
    """The size of a video in tokens and latent frames. Tokens after the video are text."""

    def __init__(self, video_token_num: int = 25440, num_frame: int = 16) -> None:
        self.video_token_num = whole_number("video_token_num", video_token_num)
        self.num_frame = whole_number("num_frame", num_frame)

    def queryLogMask(
        self,
        query: Tensor,
        sparse_type: str,
        block_size: int = 128,
        decay_factor: float = 0.5,
        model_type: str | None = None,
    ) -> Tensor:
        """The boolean block mask for `query`'s length, on its device."""
        tokens = query.shape[_token_axis(query)]
        return gen_log_mask_shrinked(
            query, tokens, self.video_token_num, self.num_frame, block_size, sparse_type, decay_factor, model_type
        )


def RadialAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_map: MaskMap | None = None,
    sparsity_type: str = "radial",
    block_size: int = 128,
    decay_factor: float = 1,
    model_type: str | None = None,
    pre_defined_mask: Tensor | None = None,
    use_sage_attention: bool = False,
) -> Tensor:
    """Attention on `[tokens, heads, dim]`, or on `[batch, tokens, heads, dim]` giving `[batch, tokens, heads * dim]`.

    The first row of the boolean `pre_defined_mask` marks the valid keys, which must come first. With a leading batch
    axis, each item has its own mask. The zeros that `pad_qkv` appends get no weight.
    """
    batched = _token_axis(query) == 1
    q, k, v = (tensor if _token_axis(tensor) == 1 else tensor[None] for tensor in (query, key, value))
    tokens, dense = q.shape[1], _is_dense(sparsity_type)
    if k.shape != v.shape or k.shape[:2] != q.shape[:2]:
        raise InputError(f"query, key and value must hold the same tokens, not {[list(t.shape) for t in (q, k, v)]}")
    if dense:
        check_block_size(block_size)
        layout = _full_layout(tokens)  # any block size gives the same result, and the default suits every backend
    elif mask_map is None:
        raise InputError("radial attention needs the video's size; pass mask_map=MaskMap(video_token_num, num_frame)")
    else:
        layout = _layout(tokens, mask_map, block_size, decay_factor, model_type)

    if pre_defined_mask is not None:
        lengths: Tensor | None = _marked_lengths(pre_defined_mask, q)
    else:
        lengths = _unpadded_lengths(k, v, block_size, mask_map.video_token_num if mask_map else 0)
    if dense and lengths is None and not use_sage_attention and q.shape == k.shape:
        out = scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
    else:
        out = sparse_attention(q, k, v, layout, lengths, backend="sage" if use_sage_attention else "auto")
    return out.flatten(2) if batched else out[0].contiguous()


def gen_log_mask_shrinked(
    query: Tensor,
    s: int,
    video_token_num: int,
    num_frame: int,
    block_size: int = 128,
    sparse_type: str = "log",
    decay_factor: float = 0.5,
    model_type: str | None = None,
) -> Tensor:
    """The boolean block mask for `s` tokens, text included, with `ceil(s / block_size)` a side, on `query`'s device."""
    if _is_dense(sparse_type):
        layout = BlockLayout.full(s, check_block_size(block_size))
    else:
        layout = _layout(
            whole_number("s", s), MaskMap(video_token_num, num_frame), block_size, decay_factor, model_type
        )
    return layout.to_dense().to(query.device)


def sparge_mask_convert(mask: Tensor, block_size: int = 128, arch: str = "sm") -> Tensor:
    """A block mask on the tiles of SpargeAttn: 64 x 128 for `arch="sm90"`, and 128 x 64 for the others."""
    layout = BlockLayout.from_dense(mask, block_size=block_size)
    return layout.for_arch("sm80" if arch == "sm" else arch).to_dense().to(mask.device)


def get_indptr_from_mask(mask: Tensor, query: Tensor) -> Tensor:
    """The int32 row offsets of a block mask in compressed sparse rows, on `query`'s device."""
    return BlockLayout.from_dense(mask, block_size=1).to_bsr(query.device)[0]


def get_indices_from_mask(mask: Tensor, query: Tensor) -> Tensor:
    """The int32 kept columns of a block mask, row after row, on `query`'s device."""
    return BlockLayout.from_dense(mask, block_size=1).to_bsr(query.device)[1]


def shrinkMaskStrict(mask: Tensor, block_size: int = 128) -> Tensor:
    """Turn a token mask into a block mask: a block stays if over 60% of its used columns are over a third full."""
    block = whole_number("block_size", block_size)
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.numel() == 0:
        raise InputError("mask must be a non-empty [tokens, tokens] tensor")
    votes = []
    for rows in mask.split(block):  # a short last block counts only its own rows
        counts = pad(rows.count_nonzero(0), (0, -mask.shape[1] % block))
        used, heavy = (flag.view(-1, block).sum(1) for flag in (counts > 0, 3 * counts > len(rows)))
        votes.append(5 * heavy > 3 * used)
    return torch.stack(votes)


def pad_qkv(input_tensor: Tensor, block_size: int = 128) -> Tensor:
    """Append zeros to the token axis, up to a whole number of blocks. Nothing in this package needs that."""
    missing = -input_tensor.shape[_token_axis(input_tensor)] % whole_number("block_size", block_size)
    return pad(input_tensor, (0, 0, 0, 0, 0, missing))


def _token_axis(tensor: Tensor) -> int:
    if not isinstance(tensor, Tensor) or tensor.dim() not in (3, 4):
        got = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise InputError(f"tensors must be [tokens, heads, dim] or [batch, tokens, heads, dim], not {got}")
    return tensor.dim() - 3


def _is_dense(sparsity_type: str) -> bool:
    if sparsity_type not in ("radial", "log", "dense"):
        raise InputError(f"unknown sparsity type {sparsity_type!r}; use 'radial' or 'dense'")
    return sparsity_type == "dense"


_full_layout = functools.lru_cache(maxsize=4)(BlockLayout.full)


def _layout(tokens: int, size: MaskMap, block_size: int, decay_factor: float, model_type: str | None) -> BlockLayout:
    if model_type is None or model_type not in PATTERNS:
        raise InputError(f"model_type chooses the mask and must be 'wan' or 'hunyuan', not {model_type!r}")
    frame, left_over = divmod(size.video_token_num, size.num_frame)
    if left_over or tokens < size.video_token_num:
        raise InputError(
            f"video_token_num={size.video_token_num} must be a multiple of num_frame={size.num_frame} and at most "
            f"the {tokens} tokens given; count latent frames, and leave out the text"
        )
    return radial_layout(size.num_frame, frame, tokens - size.video_token_num, model_type, decay_factor, block_size)


def _marked_lengths(mask: Tensor, q: Tensor) -> Tensor:
    """Each item's number of valid keys, from the first row of its mask."""
    batch, tokens = q.shape[:2]
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.dim() not in (2, 3, 4) or mask.numel() == 0:
        raise InputError("pre_defined_mask must be a boolean [tokens, tokens] tensor, with or without a batch axis")
    valid = mask[..., 0, :]
    valid = (valid[:, 0] if valid.dim() == 3 else valid).reshape(-1, mask.shape[-1])
    if len(valid) not in (1, batch) or not tokens - 128 < valid.shape[1] <= tokens:  # pad_qkv may have added tokens
        raise InputError(f"pre_defined_mask {list(mask.shape)} does not fit {batch} items of {tokens} tokens")
    if (valid[:, 1:] & ~valid[:, :-1]).any():
        raise InputError("pre_defined_mask must mark valid keys followed by padding; move the padding to the end")
    return valid.sum(1).to(q.device).expand(batch).contiguous()


def _unpadded_lengths(k: Tensor, v: Tensor, block_size: int, video_tokens: int) -> Tensor | None:
    """Each item's length without the zero keys and values that `pad_qkv` may have put in the last block."""
    tokens = k.shape[1]
    first = max(video_tokens, tokens - block_size + 1)
    if tokens % block_size or first >= tokens:
        return None
    filled = k[:, first:].flatten(2).any(2) | v[:, first:].flatten(2).any(2)
    return first + (filled * torch.arange(1, tokens - first + 1, device=k.device)).amax(1)

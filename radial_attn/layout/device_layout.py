"""`DeviceLayout`: a block mask that is made on the device, where the GPU kernels read it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from radial_attn.errors import InputError
from radial_attn.grid import ceil_div
from radial_attn.layout.block_layout import BlockSize, block_shape, check_tokens


@dataclass(frozen=True, eq=False)
class DeviceLayout:
    """The kept blocks of each batch item and head, for one call of `sparse_attention`.

    Only shapes are checked, so the host does not wait, except on the `reference` backend. Unlike a `BlockLayout`, it
    is turned into a kernel's tiles in every call, and it has no far field. Gradients hold the mask fixed.

    Attributes:
        mask: Boolean `[batch or 1, heads or 1, rows, columns]`, on the device of the queries.
        tokens: The number of queries. There are `ceil(tokens / block_size)` rows.
        block_size: The side of a block, or a pair (queries, keys).
        kv_tokens: The number of keys, if it differs from `tokens`.
        q_order: Integers `[batch, heads, tokens]`, a permutation for each head. The mask's rows then refer to the
            queries in this order, and the output is put back in the original one.
        kv_order: The same for keys and values, `[batch, kv_heads, kv_tokens]`. `kv_lengths` counts in this order.

    Raises:
        InputError: The mask or an order has the wrong type or shape.

    Example:
        >>> scores = torch.rand(2, 8, 4, 4)  # how much each block of each head matters
        >>> layout = DeviceLayout(scores > 0.5, tokens=500)
    """

    mask: Tensor
    tokens: int
    block_size: BlockSize = 128
    kv_tokens: int | None = None
    q_order: Tensor | None = None
    kv_order: Tensor | None = None

    def __post_init__(self) -> None:
        q_tokens, kv_tokens = self.token_counts
        q_block, kv_block = self.block_shape
        needed = ceil_div(check_tokens(q_tokens), q_block), ceil_div(check_tokens(kv_tokens), kv_block)
        mask = self.mask
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[2:] != needed:
            got = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
            raise InputError(
                f"{q_tokens} x {kv_tokens} tokens in blocks of {q_block} x {kv_block} need a boolean mask of "
                f"[batch or 1, heads or 1, {needed[0]}, {needed[1]}], not {got}"
            )
        for name, order, tokens in (("q_order", self.q_order, q_tokens), ("kv_order", self.kv_order, kv_tokens)):
            if order is not None and not isinstance(order, Tensor):
                raise InputError(f"{name} must be an int64 tensor, not {type(order).__name__}")
            if order is not None and (order.dtype != torch.int64 or order.dim() != 3 or order.shape[2] != tokens):
                raise InputError(
                    f"{name} must be int64 [batch, heads, {tokens}], not {order.dtype} {list(order.shape)}"
                )

    @property
    def token_counts(self) -> tuple[int, int]:
        """The numbers of queries and of keys."""
        return self.tokens, self.tokens if self.kv_tokens is None else self.kv_tokens

    @property
    def block_shape(self) -> tuple[int, int]:
        """The queries and the keys in one block."""
        return block_shape(self.block_size)

    @property
    def density(self) -> Tensor:
        """The share of blocks that are kept, as a scalar on the device."""
        return self.mask.sum() / self.mask.numel()

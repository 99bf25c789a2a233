"""The host-side pieces that the kernels' launchers share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SUMMARY_TILE = 128  # The kernels read summaries in whole tiles, so their number is a multiple of this.


class Tiles(NamedTuple):
    """A layout on the device, in compressed sparse rows, with blocks the size of a kernel's tile."""

    indptr: Tensor
    indices: Tensor
    order: Tensor  # for each of the layout's heads, its rows in launch order
    height: int  # a tile's queries, or its keys if the layout is transposed
    width: int
    per_head: bool

    @property
    def rows(self) -> int:
        return self.order.shape[1]

    def with_head_choice(self, choice: Tensor) -> "Tiles":
        """The tiles with which head `h` runs this layout's head `choice[h]`. They share `indices`.

        The chosen heads are not adjacent in `indices`, so each has its own end offset, and `order` is padded to match.
        """
        indptr = self.indptr.unfold(0, self.rows + 1, self.rows)[choice].flatten()
        order = torch.nn.functional.pad(self.order[choice], (0, 1)).contiguous()[:, :-1]
        return self._replace(indptr=indptr, order=order, per_head=True)

    def arguments(self, q: Tensor, k: Tensor, kv_lengths: Tensor | None) -> dict[str, Tensor | int]:
        """The kernel arguments that say which keys each program reads."""
        return {
            "indptr": self.indptr,
            "indices": self.indices,
            "order": self.order,
            "rows": self.rows,
            "head_rows": self.order.stride(0) if self.per_head else 0,
            **_size_arguments(q, k, kv_lengths, self.indptr),
        }


class VarlenTiles(NamedTuple):
    """The arrays of a `TileRows` on the device, and for each query the end of the keys that it may see."""

    indptr: Tensor
    indices: Tensor
    row_bounds: Tensor
    column_bounds: Tensor
    key_ends: Tensor
    side: int
    is_causal: bool

    @classmethod
    def of(cls, arrays: Sequence[Tensor], key_ends: Tensor, side: int, is_causal: bool) -> "VarlenTiles":
        indptr, indices, row_bounds, column_bounds = arrays
        # With no tiles, `indices` is never read, but must have an address.
        return cls(indptr, indices if len(indices) else indptr, row_bounds, column_bounds, key_ends, side, is_causal)

    @property
    def rows(self) -> int:
        return len(self.row_bounds) - 1

    def arguments(self, q: Tensor, k: Tensor, kv_lengths: Tensor | None) -> dict[str, Tensor | int]:
        """The kernel arguments that say which keys each program reads."""
        return {
            **{name: array for name, array in self._asdict().items() if isinstance(array, Tensor)},
            "rows": self.rows,
            "head_rows": self.rows if len(self.indptr) - 1 > self.rows else 0,
            **_size_arguments(q, k, kv_lengths, self.indptr),
        }


def _size_arguments(q: Tensor, k: Tensor, kv_lengths: Tensor | None, unread: Tensor) -> dict[str, Tensor | int]:
    """One compiled kernel serves calls with and without lengths, so `unread` is a dummy pointer for the latter."""
    return {
        "kv_lengths": unread if kv_lengths is None else clamp_lengths(kv_lengths, k.shape[1]),
        "has_lengths": int(kv_lengths is not None),
        "heads": q.shape[2],
        "group": q.shape[2] // k.shape[2],
        "q_tokens": q.shape[1],
        "kv_tokens": k.shape[1],
    }


class Slope(NamedTuple):
    """A first-order correction of the summaries' values for each query. A head's summaries all share it.

    With `x = q @ matrix - offset`, `size * x / sqrt(1 + |x|^2)` is added to each summary's value. Its norm is at most
    `size`. It is for one batch item.
    """

    matrix: Tensor  # contiguous [heads, padded dim, padded dim]
    offset: Tensor  # contiguous float32 [heads, padded dim]
    size: Tensor  # float32 [heads]


class Summaries(NamedTuple):
    """Extra keys and values, each of which stands for a group of skipped keys in the softmax."""

    k: Tensor  # [batch, summaries, kv_heads, dim]
    v: Tensor
    log_weights: Tensor  # contiguous [batch, heads, block rows, summaries], in base 2; added to the scores
    q_block: int
    slope: Slope | None = None  # the GPU kernels take one if and only if they are given a `Reordering`


class Reordering(NamedTuple):
    """A permutation of one batch item's queries. The forward kernel gathers Q and scatters its output through it.

    The tiles' rows then refer to the permuted queries, and `Tiles.order` lists `head * rows + row` for all heads.
    A negative entry there is skipped, so a row that is not listed keeps what `out` holds.
    """

    order: Tensor  # int32 [heads, queries padded to whole tiles or more]: the query at each permuted position
    out: Tensor  # shaped like Q, with a channel stride of 1
    needs_lse: bool = False  # whether the log-sum-exp must be computed. It stays in the permuted order.

    def argument(self, q: Tensor) -> tuple[object, ...]:
        """Three pointers, each followed by its strides. It is flat, as Triton 3.6 fails on nested tuples here."""
        q = q if q.stride(3) == 1 else q.contiguous()
        return self.order, self.order.stride(0), q, *q.stride()[1:3], self.out, *self.out.stride()[1:3]


# Triton would otherwise compile afresh whenever one of these is 1 or a multiple of 16.
SIZE_ARGUMENTS = ("has_lengths", "rows", "head_rows", "heads", "group", "q_tokens", "kv_tokens")


def clamp_lengths(kv_lengths: Tensor, kv_tokens: int) -> Tensor:
    return (kv_lengths if kv_lengths.dtype == torch.int32 else kv_lengths.long()).clamp(0, kv_tokens).int()


def key_counts(kv_lengths: Tensor | None, k: Tensor) -> Tensor:
    """Each item's valid keys, as int32, whether or not lengths were given."""
    if kv_lengths is None:
        return k.new_full(k.shape[:1], k.shape[1], dtype=torch.int32)
    return clamp_lengths(kv_lengths, k.shape[1])


def pad_head_dim(dim: int) -> int:
    """A head size rounded up to what the portable kernels take: a power of two, and at least 32."""
    return max(32, 1 << (dim - 1).bit_length())


def new_lse(q: Tensor) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32)


def suits_tma(tensor: Tensor) -> bool:
    """Whether TMA can read `tensor` without a copy: it needs rows that start on 16-byte boundaries."""
    outer = zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)
    return (
        tensor.data_ptr() % 16 == 0
        and tensor.stride(-1) == 1
        and all(size == 1 or stride * tensor.element_size() % 16 == 0 for size, stride in outer)
    )


def with_aligned_rows(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy of it from which Triton can load 16 bytes at a time.

    Triton 3.6 compiles some kernels wrongly where they load a product's operand one element at a time.
    """
    if tensor.stride(-1) == 1 and not any(n % 16 for n in (tensor.data_ptr(), *tensor.stride()[:-1])):
        return tensor
    dim = tensor.shape[-1]
    return tensor.new_zeros((*tensor.shape[:-1], pad_head_dim(dim)))[..., :dim].copy_(tensor)


def tma_geometry(tensor: Tensor) -> tuple[list[int], list[int]]:
    """A `[batch, tokens, heads, dim]` tensor's shape and strides, in descriptor order: batch, heads, tokens, dim."""
    view = tensor.transpose(1, 2)
    # An axis of size 1 may have any stride in torch, but not in a descriptor.
    strides = [16 if size == 1 else stride for size, stride in zip(view.shape[:3], view.stride()[:3], strict=True)]
    return list(view.shape), [*strides, 1]

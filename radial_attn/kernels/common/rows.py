"""How the attention kernels read a layout: one row of key tiles for each tile of queries."""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)

# The kernels first subtract a *frozen* maximum, the largest score in the row's edge tile, and so track no running
# maximum. float32 sums and bfloat16 weights share an exponent range, so this loses nothing until a later score lies
# about 100 powers of two higher. A row whose sum passes this limit is done again with a running maximum.
FROZEN_SUM_LIMIT = tl.constexpr(2.0**100)


class Row(NamedTuple):
    """The key tiles of one row.

    Only a row's last tile can reach past the valid keys, so kernels take that *edge* tile outside their main loop.
    Its window is shifted back to end at the last valid key. Padding is thus never loaded, which matters because a
    zero weight would not cancel a NaN in V.
    """

    inner: tl.tensor  # points at the columns of the other tiles
    count: tl.tensor  # how many of those there are
    edge: tl.tensor  # the edge tile's column, or -1 if the row has no key
    edge_at: tl.tensor  # the token where its window starts; negative ones load as zeros
    edge_skip: tl.tensor  # how many keys at the start of the window belong to the tile before, and must be masked


@triton.jit
def is_skipped(order: tl.tensor, program: tl.tensor) -> tl.tensor:
    """Whether this program has nothing to do. See `Reordering`."""
    return tl.load(order + program) < 0


@triton.jit
def own_tile(
    order: tl.tensor,
    program: tl.tensor,
    rows: tl.tensor,
    head_rows: tl.tensor,
    heads: tl.tensor,
    REORDERS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Which queries a forward kernel's program owns: `batch * heads + head`, the batch item, the head and the tile."""
    if REORDERS:
        entry = tl.load(order + program)
        batch_head, q_tile = entry // rows, entry % rows
        batch, head = batch_head * 0, batch_head
    else:
        batch_head = program // rows
        batch, head = batch_head // heads, batch_head % heads
        q_tile = tl.load(order + head * head_rows + program % rows)
    return batch_head, batch, head, q_tile


@triton.jit
def valid_keys(kv_lengths: tl.tensor, has_lengths: tl.tensor, batch: tl.tensor, kv_tokens: tl.tensor) -> tl.tensor:
    return tl.load(kv_lengths + batch, mask=has_lengths != 0, other=kv_tokens)


@triton.jit
def read_row(indptr: tl.tensor, indices: tl.tensor, entry: tl.tensor, length: tl.tensor, KEYS: tl.constexpr) -> Row:
    start, end = tl.load(indptr + entry), tl.load(indptr + entry + 1)
    edge = tl.load(indices + end - 1, mask=end > start, other=-1)
    while edge * KEYS >= length:
        end -= 1
        edge = tl.load(indices + end - 1, mask=end > start, other=-1)
    edge_at = tl.minimum(edge * KEYS, length - KEYS)
    return Row(indices + start, tl.maximum(end - start - 1, 0), edge, edge_at, tl.maximum(edge * KEYS, 0) - edge_at)


@triton.jit
def column_at(row: Row, j: tl.tensor) -> tl.tensor:
    """The column of the row's inner tile `j`. Past the end it is 0, so that a kernel can load ahead."""
    return tl.load(row.inner + j, mask=j < row.count, other=0).to(tl.uint32)


@triton.jit
def overflowed_rows(acc_sizes: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """1 for each row that outgrew its frozen maximum. A NaN row sum comes from the inputs, so it is not flagged.

    `acc_sizes` holds the sum of the magnitudes in each row of the accumulator.
    """
    finite = acc_sizes < float("inf")
    return ((row_sum > FROZEN_SUM_LIMIT) | ((row_sum == row_sum) & ~finite)).to(tl.int32)


@triton.jit
def thread_sums(p: tl.tensor) -> tl.tensor:
    """Four partial sums of each row. A product leaves 2 of every 8 columns in a thread, so these need no shuffle."""
    return tl.sum(tl.sum(p.reshape(p.shape[0], p.shape[1] // 8, 4, 2), 3), 1)

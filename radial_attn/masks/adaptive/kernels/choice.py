"""Choose the key blocks that each block of queries attends to exactly, and write them as the kernels' tiles."""

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import Tiles
from radial_attn.kernels.common.rows import LOG2_E
from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.method import Decision, Ordering
from radial_attn.masks.adaptive.kernels.summaries import Runs
from radial_attn.masks.adaptive.kernels.tokens import BLOCK, LEVELS, RUNS_IN_BLOCK

_PARTS_IN_BLOCK = tl.constexpr(method.BLOCK // method.PART)
_IMPORTANCE_BITS = tl.constexpr(18)  # the leading float32 bits that are compared; the rest would only break ties
_TOP_BIT = tl.constexpr(1 << 17)
_MOST_HEADS = tl.constexpr(method.MOST_HEADS_AT_ONCE)
_TILE_ROWS, _TILE_RUNS = 16, 64  # in a tile of `_importance`


@triton.jit
def _run_scores(
    q_means: tl.tensor, k_means: tl.tensor, reach: tl.tensor, run: tl.tensor, valid_runs: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    keys = tl.load(k_means + run[:, None] * q_means.shape[1] + tl.arange(0, q_means.shape[1])[None, :])
    return tl.dot(q_means, keys.T) * factor + tl.load(reach + run, mask=run < valid_runs, other=float("-inf"))[None, :]


@triton.jit(do_not_specialize=["rows", "parts"])
def _importance(
    q_means: tl.tensor,
    k_means: tl.tensor,
    numbers: tl.tensor,
    counts: tl.tensor,
    importance: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    runs: tl.tensor,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """The log importance of each key block to each query block.

    Estimate the attention weight from each part (32 queries) to each run (64 keys), and multiply it by the standard
    deviation of the run's values. A pair of blocks takes the highest of its products.
    """
    PARTS: tl.constexpr = ROWS * _PARTS_IN_BLOCK
    COLUMNS: tl.constexpr = RUNS // RUNS_IN_BLOCK
    head, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS
    part = first * _PARTS_IN_BLOCK + tl.arange(0, PARTS)[:, None]
    q_means += (head * parts + part) * PADDED_DIM + tl.arange(0, PADDED_DIM)[None, :]
    means = tl.load(q_means, mask=part < tl.load(counts) * _PARTS_IN_BLOCK, other=0.0)
    k_means, reach = k_means + head * runs * PADDED_DIM, numbers + (head * 3 + 1) * runs
    valid_runs, factor = tl.load(counts + 1) * RUNS_IN_BLOCK, tl.full([], scale, tl.float32) * LOG2_E

    largest, total = tl.full([PARTS], -1e38, tl.float32), tl.zeros([PARTS], tl.float32)
    for tile in range(tl.cdiv(valid_runs, RUNS)):
        scores = _run_scores(means, k_means, reach, tile * RUNS + tl.arange(0, RUNS), valid_runs, factor)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        total = total * tl.exp2(largest - new_largest) + tl.sum(tl.exp2(scores - new_largest[:, None]), 1)
        largest = new_largest
    log_total = largest + tl.log2(tl.maximum(total, 1.0))

    row = first + tl.arange(0, ROWS)[:, None]
    importance += (head * rows + row) * (runs // RUNS_IN_BLOCK) + tl.arange(0, COLUMNS)[None, :]
    for tile in range(tl.cdiv(valid_runs, RUNS)):
        run = tile * RUNS + tl.arange(0, RUNS)
        scores = _run_scores(means, k_means, reach, run, valid_runs, factor) - log_total[:, None]
        scores += tl.load(reach + runs + run, mask=run < valid_runs, other=0.0)[None, :]
        # Take the maximum over parts and runs. A sum would underflow beside an outlier, and is hardly better.
        best = tl.max(
            tl.max(scores.reshape(PARTS, COLUMNS, RUNS_IN_BLOCK), 2).reshape(ROWS, _PARTS_IN_BLOCK, COLUMNS), 1
        )
        tl.store(importance + tile * COLUMNS, best, mask=row < rows)


@triton.jit
def coarse(importance: tl.tensor) -> tl.tensor:
    """The importance as a signed integer of `_IMPORTANCE_BITS` bits, in the same order."""
    bits = importance.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> (32 - _IMPORTANCE_BITS)


@triton.jit
def _largest(importance: tl.tensor, eligible: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Top-k by radix search. It marks exactly `count` eligible entries, even among NaNs. Ties go to the first."""
    rank, least = tl.where(eligible, coarse(importance) + _TOP_BIT, -1), count * 0
    for bit in range(_IMPORTANCE_BITS):
        trial = least + (_TOP_BIT >> bit)
        least = tl.where(tl.sum((rank >= trial).to(tl.int32)) >= count, trial, least)
    spare = count - tl.sum((rank > least).to(tl.int32))
    return (rank > least) | ((rank == least) & (tl.cumsum((rank == least).to(tl.int32), 0) <= spare))


@triton.jit(do_not_specialize=["heads", "rows", "is_16_bit"], do_not_specialize_on_alignment=["chosen", "in_16_bits"])
def _keep(
    importance: tl.tensor,
    numbers: tl.tensor,
    counts: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    start_order: tl.tensor,
    log_weights: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    runs: tl.tensor,
    slots: tl.tensor,
    is_16_bit: tl.tensor,
    COLUMNS: tl.constexpr,
    SPLIT: tl.constexpr,
    chosen: "tl.tensor | None" = None,
    log_gains: "tl.tensor | None" = None,
    costs: "tl.tensor | None" = None,
    radial_levels: "tl.tensor | None" = None,
    radial_starts: "tl.tensor | None" = None,
    in_16_bits: "tl.tensor | None" = None,
) -> None:
    """Write one row's kept tiles, and the log-weights of its summaries. A block is `SPLIT` tiles wide.

    The row of a head that runs in the other precision starts as -1, so the attention kernel passes over it.
    The last arguments are a `Decision`. As one tuple, a slice that does not start on 16 bytes would compile this again.
    """
    entry = tl.program_id(0)
    head, row, column = entry // rows, entry % rows, tl.arange(0, COLUMNS)
    q_blocks, k_blocks, count = tl.load(counts), tl.load(counts + 1), tl.load(counts + 2)
    columns, is_exact, exact_rows = tl.cdiv(tl.load(counts + 3), BLOCK), row >= q_blocks, rows - q_blocks
    head_turn, log_gain, own_entry = head, 0.0, entry
    before = (head * q_blocks + tl.minimum(row, q_blocks)) * count  # the video's blocks that earlier rows keep
    if chosen is not None:
        own_entry = tl.where(tl.load(in_16_bits + head) == is_16_bit, entry, -1)
        option = tl.load(chosen + head)
        log_gain = tl.load(log_gains + head * 2 * LEVELS + option)
        other, cost = tl.arange(0, _MOST_HEADS), tl.load(costs + option)
        other_costs = tl.load(
            costs + tl.load(chosen + other, mask=other < heads, other=0), mask=other < heads, other=-1
        )
        head_turn = tl.sum(((other_costs > cost) | ((other_costs == cost) & (other < head))).to(tl.int32))
        count = cost // tl.maximum(q_blocks, 1)
        before = tl.sum(tl.where(other < head, other_costs, 0))
        if option >= LEVELS:
            before += tl.load(radial_starts + (option - LEVELS) * (q_blocks + 1) + tl.minimum(row, q_blocks))
        else:
            before += tl.minimum(row, q_blocks) * count

    start = before + head * (q_blocks * (columns - k_blocks) + exact_rows * columns)
    start += tl.minimum(row, q_blocks) * (columns - k_blocks) + tl.maximum(row - q_blocks, 0) * columns
    tl.store(indptr + entry, start * SPLIT)
    # The long rows of all heads start first, so that none is left running alone at the end.
    turn = tl.where(is_exact, head * exact_rows + row - q_blocks, heads * exact_rows + head_turn * q_blocks + row)
    tl.store(start_order + turn, own_entry)
    if (own_entry < 0) & (is_16_bit != 0):  # the 8-bit pass comes first, and its blocks are read for all heads
        return

    is_video = (column < k_blocks) & (row < q_blocks)
    own = tl.load(importance + entry.to(tl.int64) * (runs // RUNS_IN_BLOCK) + column, mask=is_video, other=0.0)
    kept = _largest(own, column < k_blocks, count)
    if chosen is not None:
        level = tl.load(radial_levels + row * k_blocks + column, mask=is_video & (option >= LEVELS), other=0)
        kept = tl.where(option >= LEVELS, level <= option - LEVELS, kept)
    kept = (kept | ~is_video) & (column < columns)

    place = start + tl.cumsum(kept.to(tl.int32), 0) - 1
    for piece in tl.static_range(SPLIT):
        tl.store(indices + place * SPLIT + piece, column * SPLIT + piece, mask=kept)
    if entry == heads * rows - 1:
        tl.store(indptr + entry + 1, (start + tl.sum(kept.to(tl.int32))) * SPLIT)

    run = RUNS_IN_BLOCK * column[:, None] + tl.arange(0, RUNS_IN_BLOCK)[None, :]
    weights = tl.load(numbers + head * 3 * runs + run, mask=run < slots) + log_gain
    weights = tl.where((kept | ~is_video)[:, None], float("-inf"), weights)
    tl.store(log_weights + entry.to(tl.int64) * slots + run, weights, mask=run < slots)


def importance_of(ordering: Ordering, runs: Runs, rows: int, scale: float) -> Tensor:
    """Float32 `[heads, rows, columns]`, defined within the sorted blocks."""
    (heads, parts, padded_dim), run_count = ordering.q_means.shape, runs.numbers.shape[2]
    importance = runs.numbers.new_empty((heads, rows, run_count * method.RUN // method.BLOCK))
    inputs = ordering.q_means, runs.vectors[2], runs.numbers, ordering.counts
    _importance[(ceil_div(rows, _TILE_ROWS), heads)](
        *inputs, importance, scale, rows, parts, run_count, _TILE_ROWS, _TILE_RUNS, padded_dim, enable_fp_fusion=True
    )
    return importance


def row_launch(importance: Tensor) -> dict[str, int]:
    """For a kernel that holds one row of `importance` in a program."""
    columns = 1 << (importance.shape[2] - 1).bit_length()
    return {"COLUMNS": columns, "num_warps": min(max(1, columns // 512), 16)}


def choose(
    importance: Tensor, runs: Runs, counts: Tensor, slots: int, width: int, decision: Decision | None, is_16_bit: bool
) -> tuple[Tiles, Tensor]:
    """The kept tiles, whose `order` covers all heads, and the summaries' log-weights, `[heads, rows, slots]`.

    Without a `decision`, every row keeps the number of blocks that `counts` has. With one, only the heads that it
    gives to a kernel of this precision will run.
    """
    (heads, rows, _), split = importance.shape, method.BLOCK // width
    indptr, indices, order = (
        counts.new_empty(size) for size in (heads * rows + 1, importance.numel() * split, (heads, rows))
    )
    log_weights, sizes = importance.new_empty((heads, rows, slots)), (heads, rows, runs.numbers.shape[2], slots)
    _keep[(heads * rows,)](
        importance,
        runs.numbers,
        counts,
        indptr,
        indices,
        order,
        log_weights,
        *sizes,
        int(is_16_bit),
        SPLIT=split,
        **(decision._asdict() if decision else {}),
        **row_launch(importance),
        enable_fp_fusion=True,
    )
    return Tiles(indptr, indices, order, method.BLOCK, width, per_head=True), log_weights

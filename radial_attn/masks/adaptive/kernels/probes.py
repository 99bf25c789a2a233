"""Attend from the probes to each key block and to each summary on its own, so that any set of them can be summed.

The values are first *sketched*: projected onto `SKETCH` random directions, which keeps lengths right on average. A
block's output for a probe is then small enough to store. Each tile of probes has its own directions.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.kernels.common.launch import SUMMARY_TILE, Slope
from radial_attn.kernels.common.rows import LOG2_E
from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.summaries import Runs
from radial_attn.masks.adaptive.kernels.tokens import BLOCK, PROBE_TILE, PROBES, SKETCH

_TILES = tl.constexpr(method.PROBES // method.PROBE_TILE)
_SUMMARY_TILE = tl.constexpr(SUMMARY_TILE)


class Pieces(NamedTuple):
    """Logs are in base 2."""

    block_logs: Tensor  # float32 [heads, probes, columns]: the log-sum-exp of the scores within a block
    block_outputs: Tensor  # [heads, probes, columns, sketch]
    run_logs: Tensor  # float32 [heads, probes, runs]: a summary's score, with its log-weight
    run_values: Tensor  # [heads, tiles of probes, runs, sketch]
    moves: Tensor  # float32 [heads, probes, sketch]: what the slope adds to each summary's value


@triton.jit
def load_rows(x: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Rows of a contiguous matrix."""
    return tl.load(x + first * WIDTH + (tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]))


@triton.jit
def _probe_blocks(
    queries: tl.tensor,
    kv: tl.tensor,
    counts: tl.tensor,
    sketch: tl.tensor,
    wanted: tl.tensor,
    block_logs: tl.tensor,
    block_outputs: tl.tensor,
    scale: tl.tensor,
    columns: tl.tensor,
    PADDED_DIM: tl.constexpr,
) -> None:
    """A program owns one block of keys. It is done with V before it loads K, so that three programs fit an SM.

    It sketches V in the directions of all tiles at once. Triton 3.6 miscompiles a narrower product here.
    """
    column, head, length = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.load(counts + 3)
    if (tl.load(wanted + head) == 0) | (column * BLOCK >= length):
        return
    values = load_rows(kv, ((tl.num_programs(1) + head) * tl.num_programs(0) + column) * BLOCK, BLOCK, PADDED_DIM)
    values = tl.dot(values, load_rows(sketch, 0, PADDED_DIM, _TILES * SKETCH)).to(values.dtype)
    keys = load_rows(kv, (head * tl.num_programs(0) + column) * BLOCK, BLOCK, PADDED_DIM)
    factor = tl.full([], scale, tl.float32) * LOG2_E
    for tile in range(_TILES):
        first = head * PROBES + tile * PROBE_TILE
        products = tl.dot(load_rows(queries, first, PROBE_TILE, PADDED_DIM), keys.T)
        if (column + 1) * BLOCK > length:
            products = tl.where(tl.arange(0, BLOCK)[None, :] < length - column * BLOCK, products, float("-inf"))
        largest = tl.max(products, 1) * factor
        weights = tl.exp2(products * factor - largest[:, None])
        total, outputs = tl.sum(weights, 1), tl.dot(weights.to(keys.dtype), values)
        outputs = tl.where(tl.arange(0, _TILES * SKETCH)[None, :] // SKETCH == tile, outputs, 0.0)
        outputs = tl.sum(outputs.reshape(PROBE_TILE, _TILES, SKETCH), 1) * (1.0 / total)[:, None]
        at = (first + tl.arange(0, PROBE_TILE)) * columns + column
        tl.store(block_logs + at, largest + tl.log2(total))
        tl.store(block_outputs + at[:, None] * SKETCH + tl.arange(0, SKETCH)[None, :], outputs)


@triton.jit(do_not_specialize=["has_slope"])
def _probe_summaries(
    queries: tl.tensor,
    vectors: tl.tensor,
    numbers: tl.tensor,
    slope: tl.tuple,
    has_slope: tl.tensor,
    sketch: tl.tensor,
    wanted: tl.tensor,
    run_logs: tl.tensor,
    run_values: tl.tensor,
    moves: tl.tensor,
    scale: tl.tensor,
    runs: tl.tensor,
    PADDED_DIM: tl.constexpr,
) -> None:
    """The last program of a tile of probes has no summaries, and applies the slope."""
    first_run, tile, head = tl.program_id(0) * _SUMMARY_TILE, tl.program_id(1), tl.program_id(2).to(tl.int64)
    if tl.load(wanted + head) == 0:
        return
    first, direction, channel = (
        head * PROBES + tile * PROBE_TILE,
        tl.arange(0, SKETCH)[None, :],
        tl.arange(0, PADDED_DIM),
    )
    q, probe = load_rows(queries, first, PROBE_TILE, PADDED_DIM), first + tl.arange(0, PROBE_TILE)[:, None]
    own_sketch = tl.load(sketch + channel[:, None] * (_TILES * SKETCH) + tile * SKETCH + direction)
    if first_run < runs:
        run = first_run + tl.arange(0, _SUMMARY_TILE)
        keys = load_rows(vectors, head * runs + first_run, _SUMMARY_TILE, PADDED_DIM)
        scores = tl.dot(q, keys.T) * (tl.full([], scale, tl.float32) * LOG2_E)
        tl.store(run_logs + probe * runs + run[None, :], scores + tl.load(numbers + head * 3 * runs + run)[None, :])
        values = load_rows(vectors, (tl.num_programs(2) + head) * runs + first_run, _SUMMARY_TILE, PADDED_DIM)
        targets = run_values + ((head * _TILES + tile) * runs + run[:, None]) * SKETCH + direction
        tl.store(targets, tl.dot(values, own_sketch))
    else:
        moved = tl.dot(q, load_rows(slope[0], head * PADDED_DIM, PADDED_DIM, PADDED_DIM))
        moved -= tl.load(slope[1] + head * PADDED_DIM + channel)[None, :]
        moved *= tl.rsqrt(tl.sum(moved * moved, 1) + 1.0)[:, None]
        sketched = tl.dot(moved.to(q.dtype), own_sketch) * tl.load(slope[2] + head)
        tl.store(moves + probe * SKETCH + direction, tl.where(has_slope != 0, sketched, 0.0))


def attend_in_pieces(
    queries: Tensor,
    runs: Runs,
    slope: Slope,
    sketch: Tensor,
    counts: Tensor,
    scale: float,
    wanted: Tensor,
    has_slope: bool,
) -> Pieces:
    """For the heads that have a 1 in `wanted`. `sketch` is `[padded dim, tiles of probes * SKETCH]`."""
    (heads, probes, padded_dim), run_count = queries.shape, runs.numbers.shape[2]
    columns = run_count // (method.BLOCK // method.RUN)
    pieces = Pieces(
        runs.numbers.new_empty((heads, probes, columns)),
        queries.new_empty((heads, probes, columns, method.SKETCH)),
        runs.numbers.new_empty((heads, probes, run_count)),
        queries.new_empty((heads, _TILES.value, run_count, method.SKETCH)),
        runs.numbers.new_empty((heads, probes, method.SKETCH)),
    )
    inputs = queries, runs.kv, counts, sketch, wanted
    _probe_blocks[runs.kv.shape[2] // method.BLOCK, heads](
        *inputs, *pieces[:2], scale, columns, padded_dim, num_stages=1, enable_fp_fusion=True
    )
    summaries = runs.vectors, runs.numbers, tuple(slope), int(has_slope)
    _probe_summaries[run_count // SUMMARY_TILE + 1, _TILES.value, heads](
        queries, *summaries, sketch, wanted, *pieces[2:], scale, run_count, padded_dim, enable_fp_fusion=True
    )
    return pieces

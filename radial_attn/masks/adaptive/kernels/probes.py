"""Attend from the probes to each key block and to each summary on its own, so that any set of them can be summed.

The values are first *sketched*: projected onto `SKETCH` random directions, which keeps lengths right on average. A
block's output for a probe is then small enough to store. Each tile of probes has its own directions.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.grid import ceil_div
from radial_attn.kernels.common.launch import SUMMARY_TILE, Slope
from radial_attn.kernels.common.rows import LOG2_E
from radial_attn.kernels.portable.tiles import HeadSlice, load_tile, source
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
def _probe_block(
    q: tl.tensor,
    sketch: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    factor: tl.tensor,
    valid: "tl.tensor | None",
    SKETCH_FIRST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The log-sum-exp and the sketched output within one block, of whose keys the first `valid` count."""
    QUERIES: tl.constexpr = q.shape[0]
    products = tl.dot(q, keys.T)
    if valid is not None:
        products = tl.where(tl.arange(0, BLOCK)[None, :] < valid, products, float("-inf"))
    largest = tl.max(products, 1) * factor
    weights = tl.exp2(products * factor - largest[:, None])
    total = tl.sum(weights, 1)
    if SKETCH_FIRST:
        outputs = tl.dot(weights.to(q.dtype), tl.dot(values, sketch).to(q.dtype)) * (1.0 / total)[:, None]
    else:
        outputs = tl.dot((tl.dot(weights.to(q.dtype), values) * (1.0 / total)[:, None]).to(q.dtype), sketch)
    is_own = tl.arange(0, QUERIES)[:, None] // PROBE_TILE == tl.arange(0, sketch.shape[1])[None, :] // SKETCH
    outputs = tl.where(is_own, outputs, 0.0).reshape(QUERIES, QUERIES // PROBE_TILE, SKETCH)
    return largest + tl.log2(total), tl.sum(outputs, 1)


@triton.jit
def _probe_blocks(
    queries: tl.tensor,
    kv: "Any",
    counts: tl.tensor,
    sketch: tl.tensor,
    wanted: tl.tensor,
    block_logs: tl.tensor,
    block_outputs: tl.tensor,
    scale: tl.tensor,
    columns: tl.tensor,
    QUERIES: tl.constexpr,
    CHUNK: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TMA: tl.constexpr,
    SKETCH_FIRST: tl.constexpr,
) -> None:
    """A program runs `QUERIES` probes over `CHUNK` blocks. `kv` has the keys and the values as a batch of two."""
    head, length, start = tl.program_id(2), tl.load(counts + 3), tl.program_id(1) * CHUNK
    if (tl.load(wanted + head) == 0) | (start * BLOCK >= length):
        return
    WIDTH: tl.constexpr = QUERIES // PROBE_TILE * SKETCH
    first, factor = head.to(tl.int64) * PROBES + tl.program_id(0) * QUERIES, tl.full([], scale, tl.float32) * LOG2_E
    q, direction = load_rows(queries, first, QUERIES, PADDED_DIM), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    own_sketch = tl.load(sketch + tl.arange(0, PADDED_DIM)[:, None] * (_TILES * SKETCH) + direction[None, :])
    k, v, at = HeadSlice(kv, head * 0, head), HeadSlice(kv, head * 0 + 1, head), tl.arange(0, QUERIES) * columns
    block_logs += first * columns + at
    block_outputs += first * columns * SKETCH + (at[:, None] * SKETCH + tl.arange(0, SKETCH)[None, :])
    last = length // BLOCK
    for turn in range(tl.minimum(CHUNK, last - start)):
        column = start + turn
        keys = load_tile(k, column * BLOCK, None, BLOCK, PADDED_DIM, PADDED_DIM, TMA)
        values = load_tile(v, column * BLOCK, None, BLOCK, PADDED_DIM, PADDED_DIM, TMA)
        log_sum, outputs = _probe_block(q, own_sketch, keys, values, factor, None, SKETCH_FIRST)
        tl.store(block_logs + column, log_sum)
        tl.store(block_outputs + column * SKETCH, outputs)
    if (last < start + CHUNK) & (last * BLOCK < length):
        keys = load_tile(k, last * BLOCK, None, BLOCK, PADDED_DIM, PADDED_DIM, TMA)
        values = load_tile(v, last * BLOCK, None, BLOCK, PADDED_DIM, PADDED_DIM, TMA)
        log_sum, outputs = _probe_block(q, own_sketch, keys, values, factor, length % BLOCK, SKETCH_FIRST)
        tl.store(block_logs + last, log_sum)
        tl.store(block_outputs + last * SKETCH, outputs)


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
    arch: int,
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
    tune = TUNE["blocks"]
    kv = source(runs.kv.transpose(1, 2), method.BLOCK, padded_dim, tune["TMA"])
    _probe_blocks[probes // tune["QUERIES"], ceil_div(runs.kv.shape[2], method.BLOCK * tune["CHUNK"]), heads](
        queries,
        kv,
        counts,
        sketch,
        wanted,
        *pieces[:2],
        scale,
        columns,
        PADDED_DIM=padded_dim,
        **tune,
        enable_fp_fusion=True,
    )
    inputs = queries, runs.vectors, runs.numbers, tuple(slope), int(has_slope), sketch, wanted
    _probe_summaries[run_count // SUMMARY_TILE + 1, _TILES.value, heads](
        *inputs, *pieces[2:], scale, run_count, padded_dim, enable_fp_fusion=True
    )
    return pieces


TUNE = {"blocks": dict(QUERIES=128, CHUNK=16, TMA=False, SKETCH_FIRST=False, num_warps=8, num_stages=2)}

"""Block-sparse attention for Hopper (sm90), warp-specialised in Gluon.

A program owns one tile of queries in one head. One warp loads the row's K and V tiles by TMA (`_producer`). Each
warpgroup owns 64 of the queries (`_consumer`), and runs the loop of `mainloop.py` or `int8_mainloop.py`. Any summaries
follow the row's keys as a few more tiles.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from radial_attn.kernels.common.gluon import HeadRows, Shared, head_rows_of, overflowed, per_row, sync_threads
from radial_attn.kernels.common.int8_products import Tables, tables_of
from radial_attn.kernels.common.launch import SIZE_ARGUMENTS, Reordering, Summaries, Tiles, new_lse
from radial_attn.kernels.common.quantize import quantize_keys, rotation_matrix
from radial_attn.kernels.common.quantize_values import quantize_keys_and_values
from radial_attn.kernels.common.rows import LN_2, LOG2_E, Row, is_skipped, own_tile, read_row, valid_keys
from radial_attn.kernels.configs import SM90_STAGES
from radial_attn.kernels.sm90.int8_mainloop import int8_mainloop
from radial_attn.kernels.sm90.int8_operands import (
    Int8Operands,
    mean_products,
    new_operands,
    rotation_steps,
    round_queries,
)
from radial_attn.kernels.sm90.mainloop import mainloop
from radial_attn.kernels.sm90.pipeline import (
    Descriptor,
    Pipeline,
    consumer_wait,
    new_barriers,
    new_pipeline,
    new_tiles,
    producer_load,
    stage_matrix,
    store_epilogue,
    warp_specialize,
)
from radial_attn.kernels.sm90.reordering import gather_queries, scatter_output
from radial_attn.kernels.sm90.summaries import SummaryTiles, summary_steps
from radial_attn.kernels.sm90.tiles import aligned_like, descriptor, launch_options, pad_dim, product_layout

_STAGES = gl.constexpr(SM90_STAGES)


class _Pipelines(NamedTuple):
    q: Pipeline  # a stage for each warpgroup, which later stages its output there
    k: Pipeline
    v: Pipeline
    votes: Shared  # for each warpgroup, whether it needs a second pass
    voted: Shared
    int8: Int8Operands


class _TileCoord(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    kv_head: gl.tensor
    token: gl.tensor  # the first query


@gluon.jit
def _producer(
    sources: gl.tuple,
    rotation: Descriptor,
    pipelines: _Pipelines,
    coord: _TileCoord,
    row: Row,
    summaries: SummaryTiles,
    LOADS_Q: gl.constexpr,
) -> None:
    """The producer warp."""
    for group in gl.static_range(gl.constexpr(pipelines.q.tiles.shape[0] if LOADS_Q else 0)):
        producer_load(pipelines.q, group, sources[0], coord.batch, coord.head, coord.token + 64 * group)
    if len(pipelines.int8) > 0:
        KEYS: gl.constexpr = rotation.block_shape[2]
        for i in gl.static_range(rotation_steps(KEYS, rotation.block_shape[3])):
            producer_load(pipelines.int8.wide, i, rotation, 0, 0, i * KEYS)
    _produce_row(sources, pipelines, coord, row, summaries, 0)
    if pipelines.q.tiles.dtype == gl.bfloat16:  # noqa: SIM102 (decided at compile time)
        if _second_pass_wanted(pipelines):
            _produce_row(sources, pipelines, coord, row, summaries, 1)


@gluon.jit
def _produce_row(
    sources: gl.tuple, pipelines: _Pipelines, coord: _TileCoord, row: Row, summaries: SummaryTiles, PASS: gl.constexpr
) -> None:
    k, v, batch, head = sources[1], sources[2], coord.batch, coord.kv_head
    KEYS: gl.constexpr = k.block_shape[2]
    INT8: gl.constexpr = k.dtype == gl.int8
    V_ROWS: gl.constexpr = v.block_shape[2]  # in 8 bits, V is transposed
    k_step = PASS * (row.count + 1 + summary_steps(summaries))
    v_step = PASS * (row.count + 1) if INT8 else k_step
    # In 8 bits, K and V were stored with the edge window already shifted.
    producer_load(pipelines.k, k_step, k, batch, head, row.edge * KEYS if INT8 else row.edge_at)
    v_at = row.edge * V_ROWS if INT8 else row.edge_at
    for j in range(row.count):  # K runs one tile ahead of V, as the warpgroups do
        column = gl.load(row.inner + j)
        producer_load(pipelines.k, k_step + j + 1, k, batch, head, column * KEYS)
        producer_load(pipelines.v, v_step + j, v, batch, head, v_at)
        v_at = column * V_ROWS
    producer_load(pipelines.v, v_step + row.count, v, batch, head, v_at)
    if len(summaries) > 0:
        k_step += row.count + 1
        values = pipelines.int8.wide if INT8 else pipelines.v
        v_step = rotation_steps(KEYS, k.block_shape[3]) + PASS * summary_steps(summaries) if INT8 else k_step
        for j in range(summaries.count):
            producer_load(pipelines.k, k_step + j, sources[3], batch, head, j * KEYS)
            producer_load(values, v_step + j, sources[4], batch, head, j * KEYS)
        if len(summaries.slope) > 0:
            producer_load(values, v_step + summaries.count, sources[5], batch, coord.head, 0)
            producer_load(pipelines.k, k_step + summaries.count, sources[3], batch, head, 0)


@gluon.jit
def _consume_row(
    q: gl.tensor,
    q_tile: Shared,
    factor: gl.tensor,
    pipelines: _Pipelines,
    row: Row,
    summaries: SummaryTiles,
    PASS: gl.constexpr,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    k, v = pipelines.k, pipelines.v
    if q.dtype == gl.int8:
        return int8_mainloop(q, q_tile, factor, k, v, pipelines.int8, row, summaries, PASS, FROZEN)
    else:
        return mainloop(q, factor, k, v, row, summaries, PASS * (row.count + 1 + summary_steps(summaries)), FROZEN)


@gluon.jit
def _consumer(
    out: Descriptor,
    lse: gl.tensor,
    q_tokens: gl.tensor,
    scale: gl.tensor,
    pipelines: _Pipelines,
    coord: _TileCoord,
    row: Row,
    summaries: SummaryTiles,
    gathered: HeadRows,
    DIM: gl.constexpr,
    STORES_LSE: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """A consumer warpgroup: the output and log-sum-exp of 64 queries."""
    KEYS: gl.constexpr = pipelines.k.tiles.shape[3]
    ROWS: gl.constexpr = gl.SliceLayout(1, product_layout(KEYS))
    if len(gathered) > 0:
        q_tile = stage_matrix(pipelines.q, GROUP)
        gather_queries(q_tile, gathered, coord.token + 64 * GROUP, q_tokens, DIM)
    else:
        q_tile = consumer_wait(pipelines.q, GROUP)
    factor = gl.full([64], LOG2_E, gl.float32, ROWS) * scale  # turns each row's products into base-2 scores
    if pipelines.k.tiles.dtype == gl.int8:
        q, step = round_queries(q_tile, pipelines.int8.wide)
        factor *= gl.convert_layout(step, ROWS)
        if STORES_LSE:
            shift = gl.convert_layout(mean_products(q_tile, pipelines.int8.tables.k_mean), ROWS) * scale
    else:
        q, shift = q_tile, 0.0

    FROZEN: gl.constexpr = q_tile.dtype == gl.bfloat16  # float16 weights lack the range
    acc, row_sum, row_max = _consume_row(q, q_tile, factor, pipelines, row, summaries, 0, FROZEN)
    if FROZEN:
        _vote(pipelines, overflowed(acc, row_sum), GROUP)
        if _second_pass_wanted(pipelines):
            acc, row_sum, row_max = _consume_row(q, q_tile, factor, pipelines, row, summaries, 1, False)

    token = coord.token + 64 * GROUP
    result = acc * per_row(gl.where(row_sum == 0, 0.0, 1.0 / row_sum), acc)
    if len(gathered) > 0:
        scatter_output(q_tile, result, gathered, token, q_tokens, DIM)
    else:
        store_epilogue(pipelines.q, GROUP, result, out, coord.batch, coord.head, token)
    if STORES_LSE:
        query = token + gl.arange(0, 64, ROWS)
        gl.store(lse + query, (row_max + gl.log2(row_sum)) * LN_2 + shift, mask=query < q_tokens)


@gluon.jit
def _vote(pipelines: _Pipelines, wanted: gl.tensor, GROUP: gl.constexpr) -> None:
    pipelines.votes.index(GROUP).store(gl.full([1], wanted, gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
    sync_threads()  # one thread arrives for all, so the store must be done
    mbarrier.arrive(pipelines.voted)


@gluon.jit
def _second_pass_wanted(pipelines: _Pipelines) -> gl.tensor:
    """The warpgroups share their K and V tiles, so all make a second pass if one must."""
    mbarrier.wait(pipelines.voted, 0)
    wanted = 0
    for group in gl.static_range(gl.constexpr(pipelines.votes.shape[0])):
        wanted |= gl.max(pipelines.votes.index(group).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
    return wanted != 0


@gluon.jit(do_not_specialize=[*SIZE_ARGUMENTS, "q_block"])
def attention_kernel(
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    out: Descriptor,
    lse: gl.tensor,
    int8_tables: gl.tuple,
    rotation: Descriptor,
    scale: gl.tensor,
    indptr: gl.tensor,
    indices: gl.tensor,
    order: gl.tensor,
    kv_lengths: gl.tensor,
    has_lengths: gl.tensor,
    rows: gl.tensor,
    head_rows: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    q_tokens: gl.tensor,
    kv_tokens: gl.tensor,
    GROUPS: gl.constexpr,
    summary_k: Descriptor = None,
    summary_v: Descriptor = None,
    summary_scales: gl.tensor = None,
    log_weights: gl.tensor = None,
    summary_count: gl.tensor = 0,
    q_block: gl.tensor = 0,
    slope_matrix: Descriptor = None,
    slope_offset: gl.tensor = None,
    slope_size: gl.tensor = None,
    reordering: gl.tuple = (),
    DIM: gl.constexpr = 0,
    STORES_LSE: gl.constexpr = True,
) -> None:
    KEYS: gl.constexpr = k.block_shape[2]
    if len(reordering) > 0:  # noqa: SIM102 (decided at compile time)
        if is_skipped(order, gl.program_id(0)):
            return
    batch_head, batch, head, q_tile = own_tile(order, gl.program_id(0), rows, head_rows, heads, len(reordering) > 0)
    if len(reordering) > 0:
        q, out = summary_v, summary_v  # for their dtype and layout alone
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    row = read_row(indptr, indices, head * head_rows + q_tile, length, KEYS)
    coord = _TileCoord(batch, head, head // group, q_tile * 64 * GROUPS)
    lse += batch_head.to(gl.int64) * q_tokens
    sources: gl.tuple = (q, k, v)
    summaries: gl.tuple = ()
    if log_weights is not None:
        log_weights += (batch_head.to(gl.int64) * gl.cdiv(q_tokens, q_block) + coord.token // q_block) * summary_count
        summary_scales += batch_head // group * (summary_count // KEYS)
        sources = q, k, v, summary_k, summary_v
        summaries = SummaryTiles(summary_count // KEYS, log_weights, summary_scales, ())
    if slope_matrix is not None:
        slope = slope_offset + head * k.block_shape[3], slope_size + head
        sources = q, k, v, summary_k, summary_v, slope_matrix
        summaries = SummaryTiles(summary_count // KEYS, log_weights, summary_scales, slope)

    int8: gl.tuple = ()
    if k.dtype == gl.int8:
        tables = tables_of(int8_tables, batch_head // group, gl.cdiv(kv_tokens, KEYS), k.block_shape[3])
        int8 = new_operands(tables, rotation, GROUPS)
    pipelines = _Pipelines(
        Pipeline(new_tiles(q, GROUPS, 64), (), ()) if len(reordering) > 0 else new_pipeline(q, GROUPS, 1),
        new_pipeline(k, _STAGES, GROUPS),
        new_pipeline(v, _STAGES, GROUPS),
        gl.allocate_shared_memory(gl.int32, [GROUPS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_barriers(1, GROUPS).index(0) if q.dtype == gl.bfloat16 else (),
        int8,
    )
    gathered = head_rows_of(reordering, head) if len(reordering) > 0 else ()
    warp_specialize(
        _consumer,
        (
            out,
            lse,
            q_tokens,
            scale,
            pipelines,
            coord,
            row,
            summaries,
            gathered,
            gl.constexpr(DIM),
            gl.constexpr(STORES_LSE),
        ),
        _producer,
        (
            sources,
            rotation if len(int8) > 0 else (),
            pipelines,
            coord,
            row,
            summaries,
            gl.constexpr(len(reordering) == 0),
        ),
        GROUPS,
    )


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiles: Tiles,
    kv_lengths: Tensor | None,
    scale: float,
    int8: bool,
    summaries: Summaries | None = None,
    reordering: Reordering | None = None,
) -> tuple[Tensor, Tensor]:
    """Tiles are 64 or 128 on each side, and the head size is at most 128."""
    batch, _, heads, dim = q.shape
    padded_dim = pad_dim(dim)
    stores_lse = reordering is None or reordering.needs_lse
    out, lse = aligned_like(q) if reordering is None else reordering.out, new_lse(q if stores_lse else q[:, :1])
    keys, values, tables = k, v, None
    if int8:
        keys, values, tables = quantize_keys_and_values(k, v, kv_lengths, tiles.width, padded_dim, torch.float8_e4m3fn)
    attention_kernel[(batch * heads * tiles.rows,)](
        descriptor(q, 64, padded_dim) if reordering is None else None,
        descriptor(keys, tiles.width, padded_dim),
        descriptor(values, padded_dim, tiles.width) if int8 else descriptor(v, tiles.width, padded_dim),
        descriptor(out, 64, padded_dim) if reordering is None else None,
        lse,
        tables or (),
        descriptor(rotation_matrix(q, padded_dim), tiles.width, padded_dim) if int8 else None,
        scale,
        **tiles.arguments(q, k, kv_lengths),
        **launch_options(tiles),
        **_summary_arguments(summaries, tiles.width, padded_dim, Tables(*tables).k_mean if tables else None),
        **({} if reordering is None else {"reordering": reordering.argument(q), "DIM": dim, "STORES_LSE": stores_lse}),
    )
    return out.contiguous() if reordering is None else out, lse


def _summary_arguments(
    summaries: Summaries | None, width: int, padded_dim: int, int8_mean: Tensor | None
) -> dict[str, object]:
    if summaries is None:
        return {}
    keys, scales = summaries.k, summaries.log_weights  # only int8 reads the scales
    if int8_mean is not None:
        keys, scales, _ = quantize_keys(keys, None, width, padded_dim, int8_mean)
    slope: dict[str, object] = {}
    if summaries.slope is not None:
        matrix, offset, size = summaries.slope
        offset = offset if offset.shape[1] == padded_dim else F.pad(offset, (0, padded_dim - offset.shape[1]))
        slope = {
            "slope_matrix": descriptor(matrix.transpose(0, 1)[None], width, padded_dim),
            "slope_offset": offset,
            "slope_size": size,
        }
    return {
        **slope,
        "summary_k": descriptor(keys, width, padded_dim),
        "summary_v": descriptor(summaries.v, width, padded_dim),
        "summary_scales": scales,
        "log_weights": summaries.log_weights,
        "summary_count": summaries.k.shape[1],
        "q_block": summaries.q_block,
    }

"""Block-sparse attention in Gluon, with Q in shared memory. A program owns one tile of queries, or half of one."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from radial_attn.kernels.common.gluon import Shared, head_rows_of, overflowed
from radial_attn.kernels.common.int8_products import Tables, tables_of
from radial_attn.kernels.common.launch import SIZE_ARGUMENTS, Reordering, Tiles, new_lse, tma_geometry
from radial_attn.kernels.common.quantize import quantize_queries
from radial_attn.kernels.common.quantize_values import quantize_keys_and_values
from radial_attn.kernels.common.rows import LN_2, LOG2_E, Row, is_skipped, own_tile, read_row, valid_keys
from radial_attn.kernels.configs import Build
from radial_attn.kernels.sm80 import int8_mainloop
from radial_attn.kernels.sm80.mainloop import WARPS, Stream, mainloop
from radial_attn.kernels.sm80.tiles import copy_layout, new_tile, product_layout


@gluon.jit
def _head_of(source: gl.tuple, batch: gl.tensor, head: gl.tensor) -> gl.tensor:
    return source[0] + batch.to(gl.int64) * source[1] + head.to(gl.int64) * source[2]


@gluon.jit
def _one_pass(
    q: Shared,
    factor: gl.tensor,
    kv: gl.tuple,
    tables: Tables,
    row: Row,
    KEYS: gl.constexpr,
    TURN: gl.constexpr,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    k, k_stride, v, v_stride = kv
    if len(tables) > 0:
        return int8_mainloop.mainloop(q, factor, k, v, tables, row, KEYS, FROZEN)
    else:
        keys, values = new_tile(q.dtype, TURN, q.shape[1]), new_tile(q.dtype, TURN, q.shape[1])
        return mainloop(q, factor, Stream(keys, k, k_stride), Stream(values, v, v_stride), row, KEYS, FROZEN)


@gluon.jit
def _tokens(
    reordering: gl.tuple, head: gl.tensor, q_tile: gl.tensor, QUERIES: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """The token index of each of the tile's queries, as a column vector."""
    place = q_tile * QUERIES + gl.arange(0, QUERIES, gl.SliceLayout(1, LAYOUT))[:, None]
    return gl.load(head_rows_of(reordering, head).order + place) if len(reordering) > 0 else place


@gluon.jit(do_not_specialize=SIZE_ARGUMENTS)
def attention_kernel(
    q_source: gl.tuple,
    k_source: gl.tuple,
    v_source: gl.tuple,
    out: gl.tensor,
    lse: gl.tensor,
    int8_tables: gl.tuple,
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
    QUERIES: gl.constexpr,
    PARTS: gl.constexpr,
    KEYS: gl.constexpr,
    TURN: gl.constexpr,
    DIM: gl.constexpr,
    reordering: gl.tuple = (),
) -> None:
    """`PARTS` programs, of `QUERIES` each, share a tile."""
    program = gl.program_id(0) // PARTS
    if len(reordering) > 0:  # noqa: SIM102 (decided at compile time)
        if is_skipped(order, program):
            return
    batch_head, batch, head, q_tile = own_tile(order, program, rows, head_rows, heads, len(reordering) > 0)
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    row = read_row(indptr, indices, head * head_rows + q_tile, length, KEYS)
    q_tile = q_tile * PARTS + gl.program_id(0) % PARTS

    WIDE: gl.constexpr = copy_layout(DIM, 16, gl.num_warps())
    ROWS: gl.constexpr = gl.SliceLayout(1, product_layout(gl.num_warps()))
    token = _tokens(reordering, head, q_tile, QUERIES, WIDE)
    channel = gl.arange(0, DIM, gl.SliceLayout(0, WIDE))[None, :]
    q = gl.load(_head_of(q_source, batch, head) + token.to(gl.int64) * q_source[3] + channel, token < q_tokens, 0.0)
    factor, shift = gl.full([QUERIES], LOG2_E, gl.float32, ROWS) * scale, 0.0
    tables: gl.tuple = ()
    if len(int8_tables) > 0:
        tables = tables_of(int8_tables, batch_head // group, gl.cdiv(kv_tokens, KEYS), DIM)
        q, step, mean_product = quantize_queries(q, channel, tables.k_mean)
        shift = gl.convert_layout(mean_product, ROWS) * scale
        factor = factor * gl.convert_layout(step, ROWS) + shift * 0.0  # a NaN in Q must reach the output
        # The loop has no registers to spare, so the shifts wait in shared memory.
        shifts = gl.allocate_shared_memory(gl.float32, [QUERIES], gl.SwizzledSharedLayout(1, 1, 1, [0]), shift)
    queries = new_tile(q.dtype, QUERIES, DIM)
    queries.store(q)

    kv = _head_of(k_source, batch, head // group), k_source[3], _head_of(v_source, batch, head // group), v_source[3]
    FROZEN: gl.constexpr = q.dtype != gl.float16  # float16 weights lack the range
    acc, row_sum, row_max = _one_pass(queries, factor, kv, tables, row, KEYS, TURN, FROZEN)
    if FROZEN:  # noqa: SIM102 (decided at compile time)
        if overflowed(acc, row_sum) != 0:
            acc, row_sum, row_max = _one_pass(queries, factor, kv, tables, row, KEYS, TURN, False)

    query = q_tile * QUERIES + gl.arange(0, QUERIES, ROWS)
    if len(tables) > 0:
        shift = shifts.load(ROWS)
    empty = row_sum == 0
    row_sum = gl.where(empty, 1.0, row_sum)
    row_lse = gl.where(empty, float("-inf"), (row_max + gl.log2(row_sum)) * LN_2 + shift)
    gl.store(lse + batch_head.to(gl.int64) * q_tokens + query, row_lse, mask=query < q_tokens)
    result = gl.convert_layout((acc * (1.0 / row_sum)[:, None]).to(out.dtype.element_ty), WIDE)
    token = _tokens(reordering, head, q_tile, QUERIES, WIDE)  # again, so that it holds no registers in the loop
    if len(reordering) > 0:
        scattered = head_rows_of(reordering, head)
        targets = scattered.out + token.to(gl.int64) * scattered.out_stride
    else:
        targets = out + ((batch.to(gl.int64) * q_tokens + token) * heads + head) * DIM
    gl.store(targets + channel, result, token < q_tokens)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiles: Tiles,
    kv_lengths: Tensor | None,
    scale: float,
    int8: bool,
    build: Build,
    reordering: Reordering | None = None,
) -> tuple[Tensor, Tensor]:
    """Tiles have 64 or 128 queries and at least 64 keys, and the head size is 64 or 128.

    In 16 bits four warps share a tile's queries, and an iteration takes `build.turn` keys, at most half a tile.
    In 8 bits each of the build's warps has 16 queries, and an iteration takes a whole tile.
    """
    batch, _, heads, dim = q.shape
    out, lse = q.new_empty(q.shape) if reordering is None else reordering.out, new_lse(q)
    keys, values, tables = quantize_keys_and_values(k, v, kv_lengths, tiles.width, dim) if int8 else (k, v, ())
    queries = min(16 * build.warps, tiles.height) if int8 else tiles.height
    parts = tiles.height // queries
    attention_kernel[(batch * heads * tiles.rows * parts,)](
        *(_source(tensor, build.turn) for tensor in (q, keys, values)),
        out,
        lse,
        tables,
        scale,
        **tiles.arguments(q, k, kv_lengths),
        QUERIES=queries,
        PARTS=parts,
        KEYS=tiles.width,
        TURN=build.turn,
        DIM=dim,
        reordering=() if reordering is None else reordering.argument(q),
        enable_fp_fusion=True,
        num_warps=queries // 16 if int8 else WARPS.value,
    )
    return out, lse


def _source(tensor: Tensor, turn: int) -> tuple[object, ...]:
    """A pointer, and its strides between batch items, heads and tokens.

    A thread copies 16 bytes at a time, which Triton allows only if the address and the strides are multiples of 16.
    Offsets within `turn` tokens are 32-bit.
    """
    strides = tma_geometry(tensor)[1][:3]
    aligned = tensor.stride(3) == 1 and not any(n % 16 for n in (tensor.data_ptr(), *strides))
    if aligned and turn * tensor.stride(1) < 2**31:
        return tensor, *strides
    copy = tensor.clone(memory_format=torch.contiguous_format)
    return copy, *tma_geometry(copy)[1][:3]

"""The backward pass for Hopper (sm90), with the dQ and dK/dV kernels of `portable/backward.py`, warp-specialised.

In each kernel a warpgroup holds 64 rows of two tensors, while one warp streams tiles of the other two past it.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from radial_attn.kernels.common.gluon import Shared
from radial_attn.kernels.common.launch import SIZE_ARGUMENTS, Tiles
from radial_attn.kernels.common.rows import LOG2_E, Row, read_row, valid_keys
from radial_attn.kernels.portable.softmax_terms import terms_of
from radial_attn.kernels.sm90.pipeline import (
    Descriptor,
    Pipeline,
    consumer_release,
    consumer_wait,
    new_pipeline,
    producer_load,
    store_epilogue,
    warp_specialize,
)
from radial_attn.kernels.sm90.tiles import aligned_like, descriptor, launch_options, pad_dim, product_layout


class _Pipelines(NamedTuple):
    q: Pipeline
    k: Pipeline
    v: Pipeline
    grad: Pipeline


class _TileCoord(NamedTuple):
    batch: gl.tensor
    head: gl.tensor  # for the key kernel, the first query head that shares `kv_head`
    kv_head: gl.tensor
    token: gl.tensor  # the first query or key that this program owns


class _Column(NamedTuple):
    """The query tiles that see one key tile, for each query head of a group."""

    entry: gl.tensor  # points into `indptr`, for the first head
    head_rows: gl.tensor
    group: gl.tensor
    indices: gl.tensor


@gluon.jit
def _operand(x: gl.tensor, tile: Shared) -> gl.tensor:
    """`x`, ready to be multiplied from the left onto `tile`."""
    return gl.convert_layout(x.to(tile.dtype), gl.DotOperandLayout(0, product_layout(tile.shape[1]), 2))


@gluon.jit
def _dq_producer(sources: gl.tuple, pipelines: _Pipelines, coord: _TileCoord, row: Row) -> None:
    q, k, v, grad = sources
    for group in gl.static_range(gl.constexpr(pipelines.q.tiles.shape[0])):
        producer_load(pipelines.q, group, q, coord.batch, coord.head, coord.token + 64 * group)
        producer_load(pipelines.grad, group, grad, coord.batch, coord.head, coord.token + 64 * group)
    at = row.edge_at
    for step in range(row.count + 1):
        producer_load(pipelines.k, step, k, coord.batch, coord.kv_head, at)
        producer_load(pipelines.v, step, v, coord.batch, coord.kv_head, at)
        at = gl.load(row.inner + step, mask=step < row.count, other=0) * k.block_shape[2]


@gluon.jit
def _dq_consumer(
    q_grad: Descriptor,
    terms: gl.tuple,
    scale: gl.tensor,
    pipelines: _Pipelines,
    coord: _TileCoord,
    row: Row,
    GROUP: gl.constexpr,
) -> None:
    token = coord.token + 64 * GROUP
    query = token + gl.arange(0, 64, gl.SliceLayout(1, product_layout(pipelines.k.tiles.shape[3])))
    factor = scale * LOG2_E
    held = consumer_wait(pipelines.q, GROUP), consumer_wait(pipelines.grad, GROUP)
    row_terms = gl.load(terms[0] + query) * factor, gl.load(terms[1] + query)
    DIM: gl.constexpr = pipelines.q.tiles.shape[4]
    acc = gl.zeros([64, DIM], gl.float32, product_layout(DIM))
    acc = _dq_step(held, row_terms, factor, acc, pipelines, 0, row.edge_skip)
    for j in range(row.count):
        acc = _dq_step(held, row_terms, factor, acc, pipelines, j + 1, None)
    store_epilogue(pipelines.q, GROUP, acc * scale, q_grad, coord.batch, coord.head, token)


@gluon.jit
def _dq_step(
    held: gl.tuple,
    row_terms: gl.tuple,
    factor: gl.tensor,
    acc: gl.tensor,
    pipelines: _Pipelines,
    step: gl.tensor,
    skip: "gl.tensor | None",
) -> gl.tensor:
    KEYS: gl.constexpr = pipelines.k.tiles.shape[3]
    unused = gl.zeros([64, KEYS], gl.float32, product_layout(KEYS))
    k = consumer_wait(pipelines.k, step)
    qk = warpgroup_mma(held[0], k.permute((1, 0)), unused, use_acc=False, is_async=True)
    dp = warpgroup_mma(held[1], consumer_wait(pipelines.v, step).permute((1, 0)), unused, use_acc=False, is_async=True)
    p = gl.exp2(warpgroup_mma_wait(1, deps=[qk]) * factor + row_terms[0][:, None])
    ds = p * (warpgroup_mma_wait(0, deps=[dp]) + row_terms[1][:, None])
    consumer_release(pipelines.v, step)
    if skip is not None:
        ds = gl.where(gl.arange(0, KEYS, gl.SliceLayout(0, unused.type.layout))[None, :] >= skip, ds, 0)
    acc = warpgroup_mma(_operand(ds, k), k, acc)
    consumer_release(pipelines.k, step)
    return acc


@gluon.jit(do_not_specialize=SIZE_ARGUMENTS)
def dq_kernel(
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    grad: Descriptor,
    q_grad: Descriptor,
    terms: gl.tensor,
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
) -> None:
    batch_head = gl.program_id(0) // rows
    batch, head = batch_head // heads, batch_head % heads
    q_tile = gl.load(order + head * head_rows + gl.program_id(0) % rows)
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    row = read_row(indptr, indices, head * head_rows + q_tile, length, k.block_shape[2])
    coord = _TileCoord(batch, head, head // group, q_tile * 64 * GROUPS)
    own_terms = terms_of(terms, batch_head, q_tokens)
    # K is held for two products, so it gets the spare stage.
    pipelines = _Pipelines(
        new_pipeline(q, GROUPS, 1),
        new_pipeline(k, 3, GROUPS),
        new_pipeline(v, 2, GROUPS),
        new_pipeline(grad, GROUPS, 1),
    )
    warp_specialize(
        _dq_consumer,
        (q_grad, own_terms, scale, pipelines, coord, row),
        _dq_producer,
        ((q, k, v, grad), pipelines, coord, row),
        GROUPS,
    )


@gluon.jit
def _span(column: _Column, member: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    entry = column.entry + member * column.head_rows
    return gl.load(entry), gl.load(entry + 1)


@gluon.jit
def _dkv_producer(sources: gl.tuple, pipelines: _Pipelines, coord: _TileCoord, column: _Column) -> None:
    q, k, v, grad = sources
    for group in gl.static_range(gl.constexpr(pipelines.k.tiles.shape[0])):
        producer_load(pipelines.k, group, k, coord.batch, coord.kv_head, coord.token + 64 * group)
        producer_load(pipelines.v, group, v, coord.batch, coord.kv_head, coord.token + 64 * group)
    step = 0
    for member in range(column.group):
        start, end = _span(column, member)
        for j in range(start, end):
            at = gl.load(column.indices + j) * 64
            producer_load(pipelines.q, step, q, coord.batch, coord.head + member, at)
            producer_load(pipelines.grad, step, grad, coord.batch, coord.head + member, at)
            step += 1


@gluon.jit
def _dkv_consumer(
    targets: gl.tuple,
    terms: gl.tuple,
    scale: gl.tensor,
    length: gl.tensor,
    pipelines: _Pipelines,
    coord: _TileCoord,
    column: _Column,
    GROUP: gl.constexpr,
) -> None:
    """Works on transposed scores: each row is a key."""
    DIM: gl.constexpr = pipelines.k.tiles.shape[4]
    all_terms, first_batch_head, q_tokens = terms
    k, v = consumer_wait(pipelines.k, GROUP), consumer_wait(pipelines.v, GROUP)
    k_acc = gl.zeros([64, DIM], gl.float32, product_layout(DIM))
    v_acc = k_acc
    unused = gl.zeros([64, 64], gl.float32, product_layout(64))
    step = 0
    for member in range(column.group):
        score_terms, value_terms = terms_of(all_terms, first_batch_head + member, q_tokens)
        start, end = _span(column, member)
        # Prefetch score terms one tile ahead and tile indices two, to hide their latency.
        tile, next_tile = _tile(column, start, end), _tile(column, start + 1, end)
        score_term = _tile_terms(score_terms, tile)
        for j in range(start, end):
            value_term = _tile_terms(value_terms, tile)
            q = consumer_wait(pipelines.q, step)
            # As the product's starting value, the score term needs no registers of its own.
            qk = warpgroup_mma(k, q.permute((1, 0)), score_term.broadcast_to([64, 64]), is_async=True)
            grad = consumer_wait(pipelines.grad, step)
            dp = warpgroup_mma(v, grad.permute((1, 0)), unused, use_acc=False, is_async=True)
            p = gl.exp2(warpgroup_mma_wait(1, deps=[qk]) * (scale * LOG2_E))
            ds = _operand(p * (warpgroup_mma_wait(0, deps=[dp]) + value_term), q)
            p_operand = _operand(p, grad)
            v_pending = warpgroup_mma(p_operand, grad, v_acc, is_async=True)
            k_pending = warpgroup_mma(ds, q, k_acc, is_async=True)
            tile, next_tile = next_tile, _tile(column, j + 2, end)
            score_term = _tile_terms(score_terms, tile)
            v_acc, k_acc, _, _ = warpgroup_mma_wait(0, deps=[v_pending, k_pending, p_operand, ds])
            consumer_release(pipelines.q, step)
            consumer_release(pipelines.grad, step)
            step += 1

    token = coord.token + 64 * GROUP
    # Garbage in padded keys affects only their own rows, which are zeroed.
    valid = (token + gl.arange(0, 64, gl.SliceLayout(1, product_layout(DIM))) < length)[:, None]
    store_epilogue(
        pipelines.k, GROUP, gl.where(valid, k_acc * scale, 0.0), targets[0], coord.batch, coord.kv_head, token
    )
    store_epilogue(pipelines.v, GROUP, gl.where(valid, v_acc, 0.0), targets[1], coord.batch, coord.kv_head, token)


@gluon.jit
def _tile(column: _Column, j: gl.tensor, end: gl.tensor) -> gl.tensor:
    return gl.load(column.indices + j, mask=j < end, other=0)


@gluon.jit
def _tile_terms(terms: gl.tensor, tile: gl.tensor) -> gl.tensor:
    query = tile * 64 + gl.arange(0, 64, gl.SliceLayout(0, product_layout(64)))
    return gl.load(gl.multiple_of(terms, 16) + query)[None, :]


@gluon.jit(do_not_specialize=SIZE_ARGUMENTS)
def dkv_kernel(
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    grad: Descriptor,
    k_grad: Descriptor,
    v_grad: Descriptor,
    terms: gl.tensor,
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
) -> None:
    """Takes the transposed layout, with tiles of 64 queries."""
    first_batch_head = gl.program_id(0) // rows * group
    batch, head = first_batch_head // heads, first_batch_head % heads
    k_tile = gl.load(order + head * head_rows + gl.program_id(0) % rows)
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    coord = _TileCoord(batch, head, head // group, k_tile * 64 * GROUPS)
    column = _Column(indptr + head * head_rows + k_tile, head_rows, group, indices)
    STAGES: gl.constexpr = 2 * GROUPS
    pipelines = _Pipelines(
        new_pipeline(q, STAGES, GROUPS),
        new_pipeline(k, GROUPS, 1),
        new_pipeline(v, GROUPS, 1),
        new_pipeline(grad, STAGES, GROUPS),
    )
    warp_specialize(
        _dkv_consumer,
        ((k_grad, v_grad), (terms, first_batch_head, q_tokens), scale, length, pipelines, coord, column),
        _dkv_producer,
        ((q, k, v, grad), pipelines, coord, column),
        GROUPS,
    )


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out_grad: Tensor,
    terms: Tensor,
    by_query: Tiles,
    by_key: Tiles,
    kv_lengths: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, _, heads, dim = q.shape
    q_grad, k_grad, v_grad = map(aligned_like, (q, k, v))
    heights = (q, 64), (k, by_query.width), (v, by_query.width), (out_grad, 64), (q_grad, 64)
    dq_kernel[(batch * heads * by_query.rows,)](
        *(descriptor(tensor, tokens, pad_dim(dim)) for tensor, tokens in heights),
        terms,
        scale,
        **by_query.arguments(q, k, kv_lengths),
        **launch_options(by_query),
    )
    dkv_kernel[(batch * k.shape[2] * by_key.rows,)](
        *(descriptor(tensor, 64, pad_dim(dim)) for tensor in (q, k, v, out_grad, k_grad, v_grad)),
        terms,
        scale,
        **by_key.arguments(q, k, kv_lengths),
        **launch_options(by_key),
    )
    return q_grad.contiguous(), k_grad.contiguous(), v_grad.contiguous()

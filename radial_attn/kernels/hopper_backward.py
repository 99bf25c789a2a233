"""The backward pass for Hopper (sm90), with the two kernels of `portable_backward` and the roles of `hopper`.

In each kernel a warpgroup holds 64 rows of two tensors, while one warp streams tiles of the other two past it.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from radial_attn.kernels.channel import (
    Channel,
    Descriptor,
    Shared,
    new_channel,
    receive,
    release,
    send,
    specialise,
    write_back,
)
from radial_attn.kernels.hopper_tiles import aligned_like, descriptor, launch_options, pad_dim, product_layout
from radial_attn.kernels.launch import SIZE_ARGUMENTS, Tiles
from radial_attn.kernels.rows import LOG2_E, Row, read_row, valid_keys
from radial_attn.kernels.softmax_terms import terms_of


class _Pipes(NamedTuple):
    q: Channel
    k: Channel
    v: Channel
    grad: Channel


class _Place(NamedTuple):
    batch: gl.tensor
    head: gl.tensor  # for the key kernel, the first query head that shares `kv_head`
    kv_head: gl.tensor
    token: gl.tensor  # the first one held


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
def _load_for_queries(sources: gl.tuple, pipes: _Pipes, place: _Place, row: Row) -> None:
    q, k, v, grad = sources
    for group in gl.static_range(gl.constexpr(pipes.q.tiles.shape[0])):
        send(pipes.q, group, q, place.batch, place.head, place.token + 64 * group)
        send(pipes.grad, group, grad, place.batch, place.head, place.token + 64 * group)
    at = row.edge_at
    for step in range(row.count + 1):
        send(pipes.k, step, k, place.batch, place.kv_head, at)
        send(pipes.v, step, v, place.batch, place.kv_head, at)
        at = gl.load(row.inner + step, mask=step < row.count, other=0) * k.block_shape[2]


@gluon.jit
def _query_gradient(
    q_grad: Descriptor, terms: gl.tuple, scale: gl.tensor, pipes: _Pipes, place: _Place, row: Row, GROUP: gl.constexpr
) -> None:
    token = place.token + 64 * GROUP
    query = token + gl.arange(0, 64, gl.SliceLayout(1, product_layout(pipes.k.tiles.shape[3])))
    factor = scale * LOG2_E
    held = receive(pipes.q, GROUP), receive(pipes.grad, GROUP)
    row_terms = gl.load(terms[0] + query) * factor, gl.load(terms[1] + query)
    DIM: gl.constexpr = pipes.q.tiles.shape[4]
    acc = gl.zeros([64, DIM], gl.float32, product_layout(DIM))
    acc = _query_step(held, row_terms, factor, acc, pipes, 0, row.edge_skip)
    for j in range(row.count):
        acc = _query_step(held, row_terms, factor, acc, pipes, j + 1, None)
    write_back(pipes.q, GROUP, acc * scale, q_grad, place.batch, place.head, token)


@gluon.jit
def _query_step(
    held: gl.tuple,
    row_terms: gl.tuple,
    factor: gl.tensor,
    acc: gl.tensor,
    pipes: _Pipes,
    step: gl.tensor,
    skip: "gl.tensor | None",
) -> gl.tensor:
    KEYS: gl.constexpr = pipes.k.tiles.shape[3]
    unused = gl.zeros([64, KEYS], gl.float32, product_layout(KEYS))
    k = receive(pipes.k, step)
    products = warpgroup_mma(held[0], k.permute((1, 0)), unused, use_acc=False, is_async=True)
    through = warpgroup_mma(held[1], receive(pipes.v, step).permute((1, 0)), unused, use_acc=False, is_async=True)
    weights = gl.exp2(warpgroup_mma_wait(1, deps=[products]) * factor + row_terms[0][:, None])
    score_grad = weights * (warpgroup_mma_wait(0, deps=[through]) + row_terms[1][:, None])
    release(pipes.v, step)
    if skip is not None:
        score_grad = gl.where(gl.arange(0, KEYS, gl.SliceLayout(0, unused.type.layout))[None, :] >= skip, score_grad, 0)
    acc = warpgroup_mma(_operand(score_grad, k), k, acc)
    release(pipes.k, step)
    return acc


@gluon.jit(do_not_specialize=SIZE_ARGUMENTS)
def query_kernel(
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
    plane = gl.program_id(0) // rows
    batch, head = plane // heads, plane % heads
    q_tile = gl.load(order + head * head_rows + gl.program_id(0) % rows)
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    row = read_row(indptr, indices, head * head_rows + q_tile, length, k.block_shape[2])
    place = _Place(batch, head, head // group, q_tile * 64 * GROUPS)
    own_terms = terms_of(terms, plane, q_tokens)
    # K is held for two products, so it gets the spare slot.
    pipes = _Pipes(
        new_channel(q, GROUPS, 1), new_channel(k, 3, GROUPS), new_channel(v, 2, GROUPS), new_channel(grad, GROUPS, 1)
    )
    specialise(
        _query_gradient,
        (q_grad, own_terms, scale, pipes, place, row),
        _load_for_queries,
        ((q, k, v, grad), pipes, place, row),
        GROUPS,
    )


@gluon.jit
def _span(column: _Column, member: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    entry = column.entry + member * column.head_rows
    return gl.load(entry), gl.load(entry + 1)


@gluon.jit
def _load_for_keys(sources: gl.tuple, pipes: _Pipes, place: _Place, column: _Column) -> None:
    q, k, v, grad = sources
    for group in gl.static_range(gl.constexpr(pipes.k.tiles.shape[0])):
        send(pipes.k, group, k, place.batch, place.kv_head, place.token + 64 * group)
        send(pipes.v, group, v, place.batch, place.kv_head, place.token + 64 * group)
    step = 0
    for member in range(column.group):
        start, end = _span(column, member)
        for j in range(start, end):
            at = gl.load(column.indices + j) * 64
            send(pipes.q, step, q, place.batch, place.head + member, at)
            send(pipes.grad, step, grad, place.batch, place.head + member, at)
            step += 1


@gluon.jit
def _key_gradients(
    targets: gl.tuple,
    terms: gl.tuple,
    scale: gl.tensor,
    length: gl.tensor,
    pipes: _Pipes,
    place: _Place,
    column: _Column,
    GROUP: gl.constexpr,
) -> None:
    """Works on transposed scores: each row is a key."""
    DIM: gl.constexpr = pipes.k.tiles.shape[4]
    all_terms, first_plane, q_tokens = terms
    k, v = receive(pipes.k, GROUP), receive(pipes.v, GROUP)
    k_acc = gl.zeros([64, DIM], gl.float32, product_layout(DIM))
    v_acc = k_acc
    unused = gl.zeros([64, 64], gl.float32, product_layout(64))
    step = 0
    for member in range(column.group):
        score_terms, value_terms = terms_of(all_terms, first_plane + member, q_tokens)
        start, end = _span(column, member)
        # Score terms are fetched one tile ahead and tiles' numbers two, so that no load is waited for.
        tile, next_tile = _tile(column, start, end), _tile(column, start + 1, end)
        score_term = _tile_terms(score_terms, tile)
        for j in range(start, end):
            value_term = _tile_terms(value_terms, tile)
            q = receive(pipes.q, step)
            # As the product's starting value, the score term needs no registers of its own.
            products = warpgroup_mma(k, q.permute((1, 0)), score_term.broadcast_to([64, 64]), is_async=True)
            grad = receive(pipes.grad, step)
            through = warpgroup_mma(v, grad.permute((1, 0)), unused, use_acc=False, is_async=True)
            weights = gl.exp2(warpgroup_mma_wait(1, deps=[products]) * (scale * LOG2_E))
            score_grad = _operand(weights * (warpgroup_mma_wait(0, deps=[through]) + value_term), q)
            narrow_weights = _operand(weights, grad)
            v_pending = warpgroup_mma(narrow_weights, grad, v_acc, is_async=True)
            k_pending = warpgroup_mma(score_grad, q, k_acc, is_async=True)
            tile, next_tile = next_tile, _tile(column, j + 2, end)
            score_term = _tile_terms(score_terms, tile)
            v_acc, k_acc, _, _ = warpgroup_mma_wait(0, deps=[v_pending, k_pending, narrow_weights, score_grad])
            release(pipes.q, step)
            release(pipes.grad, step)
            step += 1

    token = place.token + 64 * GROUP
    # Whatever padding holds has stayed in its own rows.
    valid = (token + gl.arange(0, 64, gl.SliceLayout(1, product_layout(DIM))) < length)[:, None]
    write_back(pipes.k, GROUP, gl.where(valid, k_acc * scale, 0.0), targets[0], place.batch, place.kv_head, token)
    write_back(pipes.v, GROUP, gl.where(valid, v_acc, 0.0), targets[1], place.batch, place.kv_head, token)


@gluon.jit
def _tile(column: _Column, j: gl.tensor, end: gl.tensor) -> gl.tensor:
    return gl.load(column.indices + j, mask=j < end, other=0)


@gluon.jit
def _tile_terms(terms: gl.tensor, tile: gl.tensor) -> gl.tensor:
    query = tile * 64 + gl.arange(0, 64, gl.SliceLayout(0, product_layout(64)))
    return gl.load(gl.multiple_of(terms, 16) + query)[None, :]


@gluon.jit(do_not_specialize=SIZE_ARGUMENTS)
def key_kernel(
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
    first_plane = gl.program_id(0) // rows * group
    batch, head = first_plane // heads, first_plane % heads
    k_tile = gl.load(order + head * head_rows + gl.program_id(0) % rows)
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    place = _Place(batch, head, head // group, k_tile * 64 * GROUPS)
    column = _Column(indptr + head * head_rows + k_tile, head_rows, group, indices)
    SLOTS: gl.constexpr = 2 * GROUPS
    pipes = _Pipes(
        new_channel(q, SLOTS, GROUPS),
        new_channel(k, GROUPS, 1),
        new_channel(v, GROUPS, 1),
        new_channel(grad, SLOTS, GROUPS),
    )
    specialise(
        _key_gradients,
        ((k_grad, v_grad), (terms, first_plane, q_tokens), scale, length, pipes, place, column),
        _load_for_keys,
        ((q, k, v, grad), pipes, place, column),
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
    query_kernel[(batch * heads * by_query.rows,)](
        *(descriptor(tensor, tokens, pad_dim(dim)) for tensor, tokens in heights),
        terms,
        scale,
        **by_query.arguments(q, k, kv_lengths),
        **launch_options(by_query),
    )
    key_kernel[(batch * k.shape[2] * by_key.rows,)](
        *(descriptor(tensor, 64, pad_dim(dim)) for tensor in (q, k, v, out_grad, k_grad, v_grad)),
        terms,
        scale,
        **by_key.arguments(q, k, kv_lengths),
        **launch_options(by_key),
    )
    return q_grad.contiguous(), k_grad.contiguous(), v_grad.contiguous()

"""Block-sparse attention for Hopper (sm90), warp-specialised in Gluon.

A program owns one tile of queries in one head. One warp loads the row's K and V tiles by TMA (`_load`). Each warpgroup
owns 64 of the queries (`_attend`), and starts the next score product before the current value product has finished.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from radial_attn.kernels.channel import (
    Channel,
    Descriptor,
    Shared,
    new_barriers,
    new_channel,
    receive,
    release,
    send,
    specialise,
    sync_threads,
    write_back,
)
from radial_attn.kernels.hopper_tiles import aligned_like, descriptor, launch_options, pad_dim, product_layout
from radial_attn.kernels.launch import SIZE_ARGUMENTS, Tiles, new_lse
from radial_attn.kernels.quantise import int8_step, quantise_keys, to_int8
from radial_attn.kernels.rows import FROZEN_SUM_LIMIT, LN_2, LOG2_E, Row, read_row, valid_keys

_STAGES = gl.constexpr(3)  # K tiles and V tiles in flight: all that fit beside Q in shared memory


class _Place(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    kv_head: gl.tensor
    token: gl.tensor  # the first query


class _Pipes(NamedTuple):
    q: Channel  # a slot for each warpgroup, which later stages its output there
    k: Channel
    v: Channel
    votes: Shared  # for each warpgroup, whether it needs a second sweep
    voted: Shared


@gluon.jit
def _load(sources: gl.tuple, pipes: _Pipes, place: _Place, row: Row) -> None:
    """The loading warp."""
    for group in gl.static_range(gl.constexpr(pipes.q.tiles.shape[0])):
        send(pipes.q, group, sources[0], place.batch, place.head, place.token + 64 * group)
    _load_row(sources, pipes, place, row, 0)
    if sources[2].dtype == gl.bfloat16:  # noqa: SIM102 (decided at compile time)
        if _second_sweep_wanted(pipes):
            _load_row(sources, pipes, place, row, row.count + 1)


@gluon.jit
def _load_row(sources: gl.tuple, pipes: _Pipes, place: _Place, row: Row, step: gl.tensor) -> None:
    _, k, v = sources
    KEYS: gl.constexpr = k.block_shape[2]
    # int8 keys were stored with the edge window already slid.
    send(pipes.k, step, k, place.batch, place.kv_head, row.edge * KEYS if k.dtype == gl.int8 else row.edge_at)
    v_at = row.edge_at
    for j in range(row.count):  # K runs one tile ahead of V, as the warpgroups do
        k_at = gl.load(row.inner + j) * KEYS
        send(pipes.k, step + j + 1, k, place.batch, place.kv_head, k_at)
        send(pipes.v, step + j, v, place.batch, place.kv_head, v_at)
        v_at = k_at
    send(pipes.v, step + row.count, v, place.batch, place.kv_head, v_at)


@gluon.jit
def _attend(
    out: Descriptor,
    lse: gl.tensor,
    q_tokens: gl.tensor,
    scale: gl.tensor,
    k_scales: gl.tensor,
    k_mean: gl.tensor,
    pipes: _Pipes,
    place: _Place,
    row: Row,
    GROUP: gl.constexpr,
) -> None:
    """A warpgroup: the output and log-sum-exp of 64 queries."""
    KEYS: gl.constexpr = pipes.k.tiles.shape[3]
    ROWS: gl.constexpr = gl.SliceLayout(1, product_layout(KEYS))
    q_tile = receive(pipes.q, GROUP)
    factor = gl.full([64], LOG2_E, gl.float32, ROWS) * scale  # turns each row's products into base-2 scores
    if pipes.k.tiles.dtype == gl.int8:
        q, step, mean_product = _int8_queries(q_tile, k_mean, product_layout(KEYS, 8))
        shift = gl.convert_layout(mean_product, ROWS) * scale
        factor = factor * gl.convert_layout(step, ROWS) + shift * 0.0  # a NaN in Q must reach the output
    else:
        q, shift = q_tile, 0.0

    FROZEN: gl.constexpr = out.dtype == gl.bfloat16  # float16 weights lack the range
    acc, total, top = _sweep(q, factor, k_scales, pipes, row, 0, FROZEN)
    if FROZEN:
        _vote(pipes, _overflowed(acc, total), GROUP)
        if _second_sweep_wanted(pipes):
            acc, total, top = _sweep(q, factor, k_scales, pipes, row, row.count + 1, False)

    token = place.token + 64 * GROUP
    result = acc * _per_row(gl.where(total == 0, 0.0, 1.0 / total), acc)
    write_back(pipes.q, GROUP, result, out, place.batch, place.head, token)
    query = token + gl.arange(0, 64, ROWS)
    gl.store(lse + query, (top + gl.log2(total)) * LN_2 + shift, mask=query < q_tokens)


@gluon.jit
def _int8_queries(tile: Shared, k_mean: gl.tensor, SCORES: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Q as int8 in registers, the value of one unit in each row, and each row's product with K's removed mean."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SCORES, 4)
    q = tile.load(OPERAND).to(gl.float32)
    step = int8_step(gl.max(gl.abs(q), 1))
    mean = gl.load(k_mean + gl.arange(0, tile.shape[1], gl.SliceLayout(0, OPERAND)))
    return to_int8(q * (1.0 / step)[:, None]), step, gl.sum(q * mean[None, :], 1)


@gluon.jit
def _sweep(
    q: gl.tensor,
    q_factor: gl.tensor,
    k_scales: gl.tensor,
    pipes: _Pipes,
    row: Row,
    step: gl.tensor,
    FROZEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One pass over the row: the weighted sum of V, the sum of the weights, and the score that has weight 1."""
    KEYS: gl.constexpr = pipes.k.tiles.shape[3]
    DIM: gl.constexpr = pipes.v.tiles.shape[4]
    INT8: gl.constexpr = q.dtype == gl.int8
    SCORES: gl.constexpr = product_layout(KEYS)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, product_layout(DIM), 2)
    unused = gl.zeros([64, KEYS], gl.int32 if INT8 else gl.float32, product_layout(KEYS, q.dtype.primitive_bitwidth))

    factor = q_factor
    if INT8:  # scales are fetched one tile ahead and their columns two, so that no load is waited for
        factor = q_factor * gl.load(k_scales + gl.maximum(row.edge, 0))
        k_scale = gl.load(k_scales + _column(row, 0))
        column = _column(row, 1)
    products = warpgroup_mma(q, receive(pipes.k, step).permute((1, 0)), unused, use_acc=False)
    release(pipes.k, step)
    own = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :] >= row.edge_skip
    scores = gl.where(own, _as_float(products, SCORES), float("-inf"))
    top = gl.where(row.edge < 0, 0.0, gl.max(scores, 1) * factor)
    weights = gl.where(own, gl.exp2(scores * factor[:, None] - top[:, None]), 0.0)
    total = _thread_sums(weights)
    operand = gl.convert_layout(weights.to(pipes.v.tiles.dtype), WEIGHTS)
    acc = gl.zeros([64, DIM], gl.float32, product_layout(DIM))

    for j in range(row.count):
        keys = receive(pipes.k, step + j + 1).permute((1, 0))
        pending_products = warpgroup_mma(q, keys, unused, use_acc=False, is_async=True)
        pending_acc = warpgroup_mma(operand, receive(pipes.v, step + j), acc, is_async=True)
        if INT8:
            factor = q_factor * k_scale
            k_scale = gl.load(k_scales + column)
            column = _column(row, j + 2)
        products = warpgroup_mma_wait(1, deps=[pending_products])
        release(pipes.k, step + j + 1)
        scores = _as_float(products, SCORES)
        if not FROZEN:
            new_top = gl.maximum(top, gl.max(scores, 1) * factor)
            fade = gl.exp2(top - new_top)
            total *= _per_row(fade, total)
            top = new_top
        weights = gl.exp2(scores * factor[:, None] - top[:, None])
        total += _thread_sums(weights)
        acc, _ = warpgroup_mma_wait(0, deps=[pending_acc, operand])  # the product reads `operand` until now
        release(pipes.v, step + j)
        if not FROZEN:
            acc *= _per_row(fade, acc)
        operand = gl.convert_layout(weights.to(operand.dtype), WEIGHTS)

    acc = warpgroup_mma(operand, receive(pipes.v, step + row.count), acc)
    release(pipes.v, step + row.count)
    return acc, gl.convert_layout(gl.sum(total, 1), top.type.layout), top


@gluon.jit
def _column(row: Row, j: gl.tensor) -> gl.tensor:
    return gl.load(row.inner + j, mask=j < row.count, other=0)


@gluon.jit
def _as_float(products: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(products.to(gl.float32), LAYOUT, assert_trivial=True)


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """Row sums as four partial sums, one for each thread that holds a part of the row, so that no shuffle is needed."""
    return gl.sum(gl.sum(weights.reshape([64, weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _per_row(values: gl.tensor, matrix: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, matrix.type.layout))[:, None]


@gluon.jit
def _overflowed(acc: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Whether any row outgrew its frozen maximum. A NaN total comes from the inputs, and no sweep would mend it."""
    finite = gl.convert_layout(gl.sum(gl.abs(acc), 1), total.type.layout) < float("inf")
    return gl.max(((total > FROZEN_SUM_LIMIT) | ((total == total) & ~finite)).to(gl.int32), 0)


@gluon.jit
def _vote(pipes: _Pipes, wanted: gl.tensor, GROUP: gl.constexpr) -> None:
    pipes.votes.index(GROUP).store(gl.full([1], wanted, gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
    sync_threads()  # one thread arrives for all, so the store must be done
    mbarrier.arrive(pipes.voted)


@gluon.jit
def _second_sweep_wanted(pipes: _Pipes) -> gl.tensor:
    """The warpgroups share their K and V tiles, so all sweep again if one must."""
    mbarrier.wait(pipes.voted, 0)
    wanted = 0
    for group in gl.static_range(gl.constexpr(pipes.votes.shape[0])):
        wanted |= gl.max(pipes.votes.index(group).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
    return wanted != 0


@gluon.jit(do_not_specialize=SIZE_ARGUMENTS)
def attention_kernel(
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    out: Descriptor,
    lse: gl.tensor,
    k_scales: gl.tensor,
    k_mean: gl.tensor,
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
    KEYS: gl.constexpr = k.block_shape[2]
    plane = gl.program_id(0) // rows
    batch, head = plane // heads, plane % heads
    q_tile = gl.load(order + head * head_rows + gl.program_id(0) % rows)
    length = valid_keys(kv_lengths, has_lengths, batch, kv_tokens)
    row = read_row(indptr, indices, head * head_rows + q_tile, length, KEYS)
    place = _Place(batch, head, head // group, q_tile * 64 * GROUPS)
    lse += plane.to(gl.int64) * q_tokens
    if k.dtype == gl.int8:
        k_scales += (plane // group).to(gl.int64) * gl.cdiv(kv_tokens, KEYS)
        k_mean += (plane // group).to(gl.int64) * k.block_shape[3]

    pipes = _Pipes(
        new_channel(q, GROUPS, 1),
        new_channel(k, _STAGES, GROUPS),
        new_channel(v, _STAGES, GROUPS),
        gl.allocate_shared_memory(gl.int32, [GROUPS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_barriers(1, GROUPS).index(0),
    )
    work = out, lse, q_tokens, scale, k_scales, k_mean, pipes, place, row
    specialise(_attend, work, _load, ((q, k, v), pipes, place, row), GROUPS)


def attention(
    q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, kv_lengths: Tensor | None, scale: float, int8: bool
) -> tuple[Tensor, Tensor]:
    """Tiles are 64 or 128 on each side, and the head size is at most 128."""
    batch, _, heads, dim = q.shape
    padded_dim = pad_dim(dim)
    out, lse = aligned_like(q), new_lse(q)
    keys, k_scales, k_mean = quantise_keys(k, kv_lengths, tiles.width, padded_dim) if int8 else (k, lse, lse)
    attention_kernel[(batch * heads * tiles.rows,)](
        descriptor(q, 64, padded_dim),
        descriptor(keys, tiles.width, padded_dim),
        descriptor(v, tiles.width, padded_dim),
        descriptor(out, 64, padded_dim),
        lse,
        k_scales,
        k_mean,
        scale,
        **tiles.arguments(q, k, kv_lengths),
        **launch_options(tiles),
    )
    return out.contiguous(), lse

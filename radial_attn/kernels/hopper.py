"""Block-sparse attention for Hopper (sm90), warp-specialised in Gluon.

A program owns one tile of queries in one head. One warp loads the row's K and V tiles by TMA (`_load`). Each warpgroup
owns 64 of the queries (`_attend`), and starts the next score product before the current value product has finished
(`hopper_sweep.py`). The far field's pools follow the row as a few more tiles.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from radial_attn.kernels.channel import (
    Descriptor,
    Shared,
    new_barriers,
    new_channel,
    receive,
    send,
    specialise,
    sync_threads,
    write_back,
)
from radial_attn.kernels.hopper_sweep import Far, Pipes, per_row, sweep
from radial_attn.kernels.hopper_tiles import aligned_like, descriptor, launch_options, pad_dim, product_layout
from radial_attn.kernels.launch import SIZE_ARGUMENTS, Pools, Tiles, new_lse
from radial_attn.kernels.quantise import int8_step, quantise_keys, to_int8
from radial_attn.kernels.rows import FROZEN_SUM_LIMIT, LN_2, LOG2_E, Row, read_row, valid_keys

_STAGES = gl.constexpr(3)  # K tiles and V tiles in flight: all that fit beside Q in shared memory


class _Place(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    kv_head: gl.tensor
    token: gl.tensor  # the first query


@gluon.jit
def _load(sources: gl.tuple, pipes: Pipes, place: _Place, row: Row, far: Far) -> None:
    """The loading warp."""
    for group in gl.static_range(gl.constexpr(pipes.q.tiles.shape[0])):
        send(pipes.q, group, sources[0], place.batch, place.head, place.token + 64 * group)
    _load_row(sources, pipes, place, row, far, 0)
    if sources[2].dtype == gl.bfloat16:  # noqa: SIM102 (decided at compile time)
        if _second_sweep_wanted(pipes):
            _load_row(sources, pipes, place, row, far, _tiles(row, far))


@gluon.jit
def _load_row(sources: gl.tuple, pipes: Pipes, place: _Place, row: Row, far: Far, step: gl.tensor) -> None:
    k, v = sources[1], sources[2]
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
    if len(far) > 0:
        for j in range(far.count):
            send(pipes.k, step + row.count + 1 + j, sources[3], place.batch, place.kv_head, j * KEYS)
            send(pipes.v, step + row.count + 1 + j, sources[4], place.batch, place.kv_head, j * KEYS)


@gluon.jit
def _tiles(row: Row, far: Far) -> gl.tensor:
    """How many one sweep takes."""
    return row.count + 1 + (far.count if len(far) > 0 else 0)


@gluon.jit
def _attend(
    out: Descriptor,
    lse: gl.tensor,
    q_tokens: gl.tensor,
    scale: gl.tensor,
    k_scales: gl.tensor,
    k_mean: gl.tensor,
    pipes: Pipes,
    place: _Place,
    row: Row,
    far: Far,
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
    acc, total, top = sweep(q, factor, k_scales, pipes, row, far, 0, FROZEN)
    if FROZEN:
        _vote(pipes, _overflowed(acc, total), GROUP)
        if _second_sweep_wanted(pipes):
            acc, total, top = sweep(q, factor, k_scales, pipes, row, far, _tiles(row, far), False)

    token = place.token + 64 * GROUP
    result = acc * per_row(gl.where(total == 0, 0.0, 1.0 / total), acc)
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
def _overflowed(acc: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Whether any row outgrew its frozen maximum. A NaN total comes from the inputs, and no sweep would mend it."""
    finite = gl.convert_layout(gl.sum(gl.abs(acc), 1), total.type.layout) < float("inf")
    return gl.max(((total > FROZEN_SUM_LIMIT) | ((total == total) & ~finite)).to(gl.int32), 0)


@gluon.jit
def _vote(pipes: Pipes, wanted: gl.tensor, GROUP: gl.constexpr) -> None:
    pipes.votes.index(GROUP).store(gl.full([1], wanted, gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
    sync_threads()  # one thread arrives for all, so the store must be done
    mbarrier.arrive(pipes.voted)


@gluon.jit
def _second_sweep_wanted(pipes: Pipes) -> gl.tensor:
    """The warpgroups share their K and V tiles, so all sweep again if one must."""
    mbarrier.wait(pipes.voted, 0)
    wanted = 0
    for group in gl.static_range(gl.constexpr(pipes.votes.shape[0])):
        wanted |= gl.max(pipes.votes.index(group).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
    return wanted != 0


@gluon.jit(do_not_specialize=[*SIZE_ARGUMENTS, "q_block"])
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
    pool_k: Descriptor = None,
    pool_v: Descriptor = None,
    pool_scales: gl.tensor = None,
    log_counts: gl.tensor = None,
    pools: gl.tensor = 0,
    q_block: gl.tensor = 0,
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
    sources: gl.tuple = (q, k, v)
    far: gl.tuple = ()
    if log_counts is not None:
        log_counts += (plane.to(gl.int64) * gl.cdiv(q_tokens, q_block) + place.token // q_block) * pools
        pool_scales += plane // group * (pools // KEYS)
        sources, far = (q, k, v, pool_k, pool_v), Far(pools // KEYS, log_counts, pool_scales)

    pipes = Pipes(
        new_channel(q, GROUPS, 1),
        new_channel(k, _STAGES, GROUPS),
        new_channel(v, _STAGES, GROUPS),
        gl.allocate_shared_memory(gl.int32, [GROUPS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_barriers(1, GROUPS).index(0),
    )
    work = out, lse, q_tokens, scale, k_scales, k_mean, pipes, place, row, far
    specialise(_attend, work, _load, (sources, pipes, place, row, far), GROUPS)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiles: Tiles,
    kv_lengths: Tensor | None,
    scale: float,
    int8: bool,
    pools: Pools | None = None,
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
        **({} if pools is None else _pool_arguments(pools, tiles.width, padded_dim, k_mean if int8 else None)),
    )
    return out.contiguous(), lse


def _pool_arguments(pools: Pools, width: int, padded_dim: int, int8_mean: Tensor | None) -> dict[str, object]:
    keys, scales = pools.k, pools.log_counts  # only int8 reads the scales
    if int8_mean is not None:
        keys, scales, _ = quantise_keys(keys, None, width, padded_dim, int8_mean)
    return {
        "pool_k": descriptor(keys, width, padded_dim),
        "pool_v": descriptor(pools.v, width, padded_dim),
        "pool_scales": scales,
        "log_counts": pools.log_counts,
        "pools": pools.k.shape[1],
        "q_block": pools.q_block,
    }

"""How the Hopper kernels' warps work together: one fills rings of shared-memory tiles, and warpgroups drain them.

Gluon's differences between Triton versions are all here.
"""

from typing import NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

# Triton 3.9 has only the short names, and 3.6 only the long ones.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier

Shared: TypeAlias = gl.shared_memory_descriptor
Descriptor: TypeAlias = tma.tensor_descriptor


class Channel(NamedTuple):
    """Both sides count the tiles that have passed, and that `step` gives the slot and the barriers' phase."""

    tiles: Shared
    full: Shared
    free: Shared


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def new_channel(source: Descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr) -> Channel:
    shape: gl.constexpr = [SLOTS, 1, 1, source.block_shape[2], source.block_shape[3]]
    tiles = gl.allocate_shared_memory(source.dtype, shape, source.layout)
    return Channel(tiles, new_barriers(SLOTS, 1), new_barriers(SLOTS, READERS))


@gluon.jit
def specialise(
    WORK: gl.constexpr, work_arguments: gl.tuple, LOAD: gl.constexpr, load_arguments: gl.tuple, GROUPS: gl.constexpr
) -> None:
    """Run `LOAD` on one warp, and `WORK` on one or two warpgroups, each with its number as a last argument."""
    fence_async_shared()  # the copy engine must see the initialised barriers
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_numbered, (WORK, work_arguments, gl.constexpr(0))),
                (_numbered, (WORK, work_arguments, gl.constexpr(1))),
                (_call, (LOAD, load_arguments)),
            ],
            [4, 1],
            [240, 24],  # registers for each thread
        )
    else:
        gl.warp_specialize(
            [(_numbered, (WORK, work_arguments, gl.constexpr(0))), (_call, (LOAD, load_arguments))], [1], [24]
        )


@gluon.jit
def _call(FUNCTION: gl.constexpr, arguments: gl.tuple) -> None:
    FUNCTION(*arguments)


@gluon.jit
def _numbered(WORK: gl.constexpr, arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    WORK(*arguments, GROUP)


@gluon.jit
def send(
    channel: Channel, step: gl.tensor, source: Descriptor, batch: gl.tensor, head: gl.tensor, token: gl.tensor
) -> None:
    slot, phase = _position(channel, step)
    mbarrier.wait(channel.free.index(slot), phase ^ 1)  # a new barrier counts as having finished phase 1
    mbarrier.expect(channel.full.index(slot), source.block_type.nbytes)
    tma_load(source, [batch, head, token, 0], channel.full.index(slot), channel.tiles.index(slot))


@gluon.jit
def receive(channel: Channel, step: gl.tensor) -> Shared:
    """Wait for a tile, and return it as a `[tokens, dim]` matrix."""
    slot, phase = _position(channel, step)
    mbarrier.wait(channel.full.index(slot), phase)
    return _matrix(channel, slot)


@gluon.jit
def release(channel: Channel, step: gl.tensor) -> None:
    slot, _ = _position(channel, step)
    mbarrier.arrive(channel.free.index(slot))


@gluon.jit
def write_back(
    channel: Channel,
    SLOT: gl.constexpr,
    result: gl.tensor,
    target: Descriptor,
    batch: gl.tensor,
    head: gl.tensor,
    token: gl.tensor,
) -> None:
    """Store a warpgroup's result, by way of a slot that it alone has been reading."""
    _matrix(channel, SLOT).store(result.to(target.dtype))
    fence_async_shared()  # the copy engine must see these stores,
    sync_threads()  # from all four warps
    tma_store(target, [batch, head, token, 0], channel.tiles.index(SLOT))
    tma.store_wait(0)  # shared memory must outlive the copy


@gluon.jit
def _matrix(channel: Channel, slot: gl.tensor) -> Shared:
    return channel.tiles.index(slot).reshape([channel.tiles.shape[3], channel.tiles.shape[4]])


@gluon.jit
def _position(channel: Channel, step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    count = gl.to_tensor(step).to(gl.uint32)  # unsigned, so that dividing is a shift
    SLOTS: gl.constexpr = channel.tiles.shape[0]
    return (count % SLOTS).to(gl.int32), (count // SLOTS & 1).to(gl.int32)

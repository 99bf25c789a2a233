"""A ring of shared-memory tiles that one warp fills by TMA and warpgroups drain, and Gluon's version differences."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Triton 3.9 has only the short names, and 3.6 only the long ones.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier

Shared = gl.shared_memory_descriptor
Descriptor = tma.tensor_descriptor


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
    return channel.tiles.index(slot).reshape([channel.tiles.shape[3], channel.tiles.shape[4]])


@gluon.jit
def release(channel: Channel, step: gl.tensor) -> None:
    slot, _ = _position(channel, step)
    mbarrier.arrive(channel.free.index(slot))


@gluon.jit
def _position(channel: Channel, step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    count = gl.to_tensor(step).to(gl.uint32)  # unsigned, so that dividing is a shift
    SLOTS: gl.constexpr = channel.tiles.shape[0]
    return (count % SLOTS).to(gl.int32), (count // SLOTS & 1).to(gl.int32)

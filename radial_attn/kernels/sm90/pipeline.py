"""How the Hopper kernels' warps work together: a producer fills pipelines of shared-memory tiles for consumers.

Gluon's differences between Triton versions are all here, or in `common/gluon.py`.
"""

from typing import NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from radial_attn.kernels.common.gluon import Shared, sync_threads

# Triton 3.9 has only the short names, and 3.6 only the long ones.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

Descriptor: TypeAlias = tma.tensor_descriptor


class Pipeline(NamedTuple):
    """A ring buffer of tiles. Producer and consumers count tiles in `step`, which gives the stage and the phase."""

    tiles: Shared
    full: Shared
    empty: Shared


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    """Allocate and initialise mbarriers. Never allocate one that the kernel does not use.

    Triton gives an unused barrier's memory to another buffer, while the GPU still treats it as a barrier. A switch to
    another process then corrupts that buffer, or hangs.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def new_tiles(source: Descriptor, STAGES: gl.constexpr, TOKENS: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(source.dtype, [STAGES, 1, 1, TOKENS, source.block_shape[3]], source.layout)


@gluon.jit
def new_pipeline(source: Descriptor, STAGES: gl.constexpr, CONSUMERS: gl.constexpr) -> Pipeline:
    tiles = new_tiles(source, STAGES, source.block_shape[2])
    return Pipeline(tiles, new_barriers(STAGES, 1), new_barriers(STAGES, CONSUMERS))


@gluon.jit
def warp_specialize(
    CONSUMER: gl.constexpr,
    consumer_arguments: gl.tuple,
    PRODUCER: gl.constexpr,
    producer_arguments: gl.tuple,
    GROUPS: gl.constexpr,
) -> None:
    """Run `PRODUCER` on one warp, and `CONSUMER` on one or two warpgroups, each with its number as a last argument."""
    fence_async_shared()  # TMA must see the initialised barriers
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_numbered, (CONSUMER, consumer_arguments, gl.constexpr(0))),
                (_numbered, (CONSUMER, consumer_arguments, gl.constexpr(1))),
                (_call, (PRODUCER, producer_arguments)),
            ],
            [4, 1],
            [240, 24],  # registers for each thread
        )
    else:
        gl.warp_specialize(
            [(_numbered, (CONSUMER, consumer_arguments, gl.constexpr(0))), (_call, (PRODUCER, producer_arguments))],
            [1],
            [24],
        )


@gluon.jit
def _call(FUNCTION: gl.constexpr, arguments: gl.tuple) -> None:
    FUNCTION(*arguments)


@gluon.jit
def _numbered(CONSUMER: gl.constexpr, arguments: gl.tuple, GROUP: gl.constexpr) -> None:
    CONSUMER(*arguments, GROUP)


@gluon.jit
def producer_load(
    pipeline: Pipeline, step: gl.tensor, source: Descriptor, batch: gl.tensor, head: gl.tensor, token: gl.tensor
) -> None:
    stage, phase = _position(pipeline, step)
    mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)  # a new barrier counts as having finished phase 1
    mbarrier.expect(pipeline.full.index(stage), source.block_type.nbytes)
    tma_load(source, [batch, head, token, 0], pipeline.full.index(stage), pipeline.tiles.index(stage))


@gluon.jit
def consumer_wait(pipeline: Pipeline, step: gl.tensor) -> Shared:
    """Wait for a tile, and return it as a `[tokens, dim]` matrix."""
    stage, phase = _position(pipeline, step)
    mbarrier.wait(pipeline.full.index(stage), phase)
    return stage_matrix(pipeline, stage)


@gluon.jit
def consumer_release(pipeline: Pipeline, step: gl.tensor) -> None:
    stage, _ = _position(pipeline, step)
    mbarrier.arrive(pipeline.empty.index(stage))


@gluon.jit
def store_epilogue(
    pipeline: Pipeline,
    STAGE: gl.constexpr,
    result: gl.tensor,
    target: Descriptor,
    batch: gl.tensor,
    head: gl.tensor,
    token: gl.tensor,
) -> None:
    """Store a warpgroup's result, by way of a stage that it alone has been reading."""
    stage_matrix(pipeline, STAGE).store(result.to(target.dtype))
    fence_async_shared()  # TMA must see these stores,
    sync_threads()  # from all four warps
    tma_store(target, [batch, head, token, 0], pipeline.tiles.index(STAGE))
    tma.store_wait(0)  # shared memory must outlive the copy


@gluon.jit
def stage_matrix(pipeline: Pipeline, stage: gl.tensor) -> Shared:
    return pipeline.tiles.index(stage).reshape([pipeline.tiles.shape[3], pipeline.tiles.shape[4]])


@gluon.jit
def _position(pipeline: Pipeline, step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    count = gl.to_tensor(step).to(gl.uint32)  # unsigned, so that dividing is a shift
    STAGES: gl.constexpr = pipeline.tiles.shape[0]
    return (count % STAGES).to(gl.int32), (count // STAGES & 1).to(gl.int32)

"""The tile sizes and launch settings of each kernel, by GPU architecture. Nothing here imports Triton."""

from typing import NamedTuple


class Build(NamedTuple):
    """One way to compile the portable forward kernel.

    Attributes:
        warps: For a tile of 128 queries. With 4, each fragment of K and V that a warp reads serves twice the queries.
        stages: The depth of the main loop's software pipeline.
        keys: How many of a tile's keys are multiplied at a time. Fewer leave registers for the queries of 4 warps.
        turn: The keys in one iteration of the main loop, and so in one pipeline stage.
        gluon: Whether it is the Gluon kernel of `sm80/`, which needs Triton 3.6, instead of the plain one.
    """

    warps: int
    stages: int
    keys: int
    turn: int = 64
    gluon: bool = False

    def takes(self, dim: int, tile: tuple[int, int]) -> bool:
        """Whether it can run heads of size `dim`, in tiles of so many queries and keys."""
        return not self.gluon or (dim in (64, 128) and min(tile) >= 64)


class TileConfig(NamedTuple):
    """Sizes are the largest that a kernel takes. A layout with smaller blocks gets smaller tiles.

    Attributes:
        smallest: The side that a layout's blocks must be a multiple of.
        forward: Queries and keys in a tile of the forward kernel.
        dq: The same for the kernel of Q's gradient.
        dkv: Keys and queries in a tile of the kernel of K's and V's gradients.
        warps: For a tile of 128 queries, the fewest that hold it without spilling.
        tma: Whether tiles can be loaded by TMA.
        builds: The builds of the portable forward kernel that are timed on first use. Short calls take the first.
        int8_builds: The same in 8 bits.
    """

    smallest: int
    forward: tuple[int, int]
    dq: tuple[int, int]
    dkv: tuple[int, int]
    warps: int
    tma: bool
    builds: tuple[Build, ...] = ()
    int8_builds: tuple[Build, ...] = ()


SM90 = TileConfig(64, forward=(128, 128), dq=(128, 128), dkv=(128, 64), warps=4, tma=True)
SM90_STAGES = 3  # the tiles of K, and of V, that are in flight. No more fit beside Q in shared memory.

GLUON_BUILD = Build(4, 1, 32, turn=32, gluon=True)  # it spills registers with 64 keys per iteration

# In 8 bits a product takes a whole tile of keys. Each costs a pass over the accumulator, so the tiles are wider.
INT8_TILE = 128, 128
_PLAIN_INT8_BUILD = Build(8, 2, 128, turn=128)
# With four warps, two programs share a tile and hide each other's waits, but both of them load its keys.
GLUON_INT8_BUILDS = Build(4, 1, 128, turn=128, gluon=True), Build(8, 1, 128, turn=128, gluon=True)

_SM80 = TileConfig(
    32,
    forward=(128, 64),
    dq=(64, 64),
    dkv=(64, 64),
    warps=8,
    tma=False,
    builds=(Build(4, 3, 16), Build(4, 2, 32, turn=32), Build(8, 3, 64), GLUON_BUILD),
    int8_builds=(_PLAIN_INT8_BUILD, *GLUON_INT8_BUILDS),
)


def _with_tma(*builds: Build) -> TileConfig:
    int8_builds = _SM80.int8_builds if GLUON_BUILD in builds else (_PLAIN_INT8_BUILD,)
    return _SM80._replace(warps=builds[0].warps, tma=True, builds=builds, int8_builds=int8_builds)


# By the first compute capability that an entry serves. Only sm90's was measured on its own GPU.
PORTABLE = {
    0: _SM80,
    90: _with_tma(Build(4, 2, 64)),
    100: _with_tma(Build(8, 2, 64), Build(8, 3, 64)),
    120: _with_tma(Build(8, 2, 64), Build(4, 2, 16), Build(4, 3, 16), GLUON_BUILD),
}


def portable_config(arch: int) -> TileConfig:
    """`arch` is like 89 for sm89, and 0 for Triton's interpreter."""
    return PORTABLE[max(first for first in PORTABLE if first <= arch)]

"""The tile sizes and launch settings of each kernel, by GPU architecture. Nothing here imports Triton."""

from typing import NamedTuple


class TileConfig(NamedTuple):
    """Sizes are the largest that a kernel takes. A layout with smaller blocks gets smaller tiles.

    Attributes:
        smallest: The side that a layout's blocks must be a multiple of.
        forward: Queries and keys in a tile of the forward kernel.
        dq: The same for the kernel of Q's gradient.
        dkv: Keys and queries in a tile of the kernel of K's and V's gradients.
        warps: For a tile of 128 queries, the fewest that hold it without spilling.
        stages: The tiles of K, and of V, that are in flight in the forward kernel.
        tma: Whether tiles can be loaded by TMA.
    """

    smallest: int
    forward: tuple[int, int]
    dq: tuple[int, int]
    dkv: tuple[int, int]
    warps: int
    stages: int
    tma: bool


# Three stages are all that fit beside Q in shared memory.
SM90 = TileConfig(64, forward=(128, 128), dq=(128, 128), dkv=(128, 64), warps=4, stages=3, tma=True)

_SM80 = TileConfig(32, forward=(128, 64), dq=(64, 64), dkv=(64, 64), warps=8, stages=2, tma=False)
# By the first compute capability that an entry serves. Only sm90's has been tuned; the others are chosen to fit
# without spilling.
PORTABLE = {0: _SM80, 90: _SM80._replace(warps=4, tma=True), 100: _SM80._replace(tma=True)}


def portable_config(arch: int) -> TileConfig:
    """`arch` is like 89 for sm89, and 0 for Triton's interpreter."""
    return PORTABLE[max(first for first in PORTABLE if first <= arch)]

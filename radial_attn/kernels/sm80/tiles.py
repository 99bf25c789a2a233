"""How the `mma.sync` kernel lays out its tiles, in registers and in shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from radial_attn.kernels.common.gluon import Shared


@gluon.constexpr_function
def product_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.constexpr_function
def copy_layout(dim: int, bits: int, warps: int) -> gl.BlockedLayout:
    """A thread takes 16 bytes, and a warp up to 128 of each row."""
    across = min(8, dim * bits // 128)
    return gl.BlockedLayout([1, 128 // bits], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _swizzled(dim: int, bits: int) -> gl.SwizzledSharedLayout:
    across = min(8, dim * bits // 128)
    return gl.SwizzledSharedLayout(128 // bits, 8 // across, across, [1, 0])


@gluon.jit
def new_tile(dtype: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(dtype, [ROWS, COLUMNS], _swizzled(COLUMNS, dtype.primitive_bitwidth))

"""What the Gluon kernels share. Only they import it, as it needs Triton 3.6."""

from typing import NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from radial_attn.kernels.common.rows import overflowed_rows

# Triton 3.9 has only the short names, and 3.6 only the long ones.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier

Shared: TypeAlias = gl.shared_memory_descriptor


class HeadRows(NamedTuple):
    """One head's part of a `Reordering`. Without one, the kernel is compiled with an empty tuple in its place."""

    order: gl.tensor
    q: gl.tensor
    q_stride: gl.tensor  # between tokens; the channel stride is 1
    out: gl.tensor
    out_stride: gl.tensor


@gluon.jit
def head_rows_of(reordering: gl.tuple, head: gl.tensor) -> HeadRows:
    head = head.to(gl.int64)
    order, q, out = (
        reordering[0] + head * reordering[1],
        reordering[2] + head * reordering[4],
        reordering[5] + head * reordering[7],
    )
    return HeadRows(order, q, gl.to_tensor(reordering[3]), out, gl.to_tensor(reordering[6]))


@gluon.jit
def per_row(values: gl.tensor, matrix: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, matrix.type.layout))[:, None]


@gluon.jit
def overflowed(acc: gl.tensor, row_sum: gl.tensor) -> gl.tensor:
    """Whether any row outgrew its frozen maximum."""
    return gl.max(overflowed_rows(gl.convert_layout(gl.sum(gl.abs(acc), 1), row_sum.type.layout), row_sum), 0)

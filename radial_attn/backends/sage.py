"""8-bit attention from SpargeAttn (sparse) and SageAttention (dense).

Neither takes a padding mask, so each batch item runs alone, with K and V cut to its valid length.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from radial_attn.backends.base import Backend, Feature, Problem, why_too_small
from radial_attn.backends.machine import (
    arch_of,
    host_lengths,
    upload,
    why_no_import,
    why_not_ampere,
    why_not_half,
    why_trial_fails,
)
from radial_attn.backends.rescaling import attend_in_range
from radial_attn.errors import BackendError
from radial_attn.grid import ceil_div
from radial_attn.layout import BlockLayout
from radial_attn.layout.block_layout import arch_tile

_FEWEST_QUERIES = 128  # SpargeAttn refuses shorter sequences
_LEAST_FLOAT16 = 2.0**-24


@dataclass(frozen=True)
class _Plan:
    mask: Tensor  # [1 or heads, rows, columns], on this architecture's tiles
    tile: tuple[int, int]
    keeps_first_column: bool  # if so, no row is empty at any length
    dense: bool


class Sage(Backend[_Plan]):
    name = "sage"
    rank = 210
    features = frozenset({Feature.PER_HEAD})
    exact = False
    runs_dense_steps = True

    def why_not_here(self, problem: Problem) -> str | None:
        if reason := _why_no_libraries() or why_not_ampere(problem.device) or why_not_half(problem):
            return reason
        if problem.head_dim not in (64, 128):
            return f"it takes head sizes 64 and 128, not {problem.head_dim}"
        queries, keys = _tile(problem.device)
        if problem.q_block % queries or problem.kv_block % keys:
            return (
                f"its tiles here are {queries} x {keys}, and blocks of {problem.q_block} x {problem.kv_block} would "
                f"have to grow; use block_size=128, or grow them with layout.reblock(({queries}, {keys}))"
            )
        return None

    def why_broken(self, problem: Problem) -> str | None:
        return why_trial_fails(self, problem)

    def why_no_gain(self, tokens: int, density: float, device: torch.device) -> str | None:
        return why_too_small(tokens, density, min_tokens=8192, max_density=0.9)

    def plan(self, layout: BlockLayout, q: Tensor, k: Tensor, scale: float) -> _Plan:
        tile = _tile(q.device)
        tiled = layout.reblock(tile)
        mask = tiled.to_dense().reshape(-1, tiled.rows, tiled.columns)
        return _Plan(upload(mask, q.device), tile, bool(mask[..., 0].all()), layout.density == 1)

    def forward(  # type: ignore[override]  # it declares no feature that takes the optional arguments
        self, plan: _Plan, q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor | None, scale: float
    ) -> tuple[Tensor, None]:
        if reason := _why_not_this_call(q, k):
            raise BackendError(f"backend 'sage' cannot run: {reason}; use backend='int8'")
        out, lengths = q.new_empty(q.shape), host_lengths(k, kv_lengths)
        with _on_default_stream(q.device):
            for item, length in enumerate(lengths):
                one = slice(item, item + 1)
                inputs = q[one], k[one, :length], v[one, :length], scale
                if length == 0:
                    out[one] = 0
                elif plan.dense and length % 64 == 0:  # sageattention 1.0.6 attends to the zero padding of a short tile
                    attend_in_range(_dense, *inputs, v.dtype, out[one])
                else:
                    attend_in_range(functools.partial(_sparse, plan), *inputs, torch.float16, out[one])
        return out, None


def _why_no_libraries() -> str | None:
    """Report both missing libraries at once, so that the user can install them together."""
    sparse = why_no_import(
        "spas_sage_attn",
        "it runs the sparse calls, and no extra brings it, so build it from https://github.com/thu-ml/SpargeAttn",
    )
    dense = why_no_import("sageattention", "run `pip install sageattention`, or install the extra of that name")
    reason = ". Also, ".join(filter(None, (sparse, dense)))
    return f"{reason}. Backend 'int8' is 8-bit too, and needs neither library" if reason else None


def _why_not_this_call(q: Tensor, k: Tensor) -> str | None:
    if (elements := max(q[0].numel(), k[0].numel())) >= 2**31:
        return f"its libraries index with 32 bits, and one batch item has {elements:,} elements"
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        return "SpargeAttn launches on the default stream, which a CUDA graph cannot capture"
    return None


@contextmanager
def _on_default_stream(device: torch.device) -> Iterator[None]:
    """SpargeAttn launches its CUDA kernels on the default stream, so the work that they depend on goes there too."""
    if device.type != "cuda" or torch.cuda.current_stream(device) == torch.cuda.default_stream(device):
        yield
        return
    current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    default.wait_stream(current)
    try:
        with torch.cuda.stream(default):
            yield
    finally:
        current.wait_stream(default)


def _tile(device: torch.device) -> tuple[int, int]:
    return arch_tile("sm90" if arch_of(device) == 90 else "sm80")


def _dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from sageattention import sageattn

    return sageattn(q, k, _without_zero_channels(v), tensor_layout="HND", sm_scale=1.0)


def _without_zero_channels(v: Tensor) -> Tensor:
    """For 8-bit values, both libraries divide each channel by its largest, so one of all zeros would give NaN."""
    v[:, :, 0].masked_fill_(v[:, :, 0] == 0, _LEAST_FLOAT16)
    return v


def _sparse(plan: _Plan, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from spas_sage_attn import block_sparse_sage2_attn_cuda

    _, heads, tokens, _ = q.shape
    mask = plan.mask[..., : ceil_div(k.shape[2], plan.tile[1])]
    if tokens < _FEWEST_QUERIES:
        q = torch.nn.functional.pad(q, (0, 0, 0, _FEWEST_QUERIES - tokens))
        mask = torch.nn.functional.pad(mask, (0, 0, 0, _FEWEST_QUERIES // plan.tile[0] - mask.shape[1]), value=True)
    # On sm90 the kernel does not check the mask's shape, and it reads out of bounds if that is short.
    out = block_sparse_sage2_attn_cuda(
        q, k, _without_zero_channels(v), mask_id=mask.expand(1, heads, -1, -1).contiguous(), scale=1.0
    )
    if not plan.keeps_first_column:  # an empty row comes back as uninitialised memory
        empty = ~mask.any(-1).repeat_interleave(plan.tile[0], -1)
        out.masked_fill_(empty[:, : out.shape[2], None], 0)
    return out[:, :, :tokens]


BACKEND = Sage()

"""Video sparse attention (Zhang et al., arXiv 2505.13389), as FastVideo runs it on Wan.

The video is cut into cubes of 4 x 4 x 4 tokens. Coarse attention among the cubes' means chooses the cubes that each one
attends to in full, and its own output is added through a gate, the layer `to_gate_compress`.

A cube is one block of the kernel, but those at the far edges are partly filled, and the kernels cannot hide a part of a
block. So the empty places repeat the cube's own keys, with values of zero. They then only enlarge the softmax's
denominator, by a factor of 64 at most. A second call on those cubes, with values of one at the filled places, measures
that factor. The full cubes have a call of their own, so that nothing is subtracted and no rounding error grows.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid, ceil_div
from radial_attn.layout.device_layout import DeviceLayout
from radial_attn.masks.base import Attended, AttentionCall, MaskSettings, Selector
from radial_attn.masks.support import Use
from radial_attn.masks.trained import TrainedMask, TrainedSelector, at_least_float32, top_blocks
from radial_attn.ops.attention import sparse_attention
from radial_attn.ops.plan_cache import cached_plan

_SIDE = 4
_BLOCK = _SIDE**3
_HEADS_OF_14B = 40


@dataclass(frozen=True)
class VsaMask(TrainedMask):
    name = "vsa"
    layer = "to_gate_compress"
    default_density = 0.2
    supports = frozenset({Use.GRADIENTS})  # under Ulysses, a rank's gate and its queries are of different tokens

    def layer_width(self, heads: int, head_dim: int) -> int:
        return heads * head_dim

    def published_density(self, heads: int) -> float:
        return 0.1 if heads >= _HEADS_OF_14B else self.default_density

    def prepare(self, grid: TokenGrid, settings: MaskSettings) -> Selector:
        self.check_grid(grid)
        if grid.rows is None or grid.columns is None:
            raise InputError("VSA cuts the video into cubes, so give the TokenGrid its columns")
        return _VsaSelector(self, (grid.frames, grid.rows, grid.columns), settings.density or self.default_density)


class _Cubes(NamedTuple):
    """The tokens in the order of their cubes, with the full cubes first.

    Attributes:
        tokens: `[cubes, 64]`, the token at each place. An empty place repeats one of the same cube.
        is_filled: `[cubes, 64, 1, 1]`, which places are not empty.
        places: For each token, its own place among the `cubes * 64`.
    """

    tokens: Tensor
    is_filled: Tensor
    places: Tensor

    @classmethod
    def of(cls, shape: tuple[int, int, int], device: torch.device) -> "_Cubes":
        """It is computed on the device, so that the host need not wait for a copy."""
        frame, row, column = (torch.arange(ceil_div(n, _SIDE) * _SIDE, device=device) for n in shape)
        frames, rows, columns = shape
        nearest = frame.clamp(max=frames - 1)[:, None] * rows + row.clamp(max=rows - 1)
        tokens = _by_cube(nearest[..., None] * columns + column.clamp(max=columns - 1))
        is_filled = _by_cube((frame < frames)[:, None, None] & (row < rows)[:, None] & (column < columns))
        order = (~is_filled.all(1)).int().argsort(stable=True)
        tokens, is_filled, spare = tokens[order], is_filled[order], math.prod(shape)
        owners = tokens.masked_fill(~is_filled, spare).flatten()  # empty places all go to a spare last entry
        places = owners.new_empty(spare + 1).scatter_(0, owners, torch.arange(len(owners), device=device))
        return cls(tokens, is_filled[..., None, None], places[:spare])

    def means(self, x: Tensor) -> Tensor:
        """`[batch, heads, cubes, dim]`, from `[batch, cubes, 64, heads, dim]` with zeros in the empty places."""
        return (x.sum(2, dtype=at_least_float32(x)) / self.is_filled.sum(1)).transpose(1, 2)


def _by_cube(volume: Tensor) -> Tensor:
    frames, rows, columns = (n // _SIDE for n in volume.shape)
    return volume.view(frames, _SIDE, rows, _SIDE, columns, _SIDE).permute(0, 2, 4, 1, 3, 5).reshape(-1, _BLOCK)


class _VsaSelector(TrainedSelector):
    def __init__(self, mask: VsaMask, shape: tuple[int, int, int], density: float) -> None:
        self.shape, self._owner = shape, torch.empty(1, device="cpu")  # the cached cubes are freed with this tensor
        self.cubes, self.full_cubes = math.prod(ceil_div(n, _SIDE) for n in shape), math.prod(n // _SIDE for n in shape)
        super().__init__(mask, _BLOCK, max(1, math.ceil(round(density * self.cubes, 6))), self.cubes)

    def attend(self, call: AttentionCall) -> Attended:
        to_gate, cubes = self.mask.layer_of(call), self._cubes_on(call.q.device)
        q, v = (x[:, cubes.tokens].mul_(cubes.is_filled) for x in (call.q, call.v))
        k = call.k[:, cubes.tokens]
        with torch.autocast(q.device.type, enabled=False):
            scores = cubes.means(q) @ cubes.means(k * cubes.is_filled).mT * call.scale
            coarse = (scores.softmax(3) @ cubes.means(v)).transpose(1, 2).to(q.dtype)
        fine = self._fine(q.flatten(1, 2), k, v, top_blocks(scores, self.kept), cubes, call)
        del q, k, v  # each is larger than the video's queries
        gate = to_gate(call.hidden_states).view(call.q.shape)
        return Attended(torch.addcmul(fine[:, cubes.places], gate, coarse[:, cubes.places // _BLOCK]))

    def _cubes_on(self, device: torch.device) -> _Cubes:
        """A compiled graph makes its own, since it cannot fill a cache."""
        make = partial(_Cubes.of, self.shape, device)
        return make() if torch.compiler.is_compiling() else cached_plan(self._owner, device, device, make)

    def _fine(self, q: Tensor, k: Tensor, v: Tensor, kept: Tensor, cubes: _Cubes, call: AttentionCall) -> Tensor:
        """Attention to the filled places of the kept cubes. `k` and `v` have an axis for the cubes."""

        def over(some: slice, values: Tensor, backend: str = call.backend) -> tuple[Tensor, Tensor]:
            keys = k[:, some].flatten(1, 2)
            layout = DeviceLayout(kept[..., some], q.shape[1], _BLOCK, keys.shape[1])
            inputs = q, keys, values.flatten(1, 2), layout, None, call.scale, backend
            out, lse = sparse_attention(*inputs, return_lse=True)
            return out, lse.transpose(1, 2)[..., None]

        full, edge = slice(self.full_cubes), slice(self.full_cubes, None)
        if self.full_cubes == self.cubes:
            return over(full, v)[0]
        # Dividing by the filled share magnifies rounding, so the cubes at the edges stay in 16 bits.
        exact = "auto" if call.backend == "int8" else call.backend
        filled_share = over(edge, cubes.is_filled[edge].expand_as(v[:, edge]).to(v.dtype), exact)[0][..., :1].clone()
        edge_out, edge_lse = over(edge, v[:, edge], exact)
        if not self.full_cubes:
            return edge_out / filled_share
        full_out, full_lse = over(full, v[:, full])
        full_weight, edge_weight = (full_lse - edge_lse).sigmoid(), (edge_lse - full_lse).sigmoid()
        total = full_weight + edge_weight * filled_share
        return torch.addcmul(full_out * (full_weight / total).to(v.dtype), edge_out, (edge_weight / total).to(v.dtype))


MASKS = {VsaMask.name: VsaMask()}

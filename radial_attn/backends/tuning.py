"""The choice among the portable kernel's builds. It is timed once on each kind of GPU, and kept in Triton's cache."""

import hashlib
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from radial_attn.backends.stopwatch import can_time_on, least_time
from radial_attn.kernels.common.launch import Tiles, tile_width
from radial_attn.kernels.configs import Build, portable_config

_TOKENS, _HEADS = 8192, 16  # of the timed call. A shorter call is not worth the other builds' compilation.
_FILE = "fastest-build-v1.txt"  # holds the build's place in the list
_chosen: dict[tuple[torch.device, torch.dtype, int, bool, int], Build] = {}


def build_for(q: Tensor, tiles: Tiles, int8: bool, arch: int) -> Build:
    """The first long call on a kind of GPU compiles every build, and makes the host wait while they are timed."""
    config = portable_config(arch)
    builds = config.int8_builds if int8 else config.builds
    if len(builds) == 1 or q.shape[1] < _TOKENS or (tiles.height, tiles.width) != config.forward:
        return builds[0]
    key = q.device, q.dtype, tile_width(q.shape[3]), int8, arch
    if key not in _chosen and can_time_on(q.device):
        _chosen[key] = fastest(builds, _conditions(*key), partial(_time_of, *key))
    return _chosen.get(key, builds[0])


def fastest(builds: tuple[Build, ...], conditions: str, time_of: Callable[[Build], float]) -> Build:
    """The build that takes the least time, which is measured unless an earlier process did so under `conditions`."""
    from triton.runtime.cache import get_cache_manager

    folder = get_cache_manager(hashlib.sha256(f"{builds} {conditions}".encode()).hexdigest())
    path = folder.get_file(_FILE) or folder.put(str(builds.index(min(builds, key=time_of))), _FILE, binary=False)
    return builds[int(Path(path).read_text())]


def _conditions(device: torch.device, *variant: object) -> str:
    import triton

    from radial_attn.kernels.portable.forward import attention_kernel

    return repr((torch.cuda.get_device_name(device), triton.__version__, attention_kernel.cache_key, variant))


def _time_of(device: torch.device, dtype: torch.dtype, dim: int, int8: bool, arch: int, build: Build) -> float:
    from triton import OutOfResources

    from radial_attn.kernels.portable.forward import attention

    height, width = portable_config(arch).forward
    count = partial(torch.arange, dtype=torch.int32, device=device)
    rows, columns = _TOKENS // height, _TOKENS // width
    full = Tiles(count(rows + 1) * columns, count(columns).repeat(rows), count(rows)[None], height, width, False)
    x = torch.randn(
        1, _TOKENS, _HEADS, dim, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype
    )
    try:
        return least_time(partial(attention, x, x, x, full, None, dim**-0.5, int8, arch, build), device, repeats=8)
    except OutOfResources:  # another release of Triton may lay shared memory out differently
        return math.inf

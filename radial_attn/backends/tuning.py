"""Autotuning of the portable kernel. Its builds are timed once per GPU model, and the winner is cached on disk."""

import hashlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from radial_attn.backends.machine import why_no_import, why_triton_is_too_old
from radial_attn.backends.rehearsal import for_real, rehearse_once
from radial_attn.backends.stopwatch import can_time_on, least_time
from radial_attn.backends.tiled import tiles_of
from radial_attn.errors import one_line
from radial_attn.kernels.common.launch import Tiles
from radial_attn.kernels.configs import Build, portable_config
from radial_attn.layout import BlockLayout

_TOKENS, _HEADS = 8192, 16  # of the timed call. A shorter call is not worth the other builds' compilation.
_FILE = "fastest-build-v1.txt"  # in Triton's cache; holds the index of the fastest build
_MOST_ERROR = 0.01  # between two builds, whose rounding differs by about 0.002
_PLAIN, _GLUON = "radial_attn.kernels.portable.forward", "radial_attn.kernels.sm80.forward"
_chosen: dict["_Trial", Build] = {}


def build_for(q: Tensor, tiles: Tiles, int8: bool, arch: int) -> Build:
    """The first long call on a kind of GPU compiles every build, and makes the host wait while they are timed."""
    config = portable_config(arch)
    builds = config.int8_builds if int8 else config.builds
    if len(builds) == 1 or q.shape[1] < _TOKENS:
        return builds[0]
    trial = _Trial(q.device, q.dtype, q.shape[3], (tiles.height, tiles.width), int8, arch)
    if trial not in _chosen and can_time_on(q.device):
        builds = tuple(b for b in builds if b.takes(trial.dim, trial.tile) and (not b.gluon or _has_gluon()))
        _chosen[trial] = for_real(partial(fastest, builds, trial.conditions(builds), partial(trial.time_of, builds)))
    return _chosen.get(trial, builds[0])


def _has_gluon() -> bool:
    if why_triton_is_too_old((3, 6)):
        return False
    if reason := why_no_import(_GLUON, "upgrade radial_attn, or install an older Triton"):
        _pass_over(reason)
    return not reason


def _pass_over(reason: str) -> None:
    warnings.warn(f"radial_attn passes over one build of its kernel, and so may be slower: {reason}", stacklevel=2)


def fastest(builds: tuple[Build, ...], conditions: str, time_of: Callable[[Build], float]) -> Build:
    """The build that takes the least time, which is measured unless an earlier process did so under `conditions`."""
    from triton.runtime.cache import get_cache_manager

    folder = get_cache_manager(hashlib.sha256(f"{builds} {conditions}".encode()).hexdigest())
    path = folder.get_file(_FILE) or folder.put(str(builds.index(min(builds, key=time_of))), _FILE, binary=False)
    return builds[int(Path(path).read_text())]


@dataclass(frozen=True)
class _Trial:
    """The kind of call that builds are timed on. It keeps every block."""

    device: torch.device = field(repr=False)  # GPUs of one kind share a choice
    dtype: torch.dtype
    dim: int
    tile: tuple[int, int]
    int8: bool
    arch: int

    def conditions(self, builds: tuple[Build, ...]) -> str:
        import triton

        code = [import_module(_GLUON if build.gluon else _PLAIN).attention_kernel.cache_key for build in builds]
        return repr((torch.cuda.get_device_name(self.device), triton.__version__, code, self))

    def time_of(self, builds: tuple[Build, ...], build: Build) -> float:
        """Infinite if the build fails or disagrees with the first. It may be untested on this GPU, so we check."""
        from triton import OutOfResources

        from radial_attn.kernels.portable.forward import attention

        full = tiles_of(BlockLayout.full(_TOKENS, self.tile), self.tile, self.device)
        generator = torch.Generator(self.device).manual_seed(0)
        q, k, v = torch.randn(
            3, 1, _TOKENS, _HEADS, self.dim, generator=generator, device=self.device, dtype=self.dtype
        )
        call = partial(attention, q, k, v, full, None, self.dim**-0.5, self.int8, self.arch)
        rehearse_once(self, self.device, lambda: [call(each) for each in builds])
        try:
            want, out = call(builds[0])[0].float(), call(build)[0].float()
        except OutOfResources:  # another release of Triton may lay shared memory out differently
            return math.inf
        except torch.OutOfMemoryError:
            raise  # this is not the build's fault, so it must not be cached
        except Exception as error:  # a compiler can fail in any way
            _pass_over(f"{build} does not compile here ({one_line(error)})")
            return math.inf
        if (out - want).norm() < _MOST_ERROR * want.norm():
            return least_time(partial(call, build), self.device, repeats=8)
        _pass_over(f"{build} gives a wrong result here")
        return math.inf

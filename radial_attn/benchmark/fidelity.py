"""The fidelity benchmark: each method's error against dense attention, and its time, on real activations."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radial_attn.backends import BACKENDS, Problem, choose_backend
from radial_attn.backends.stopwatch import time_call
from radial_attn.benchmark.dense import dense_attention
from radial_attn.benchmark.vjepa import Encoder, check_clips, read_clip
from radial_attn.errors import InputError
from radial_attn.grid import TokenGrid
from radial_attn.masks.adaptive.levels import LEVELS
from radial_attn.runtime import Runtime

METHODS = ("dense", "int8", "radial", "far-field", "adaptive", "adaptive-int8", "quality", "sol", "spark")
_DENSITIES, _THRESHOLDS, _BUDGET = (0.05, 0.1, 0.2, 0.3), (1.5, 1.0, 0.5), 0.9
_FIRST_LAYER, _LAYER_STEP = 2, 4
_MAX_SIDE, _MAX_PIXELS = 8192, 2**29  # those pixels make a million of V-JEPA 2's tokens


@dataclass(frozen=True)
class Score:
    """The mean relative L2 error against dense attention, and the median time, over all clips' measured layers."""

    method: str
    setting: str
    density: float | None
    error: float
    ms: float


@dataclass(frozen=True)
class FidelityResult:
    grid: TokenGrid
    heads: int
    layers: list[int]
    scores: list[Score]
    skipped: dict[str, str]  # method -> why


@dataclass
class _Contender:
    method: str
    setting: str
    attend: Callable[..., Tensor]  # takes q, k, v and `scale`
    density: Callable[[], float | None]
    cases: list[tuple[float, float]] = field(default_factory=list)

    def score(self) -> Score:
        errors, times = zip(*self.cases, strict=True)
        return Score(self.method, self.setting, self.density(), statistics.fmean(errors), statistics.median(times))


def check_clip_size(height: int, width: int, frames: int) -> None:
    if max(height, width) > _MAX_SIDE or height * width * frames > _MAX_PIXELS:
        raise InputError(
            f"the size {height}x{width}x{frames} is too large: fidelity takes at most {_MAX_SIDE:,} pixels a side, "
            f"and {_MAX_PIXELS:,} in a clip, as in 2048x2048x128; ask for less"
        )


def measure_fidelity(
    videos: Sequence[Path],
    model: str,
    size: tuple[int, int, int],
    methods: Sequence[str],
    device: torch.device,
    progress: Callable[[str], None],
) -> FidelityResult:
    """The model itself runs dense, so that every method gets the same inputs, from every fourth layer."""
    check_clips(videos, size[2])
    encoder = Encoder(model, size, device)
    config = encoder.module.config
    if not (layers := list(range(_FIRST_LAYER, config.num_hidden_layers, _LAYER_STEP))):
        raise InputError(f"{model!r} has too few layers; give a model with more than {_FIRST_LAYER}")
    dim, problem = encoder.head_dim, encoder.problem
    skipped = {method: reason for method in methods if (reason := _why_not(method, problem))}
    running = [method for method in METHODS if method == "dense" or (method in methods and method not in skipped)]
    contenders = [one for method in running for one in _contenders(method, encoder.grid, problem)]

    def attend(name: str, layer: int, *tensors: Tensor) -> Tensor:
        q, k, v = encoder.kernel_inputs(*tensors)
        dense = dense_attention(q, k, v, scale=dim**-0.5).float()
        if layer in layers:
            progress(f"{name}, layer {layer}")
            for contender in contenders:
                call = partial(contender.attend, q, k, v, scale=dim**-0.5)
                error = float((call() - dense).norm() / dense.norm())  # this call also compiles and plans
                contender.cases.append((error, time_call(call, device)))
        return dense[..., :dim]

    for path in videos:
        encoder.run(read_clip(path, size), partial(attend, path.name))
    scores = [contender.score() for contender in contenders]
    return FidelityResult(encoder.grid, config.num_attention_heads, layers, scores, skipped)


def _why_not(method: str, problem: Problem) -> str | None:
    if method in ("sol", "spark"):
        if find_spec("comfy_kitchen") is None:
            return "it needs pip install comfy-kitchen"
        import comfy_kitchen

        fits = comfy_kitchen.sol_attn_is_available(problem.device, problem.head_dim)
        return None if fits else "comfy-kitchen has no kernel for this device"
    if method.endswith("int8"):
        return BACKENDS["int8"].why_not(problem) if problem.device.type == "cuda" else "it needs a GPU"
    return None


def _contenders(method: str, grid: TokenGrid, problem: Problem) -> Iterator[_Contender]:
    def ours(setting: str, **settings: Any) -> _Contender:
        backend = "int8" if method.endswith("int8") else choose_backend("auto", problem).name  # `auto` may run dense
        runtime = Runtime(dense_steps=0, dense_layers=0, backend=backend, **settings)
        return _Contender(
            method, setting, partial(runtime.attention, layer=0, grid=grid), lambda: runtime.report().density
        )

    def comfy(setting: str, density: float | None, **arguments: Any) -> _Contender:
        from comfy_kitchen import sol_attn

        return _Contender(method, setting, partial(sol_attn, **arguments), lambda: density)

    if method == "dense":
        yield _Contender(method, "", dense_attention, lambda: 1.0)
    elif method == "int8":
        yield ours("dense", pattern="wan", density=1.0)
    elif method in ("radial", "far-field"):
        yield ours("wan", pattern="wan", far_field=method == "far-field")
        yield ours(f"min_recall {_BUDGET}", pattern="wan", min_recall=_BUDGET, far_field=method == "far-field")
    elif method == "quality":
        yield from (ours(level, quality=level) for level in LEVELS)
    elif method == "sol":
        yield from (comfy(f"tau {tau}", None, tau=tau) for tau in _THRESHOLDS)
    elif method == "spark":
        yield from (comfy(f"density {share}", share, topk_ratio=share, key_order_from=0) for share in _DENSITIES)
    else:
        yield from (ours(f"density {share}", pattern="adaptive", density=share) for share in _DENSITIES)

"""One attention call, timed on dense attention, on peers with the same mask, and on our backends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from radial_attn.backends import BACKENDS, Problem, check_backend, choose_backend
from radial_attn.backends.base import Feature
from radial_attn.backends.flashinfer import planned_wrapper
from radial_attn.backends.machine import arch_of
from radial_attn.benchmark.accuracy import relative_error
from radial_attn.benchmark.dense import dense_attention
from radial_attn.benchmark.timing import interleaved_medians
from radial_attn.benchmark.tolerance.calls import CallChoices, adaptive_call
from radial_attn.errors import BackendError, InputError, one_line
from radial_attn.grid import TokenGrid
from radial_attn.layout import BlockLayout
from radial_attn.layout.block_layout import check_tokens
from radial_attn.masks.adaptive.arrangement import problem_of
from radial_attn.masks.adaptive.attention import adaptive_attention, arrangements
from radial_attn.masks.adaptive.mask import AdaptiveSelector
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.masks.support import Use
from radial_attn.ops.attention import sparse_attention
from radial_attn.runtime.settings import Settings

Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Shape:
    frames: int
    tokens_per_frame: int
    text_tokens: int
    heads: int
    pattern: str
    head_dim: int = 128
    decay_factor: float | None = None
    block_size: int = 128
    density: float | None = None  # with a tolerance, the ceiling
    tolerance: float | None = None

    @property
    def grid(self) -> TokenGrid:
        return TokenGrid(self.frames, self.tokens_per_frame, self.text_tokens)

    def settings(self) -> Settings:
        names = "pattern", "decay_factor", "block_size", "density", "tolerance"
        return Settings(**{name: getattr(self, name) for name in names})

    def blocks(self) -> BlockLayout | AdaptiveRule:
        settings = self.settings()
        check_tokens(self.grid.tokens)
        selector = settings.mask.prepare(self.grid, settings)
        if isinstance(selector, AdaptiveSelector):
            return selector.rule
        if selector.layout is None or selector.layout.heads is not None:
            raise InputError(f"bench cannot time the pattern {self.pattern!r}; choose wan, hunyuan or adaptive")
        return selector.layout


SHAPES = {
    "hunyuan": Shape(30, 3840, 0, 24, "hunyuan"),
    "wan": Shape(18, 3840, 0, 40, "wan"),
    "wan-480p": Shape(21, 1560, 0, 12, "wan"),
    "wan-720p": Shape(21, 3600, 0, 40, "wan"),
    "hunyuan-720p": Shape(33, 3600, 256, 24, "hunyuan"),
    "hunyuan-2x": Shape(64, 3840, 0, 24, "hunyuan"),
    "hunyuan-3x": Shape(96, 3840, 0, 24, "hunyuan"),
    "hunyuan-4x": Shape(128, 3840, 0, 24, "hunyuan"),
    "small": Shape(24, 512, 0, 2, "wan", head_dim=64),
}
CONTENDERS = ("dense", "flex", "flashinfer-fa2", "flashinfer-fa3", *BACKENDS, "auto")
ALONE = "{} alone"  # the row of a backend at the ceiling's density, with no tolerance


def default_contenders(device: torch.device, tolerance: float | None) -> list[str]:
    """On a GPU, plain torch is left out, as it takes seconds a call. Only under a tolerance can `auto` run dense."""
    names = [name for name in CONTENDERS if name != "auto" or tolerance is not None]
    return [name for name in names if device.type != "cuda" or name not in BACKENDS or BACKENDS[name].gpu_kernels]


@dataclass(frozen=True)
class Timing:
    contender: str
    ms: float
    tflops: float  # on the kept blocks; on all of them for dense attention
    speedup: float  # over dense attention
    error: float
    extra_memory: float | None  # the peak beyond inputs and results, as a share of Q, K and V; None off the GPU


@dataclass(frozen=True)
class ShapeResult:
    name: str
    shape: Shape
    backward: bool
    density: float
    timings: list[Timing]
    skipped: dict[str, str]  # contender -> why
    choosing_ms: float | None = None  # all of adaptive attention but its last kernel
    check_ms: float | None = None  # what a tolerance adds to that


def measure_shape(
    name: str,
    shape: Shape,
    contenders: Sequence[str],
    device: torch.device,
    dtype: torch.dtype,
    seconds: float,
    backward: bool = False,
) -> ShapeResult:
    """Dense attention always runs, as the baseline. With `backward`, each call also computes the gradients."""
    blocks, tokens = shape.blocks(), shape.grid.tokens
    if backward:
        shape.settings().check_support(Use.GRADIENTS)
    layout = blocks if isinstance(blocks, BlockLayout) else None
    generator = torch.Generator(device).manual_seed(0)
    size = 1, tokens, shape.heads, shape.head_dim
    q, k, v = (
        torch.randn(size, generator=generator, device=device, dtype=dtype).requires_grad_(backward) for _ in range(3)
    )
    out_grad = torch.randn(size, generator=generator, device=device, dtype=dtype) if backward else None
    calls, checks, skipped = {}, {}, {}
    rows = {contender: (contender, shape) for contender in ("dense", *contenders)}
    if shape.tolerance is not None and shape.density is not None:
        rows |= {ALONE.format(one): (one, replace(shape, tolerance=None)) for one in contenders if one != "dense"}
    for row, (contender, own) in rows.items():
        if contender in skipped:
            continue
        try:
            call = _prepare(contender, q, k, v, own)
            if out_grad is not None:
                call = partial(_with_backward, call, (q, k, v), out_grad)
            if contender != "dense":
                call()  # compiles and plans
            out, extra = _with_extra_memory(call, q)
        except Exception as error:  # one peer's failure should not cost the others' figures
            if contender == "dense":
                raise
            skipped[row] = str(error) if isinstance(error, BackendError) else one_line(error)
            continue
        calls[row] = call
        checks[row] = relative_error(out, q, k, v, None if contender == "dense" else layout), extra
        del out

    times = interleaved_medians(calls, device, seconds)
    dense_flops = (14 if backward else 4) * tokens**2 * shape.heads * shape.head_dim
    densities = {row: _density(*rows[row], q, k, v) for row in times if row != "dense"}
    timings = []
    for row, ms in times.items():
        flops = dense_flops * densities.get(row, 1)
        timings.append(Timing(row, ms, flops / ms / 1e9, times["dense"] / ms, *checks[row]))
    choosing_ms = check_ms = None
    if isinstance(blocks, AdaptiveRule) and shape.tolerance is None:
        (choosing_ms,) = _choosing_ms(q, k, v, [blocks], seconds)
    elif isinstance(blocks, AdaptiveRule) and shape.density is not None and not blocks.is_dense(tokens, tokens):
        choosing_ms, checking_too = _choosing_ms(q, k, v, [replace(blocks, tolerance=None), blocks], seconds)
        check_ms = checking_too - choosing_ms
    density = next(iter(densities.values())) if densities else _density("auto", shape, q, k, v)
    return ShapeResult(name, shape, backward, density, timings, skipped, choosing_ms, check_ms)


def _density(backend: str, shape: Shape, q: Tensor, k: Tensor, v: Tensor) -> float:
    """The share of blocks that a call keeps. Under a tolerance, only a call can tell."""
    if shape.tolerance is not None:
        call = adaptive_call(shape.grid, backend, shape.tolerance, shape.density)
        return CallChoices.of(call(q, k, v, shape.head_dim**-0.5).checks).density
    blocks = shape.blocks()
    return blocks.density if isinstance(blocks, BlockLayout) else blocks.share_kept(q.shape[1], k.shape[1])


@torch.no_grad()
def _choosing_ms(q: Tensor, k: Tensor, v: Tensor, rules: Sequence[AdaptiveRule], seconds: float) -> list[float]:
    backend = choose_backend("auto", problem_of(q))

    def choose(rule: AdaptiveRule) -> None:
        for _ in arrangements(q, k, v, None, rule, q.shape[3] ** -0.5, backend):
            pass

    calls = {str(rule): partial(choose, rule) for rule in rules}
    for call in calls.values():
        call()
    return list(interleaved_medians(calls, q.device, seconds / 4).values())


def _with_backward(call: Call, inputs: Sequence[Tensor], out_grad: Tensor) -> Tensor:
    out = call()
    torch.autograd.grad(out, inputs, out_grad)
    return out.detach()


def _with_extra_memory(call: Call, q: Tensor) -> tuple[Tensor, float | None]:
    if not q.is_cuda:
        return call(), None
    results = 4 if q.requires_grad else 1
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = call()
    return out, (torch.cuda.max_memory_allocated() - before - results * q.nbytes) / (3 * q.nbytes)


def _prepare(contender: str, q: Tensor, k: Tensor, v: Tensor, shape: Shape) -> Call:
    if contender == "dense":
        return partial(dense_attention, q, k, v)
    layout, is_ours = shape.blocks(), contender == "auto" or contender in BACKENDS
    if isinstance(layout, AdaptiveRule):
        if not is_ours:
            raise BackendError("it has no adaptive attention")
        call = partial(adaptive_attention, q, k, v, trailing=shape.text_tokens, backend=contender)
        if shape.tolerance is None:
            return partial(call, density=layout.density)
        return partial(call, density=shape.density, tolerance=shape.tolerance, grid=shape.grid)
    if contender == "flex":
        return _flex(q, k, v, layout)
    if is_ours:
        return partial(sparse_attention, q, k, v, layout, backend=contender)
    return _bare_flashinfer(q, k, v, layout, contender.removeprefix("flashinfer-"))


def _flex(q: Tensor, k: Tensor, v: Tensor, layout: BlockLayout) -> Call:
    from torch.nn.attention.flex_attention import flex_attention

    if not q.is_cuda:
        raise BackendError("FlexAttention is timed on a GPU only")
    torch.compiler.reset()  # past the recompile limit it would run uncompiled
    compiled, mask = torch.compile(flex_attention, dynamic=False), layout.to_block_mask(q.device)
    heads_first = [t.transpose(1, 2) for t in (q, k, v)]
    tile = {} if layout.block_size == 128 else {"BLOCK_M": layout.q_block, "BLOCK_N": layout.kv_block}
    return lambda: compiled(*heads_first, block_mask=mask, kernel_options=tile).transpose(1, 2)  # type: ignore


def _bare_flashinfer(q: Tensor, k: Tensor, v: Tensor, layout: BlockLayout, kernel: str) -> Call:
    if q.requires_grad:
        check_backend("flashinfer", Feature.GRADIENTS)
    choose_backend("flashinfer", Problem.of(q, layout))
    if layout.kv_tokens % layout.kv_block:
        raise BackendError("bare FlashInfer takes whole key blocks only")
    if kernel == "fa3" and arch_of(q.device) != 90:
        raise BackendError("FlashInfer's fa3 kernel needs a Hopper GPU")
    wrapper = planned_wrapper(layout, q, k, q.shape[3] ** -0.5, kernel)
    return lambda: wrapper.run(q[0], k[0], v[0])[None]

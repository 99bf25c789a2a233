"""A whole denoising run's time, computed from one warm-up and one sparse forward of the full-size transformer."""

import gc
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from radial_attn.adapters import apply
from radial_attn.adapters.diffusers.compiling import compile_block, uncompile_block
from radial_attn.adapters.linears.api import quantize_linears
from radial_attn.adapters.linears.products import why_not_fast
from radial_attn.backends import Problem, choose_backend
from radial_attn.backends.stopwatch import time_call
from radial_attn.benchmark.first_blocks import FEWEST_BLOCKS, first_blocks
from radial_attn.benchmark.tolerance.ceilings import with_usual_ceilings
from radial_attn.errors import BackendError, InputError
from radial_attn.families import FAMILIES, PRESETS, Preset
from radial_attn.masks import RADIAL
from radial_attn.runtime.settings import Settings


class Variant(NamedTuple):
    """One row of the table. With no backend, the model is not patched. With no quality, it runs the radial mask."""

    backend: str | None
    compiled: bool
    quality: str | None = None
    linears: str | None = None


# Stock eager diffusers is the baseline, and always runs. 8-bit linears come last, because they change the weights.
VARIANTS = {
    "stock": Variant(None, False),
    "stock-compiled": Variant(None, True),
    "exact": Variant("auto", False),
    "exact-compiled": Variant("auto", True),
    "int8-compiled": Variant("int8", True),
    **{level: Variant("auto", True, level) for level in ("best", "balanced", "fast")},
    "balanced-int8-linears-eager": Variant("auto", False, "balanced", "int8"),
    "balanced-int8-linears": Variant("auto", True, "balanced", "int8"),
    "balanced-fp8": Variant("auto", True, "balanced", "fp8"),
    "fast-fp8": Variant("auto", True, "fast", "fp8"),
}


@dataclass(frozen=True)
class RunTime:
    variant: str
    dense_s: float  # one forward in a step of the warm-up, which is dense unless `quality` gives it a tolerance
    sparse_s: float | None  # one forward in a sparse step
    denoising_s: float  # those two, weighted by the schedule
    speedup: float
    peak_gib: float | None
    backend: str | None
    warmup_steps: int
    ceiling: float | None  # on a level's density, in place of what real weights would let it choose
    warmup_ceiling: float | None


@dataclass(frozen=True)
class ModelResult:
    name: str
    size: tuple[int, int, int]  # height, width, frames
    steps: int
    dense_steps: int
    forwards_per_step: int
    runs: list[RunTime]
    skipped: dict[str, str]
    blocks: int | None = None  # of each kind, if only those were timed


@torch.no_grad()
def measure_model(
    preset: Preset,
    variants: Sequence[str],
    device: torch.device,
    dtype: torch.dtype,
    progress: Callable[[str], None],
    blocks: int | None = None,
    **ceilings: float,
) -> ModelResult:
    """`blocks` is how many of each kind to time. `density` and `warmup_density` replace a level's ceilings."""
    family = FAMILIES[preset.transformer_class]
    if family.benchmark is None:
        known = ", ".join(name for name, other in PRESETS.items() if FAMILIES[other.transformer_class].benchmark)
        raise InputError(f"bench has no inputs for {preset.name}; choose from {known}")
    preset.grid()  # refuses a size that the model cannot take
    levels = {variant.quality: _settings(preset, variant.quality, **ceilings) for variant in VARIANTS.values()}
    model = random_transformer(preset, device, dtype)
    inputs = random_inputs(preset, model.config, device, dtype)
    forwards, steps = forwards_per_step(preset), preset.steps

    runs: list[RunTime] = []
    skipped, linears = {}, None
    problem = Problem(device, dtype, model.config.attention_head_dim)
    for name in (name for name in VARIANTS if name == "stock" or name in variants):
        if reason := _why_not(variant := VARIANTS[name], problem):
            skipped[name] = reason
            continue
        progress(name)
        if variant.linears and variant.linears != linears:
            if linears:
                del model  # two of them would not fit
                gc.collect()
                model = random_transformer(preset, device, dtype)
            quantize_linears(model, linears := variant.linears)
        settings = levels[variant.quality]
        warmup = len(settings.warmup_steps(steps)) if variant.backend else steps
        first, sparse, peak, ran_on = _time_variant(model, inputs, preset, variant, settings, blocks, device)
        total = forwards * (warmup * first + (steps - warmup) * (sparse or first))
        speedup = runs[0].denoising_s / total if runs else 1.0
        caps = (settings.density, settings.warmup_density) if variant.quality else (None, None)
        runs.append(RunTime(name, first, sparse, total, speedup, peak, ran_on, warmup, *caps))
    size = preset.height, preset.width, preset.frames
    dense_steps = len(levels[None].warmup_steps(steps))
    return ModelResult(preset.name, size, steps, dense_steps, forwards, runs, skipped, blocks)


def forwards_per_step(preset: Preset) -> int:
    """Guidance doubles the work, in one batch or in two forwards, unless it is distilled into the model."""
    benchmark = FAMILIES[preset.transformer_class].benchmark
    return 1 if preset.guidance <= 1 else 2 if benchmark is None else benchmark.forwards_per_step


def _settings(preset: Preset, quality: str | None, **ceilings: Any) -> Settings:
    """Those of a level with its ceilings, or else of the radial mask."""
    usual = with_usual_ceilings(Settings(quality=quality).filled_from(preset.settings), preset.grid().video_tokens)
    return replace(usual, **ceilings) if quality else usual


def _time_variant(
    model: Any,
    inputs: dict[str, Any],
    preset: Preset,
    variant: Variant,
    level: Settings,
    blocks: int | None,
    device: torch.device,
) -> tuple[float, float | None, float | None, str | None]:
    """Seconds for a warm-up and a sparse forward, the peak GiB, and the backend that ran the sparse one."""
    peaks, lists = [], [path.removesuffix(".*") for path in FAMILIES[preset.transformer_class].block_paths]

    def forward() -> float:
        with first_blocks(model, lists, FEWEST_BLOCKS, device):
            model(**inputs)  # compiles and plans, at a fraction of a whole forward pass's cost
        outputs = []
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with first_blocks(model, lists, blocks, device) as left_out:
            seconds = time_call(lambda: outputs.append(model(**inputs).sample), device) / 1e3 + left_out()
        if device.type == "cuda":
            peaks.append(torch.cuda.max_memory_allocated() / 2**30)
        if not outputs[0].isfinite().all():
            raise RuntimeError("the random model's output is not finite, so its time would mean nothing")
        return seconds

    with ExitStack() as stack:
        if variant.backend is None:
            for name in lists if variant.compiled else ():
                for block in getattr(model, name):
                    compile_block(block)
                    stack.callback(uncompile_block, block)
            return forward(), None, max(peaks, default=None), None
        method: dict[str, Any] = {"pattern": RADIAL}
        if variant.quality is not None:
            method = {name: getattr(level, name) for name in ("quality", "density", "warmup_density")}
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "radial_attn: the verdict")  # the ceiling is there to bind
        handle = apply(model, preset=preset.name, backend=variant.backend, compile=variant.compiled, **method)
        stack.enter_context(handle)
        handle.set_step(0, preset.steps)
        first = forward()
        handle.set_step(preset.steps - 1, preset.steps)
        return first, forward(), max(peaks, default=None), handle.report().backend


def _why_not(variant: Variant, problem: Problem) -> str | None:
    try:
        choose_backend(variant.backend or "auto", problem)
    except (BackendError, InputError) as error:
        return str(error)
    return why_not_fast(variant.linears, problem.device, problem.dtype) if variant.linears else None


def random_transformer(preset: Preset, device: torch.device, dtype: torch.dtype) -> Any:
    """Build the transformer directly on the device, with random weights in the dtypes that `from_pretrained` uses."""
    import diffusers

    default = torch.get_default_dtype()
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with device:
            model = getattr(diffusers, preset.transformer_class)(**preset.config)
    finally:
        torch.set_default_dtype(default)
    for name, weight in model.named_parameters():
        if set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
            weight.data = weight.data.float()
    return model.eval()


def random_inputs(preset: Preset, config: Any, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(1, *shape, device=device, dtype=dtype)

    side = preset.vae_stride[1]
    inputs = {
        "hidden_states": noise(config.in_channels, preset.grid().frames, preset.height // side, preset.width // side),
        "timestep": torch.full((1,), 500.0, device=device),
    }
    benchmark = FAMILIES[preset.transformer_class].benchmark
    assert benchmark is not None
    return inputs | benchmark.conditions(preset, config, noise)

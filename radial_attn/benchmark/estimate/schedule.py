"""`estimate`: a run's denoising time under each setting, from the costs of one layer's parts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from radial_attn.benchmark.denoising import forwards_per_step
from radial_attn.benchmark.estimate.workload import Costs, Workload
from radial_attn.runtime.settings import Settings


@dataclass(frozen=True)
class Estimate:
    """Seconds of denoising, with no text encoding, decoding or compiling.

    Attributes:
        density: That of the steps after the warm-up, or None if they run dense.
        note: Why there is no density.
    """

    setting: str
    seconds: float
    attention_seconds: float
    speedup: float
    density: float | None = None
    note: str | None = None


def estimate(work: Workload, costs: Costs, settings: Mapping[str, Settings], fp8: bool = False) -> list[Estimate]:
    """Stock eager diffusers, and then each of the named settings."""
    preset = work.preset
    calls = len(work.depths) * preset.steps * forwards_per_step(preset)
    attention = calls * costs.stock()
    stock = attention + calls * costs.rest(False, False)
    rows = [Estimate("stock", stock, attention, 1.0)]
    for name, given in settings.items():
        own = given.filled_from(preset.settings).at_size(work.grid.video_tokens)
        mean, density, note = _mean_attention(work, costs, own)
        seconds = calls * (mean + costs.rest(own.compile, fp8))
        rows.append(Estimate(name, seconds, calls * mean, stock / seconds, density, note))
    return rows


def _mean_attention(work: Workload, costs: Costs, settings: Settings) -> tuple[float, float | None, str | None]:
    """The mean seconds of a call, by the rules of `Routes`; the density after the warm-up; and why there is none."""
    steps = work.preset.steps
    seconds, density, note = _sparse_call(work, costs, settings)
    if note is not None:
        return costs.stock(), None, note
    sparse_steps = 0 if settings.always_dense else len(settings.sparse_steps(steps))
    stages = [(sparse_steps, seconds)]
    if settings.warmup_density is not None and not settings.always_dense:
        exact = settings.backend if costs.backend(settings.backend).exact else "auto"
        early = _sparse_call(work, costs, replace(settings, density=settings.warmup_density, backend=exact))
        stages += [(len(settings.warmup_steps(steps)), early[0])] if early[2] is None and early[1] < 1 else []
    layers, dense = sum(depth >= (settings.dense_layers or 0) for depth in work.depths), costs.dense(settings)
    mean = dense + sum(count * (call - dense) for count, call in stages) * layers / (steps * len(work.depths))
    return (
        (mean, density, None)
        if sparse_steps and layers
        else (mean, None, "the warm-up or the dense layers cover the whole run")
    )


def _sparse_call(work: Workload, costs: Costs, settings: Settings) -> tuple[float, float, str | None]:
    """Its seconds, its density, and why `auto` would not make it."""
    selector, backend = settings.mask.prepare(work.grid, settings), costs.backend(settings.backend)
    note = backend.why_no_gain(work.grid.tokens, selector.density, costs.device) if settings.backend == "auto" else None
    seconds = 0.0 if note else costs.sparse(settings, selector)
    if settings.backend == "auto" and costs.dense_backend != "native" and seconds >= costs.stock():
        note = f"your attention backend {costs.dense_backend} is faster here than the sparse kernel"
    return seconds, selector.density, note

"""Which stage of the schedule a denoising step is in."""

from enum import Enum, auto

from radial_attn.runtime.settings import Settings


class Stage(Enum):
    WARM_UP = auto()  # the first `dense_steps`: dense, or as `Settings.in_warmup` says
    SPARSE = auto()
    DENSE = auto()


def stage_of_step(settings: Settings, step: int, total: int) -> Stage:
    if settings.always_dense:
        return Stage.DENSE
    if step in settings.warmup_steps(total):
        return Stage.WARM_UP
    return Stage.SPARSE if step in settings.sparse_steps(total) else Stage.DENSE


def stage_of_noise(settings: Settings, step: int, noise: float) -> Stage:
    """For a run of unknown length. A fraction of the run then means one of the way from a `noise` of 1 to 0."""
    first, last, noise = settings.dense_steps or 0, settings.dense_last_steps or 0, min(noise, 1)
    if isinstance(last, float) and round(noise, 6) <= last:
        return Stage.DENSE
    is_warming_up = step < first if isinstance(first, int) else first == 1 or round(1 - noise, 6) < first
    return Stage.WARM_UP if is_warming_up else Stage.SPARSE

"""Triton builds a run's kernels while diffusers is imported and the weights load, so that the first step need not."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from threading import Event

import torch

from radial_attn.backends import Problem, choose_backend
from radial_attn.backends.rehearsal import rehearse
from radial_attn.generation.request.job import AttentionWork
from radial_attn.runtime.report.record import CallRecord
from radial_attn.runtime.routes import Routes


@contextmanager
def building_kernels() -> Iterator[Callable[[AttentionWork], None]]:
    """Yield a function that starts the building, and wait on exit. Errors are left for the real call to raise."""
    pool = ThreadPoolExecutor(1)

    def start(work: AttentionWork) -> None:
        if work.placement.device.type == "cuda":
            queued = Event()
            pool.submit(rehearse, partial(_queue_kernels, work, queued)).add_done_callback(lambda _: queued.set())
            pool.submit(attend_noise, work)  # loads the kernels, and lets each backend pass its trial
            queued.wait()  # imports would compete for Python's lock, and hold back the slowest kernels

    try:
        yield start
    except BaseException:  # a refusal does not wait for the compilers, which finish in the background
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()


def _queue_kernels(work: AttentionWork, queued: Event) -> None:
    attend_noise(work)
    queued.set()


def attend_noise(work: AttentionWork) -> None:
    """Make a call of the run's length and head size on each of its routes."""
    settings, grid, device, dtype = work.settings, work.grid, work.placement.device, work.placement.dtype
    generator = torch.Generator(device).manual_seed(0)  # the user's own random numbers must not move
    noise = partial(torch.randn, 1, grid.tokens, 2, work.head_dim, generator=generator, device=device, dtype=dtype)
    problem = Problem(device, dtype, work.head_dim)
    routes = Routes.choose(grid, problem, work.is_padded, settings.mask, settings, choose_backend)
    has_dense = settings.dense_layers or settings.dense_last_steps or (settings.dense_steps and not routes.warmup)
    if has_dense and routes.dense.selector is not None:
        x = noise()
        routes.dense.attend(CallRecord(), x, x, x, None, work.head_dim**-0.5, lambda q, k, v: q)
    for route in (routes.sparse, routes.warmup):
        if route is not None and route.is_sparse:
            settings.mask.build_kernels(noise, grid, replace(route.settings, backend=route.backend))

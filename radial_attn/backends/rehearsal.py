"""Compiling all the kernels of a call side by side. Left alone, Triton compiles each one as it is first launched.

A rehearsal runs a call's host code and launches nothing: each launch goes to a pool of compilers. Tensors that a kernel
would have written stay uninitialised, so the host code must not read them, or index with them unless it clamps them.
"""

import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, TypeVar

import torch

from radial_attn.backends.stopwatch import can_time_on

_PATIENCE = 3  # seconds. A launch `for_real` may need a queued kernel before the host code can go on.
_Result = TypeVar("_Result")
_rehearsing = ContextVar("rehearsing", default=False)
_replacing_launches = threading.RLock()
_rehearsed: set[Hashable] = set()


def rehearse_once(kind: Hashable, device: torch.device, call: Callable[[], object]) -> None:
    """Rehearse the first call of this kind on a GPU. Errors are left for the real call to raise."""
    if (kind, device) not in _rehearsed and can_time_on(device):
        _rehearsed.add((kind, device))
        if not is_rehearsing():  # or else the call that follows is itself rehearsed
            with suppress(Exception):
                rehearse(call)


def rehearse(call: Callable[[], object]) -> list[Any]:
    """Compile the kernels that `call` would launch, and return one for each launch. Other threads launch as usual."""
    import triton

    kernels: list[Any] = []

    def compile_only(kernel: Any, *args: Any, **options: Any) -> Any:
        if not _rehearsing.get():
            return launch(kernel, *args, **options)
        kernels.append(launch(kernel, *args, **options | {"warmup": True}))
        return None

    def run(compilers: _Compilers) -> None:
        _rehearsing.set(True)
        # Triton 3.4 compiles only on the calling thread.
        with triton.AsyncCompileMode(compilers) if hasattr(triton, "AsyncCompileMode") else nullcontext():
            try:
                call()
            finally:
                compilers.all_queued.set()

    with _replacing_launches, _Compilers() as compilers:
        launch, triton.JITFunction.run = triton.JITFunction.run, compile_only
        try:
            Context().run(run, compilers)
        finally:
            triton.JITFunction.run = launch
    return [kernel.result() if hasattr(kernel, "result") else kernel for kernel in kernels]


def is_rehearsing() -> bool:
    return _rehearsing.get()


def for_real(call: Callable[[], _Result]) -> _Result:
    """Let `call` launch its kernels even within a rehearsal, as it must if it times them."""
    return Context().run(call)


class _Compilers(ThreadPoolExecutor):
    """Threads suffice, because Triton holds Python's lock for only a sixth of a compilation.

    They wait until all kernels are queued. Competing for that lock would slow the host code, whose last kernel, the
    attention itself, takes the longest.
    """

    def __init__(self) -> None:
        super().__init__(2 * (os.cpu_count() or 1))
        self.all_queued = threading.Event()

    def submit(self, build: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        return super().submit(_compile, partial(build, *args, **options), self.all_queued)


def _compile(build: Callable[[], Any], all_queued: threading.Event) -> Any:
    from triton.runtime import driver

    all_queued.wait(_PATIENCE)
    try:
        kernel = build()
    except Exception:  # Ctrl-C also stops ptxas, and Triton 3.8 would raise that error again at every later launch
        kernel = build()
    with suppress(Exception):  # Triton 3.6 runs a C compiler for each launcher. The first launch raises its errors.
        driver.active.launcher_cls(kernel.src, kernel.metadata)
    return kernel

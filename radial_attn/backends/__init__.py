"""The table of backends, and the choice among them."""

import warnings
from typing import Any

from radial_attn.backends.base import Backend, Feature, Problem
from radial_attn.discovery import declared
from radial_attn.errors import BackendError, InputError

__all__ = ["BACKENDS", "Backend", "Feature", "Problem", "check_backend", "choose_backend", "why_no_gpu_kernel"]

# `auto` takes the first exact one that can run. `reference` always can, so those after it run only by name.
BACKENDS: dict[str, Backend[Any]] = {
    backend.name: backend for backend in sorted(declared(__name__, "BACKEND"), key=lambda backend: backend.rank)
}


def check_backend(name: str, *needs: Feature) -> None:
    """Raise unless `name` is `"auto"`, or that of a backend with these features. It does not look at the machine."""
    if name == "auto":
        return
    if not isinstance(name, str) or name not in BACKENDS:
        raise InputError(f"unknown backend {name!r}; choose from auto, {', '.join(BACKENDS)}")
    for feature in needs:
        if feature not in BACKENDS[name].features:
            able = ", ".join(other for other, backend in BACKENDS.items() if feature in backend.features)
            other_way = "generate under torch.no_grad()" if feature is Feature.GRADIENTS else "turn that option off"
            raise BackendError(f"backend {name!r} cannot run: {feature.value}; use auto, {able}, or {other_way}")


def choose_backend(name: str, problem: Problem) -> Backend[Any]:
    """The backend that runs `problem`. A named one that cannot raises `BackendError`."""
    check_backend(name)
    if name != "auto":
        backend = BACKENDS[name]
        if reason := backend.why_not(problem) or backend.why_broken(problem):
            raise BackendError(f"backend {name!r} cannot run: {reason}. backend='auto' picks one that can")
        return backend
    for backend in BACKENDS.values():
        # Triton's interpreter can run GPU kernels on a CPU, but only as a test.
        if not backend.exact or (backend.gpu_kernels and problem.device.type != "cuda") or backend.why_not(problem):
            continue
        if not (reason := backend.why_broken(problem)):
            return backend
        warnings.warn(f"radial_attn falls back from {backend.name!r} to a slower backend: {reason}", stacklevel=2)
    raise AssertionError("the reference backend runs every problem")


def why_no_gpu_kernel(problem: Problem) -> str | None:
    """Why `auto` falls back to plain torch on a GPU, or None. This is the portable kernel's reason."""
    if problem.device.type != "cuda" or choose_backend("auto", problem).gpu_kernels:
        return None
    portable = BACKENDS["triton"]
    return f"the GPU kernel cannot run: {portable.why_not(problem) or portable.why_broken(problem)}"

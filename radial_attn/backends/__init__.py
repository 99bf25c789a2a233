"""The table of backends, and the choice among them."""

import warnings

from radial_attn.backends.base import Backend, DifferentiableBackend, Problem, RefinableBackend
from radial_attn.backends.flashinfer import FlashInfer
from radial_attn.backends.hopper import Hopper
from radial_attn.backends.int8 import Int8
from radial_attn.backends.portable import Portable
from radial_attn.backends.reference import Reference
from radial_attn.backends.sage import Sage
from radial_attn.errors import BackendError, InputError

__all__ = [
    "BACKENDS",
    "BACKEND_NAMES",
    "Backend",
    "Problem",
    "check_backend_name",
    "check_differentiable",
    "check_refinable",
    "choose_backend",
]

# `auto` takes the first that can run. `reference` always can, so those after it run only by name.
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (Hopper(), Portable(), Reference(), Int8(), FlashInfer(), Sage())
}
BACKEND_NAMES = ("auto", *BACKENDS)


def check_backend_name(name: str) -> None:
    if name not in BACKEND_NAMES:
        raise InputError(f"unknown backend {name!r}; choose from {', '.join(BACKEND_NAMES)}")


def check_differentiable(name: str) -> None:
    if name != "auto" and not isinstance(BACKENDS[name], DifferentiableBackend):
        raise BackendError(
            f"backend {name!r} has no gradients; train with backend='auto', or generate under torch.no_grad()"
        )


def check_refinable(name: str, setting: str) -> None:
    if name != "auto" and not isinstance(BACKENDS[name], RefinableBackend):
        able = [other for other, backend in BACKENDS.items() if isinstance(backend, RefinableBackend)]
        raise BackendError(f"backend {name!r} does not take {setting}; use auto, {', '.join(able)}, or leave it out")


def choose_backend(name: str, problem: Problem) -> Backend:
    """The backend that runs `problem`. A named one that cannot raises `BackendError`."""
    check_backend_name(name)
    if name != "auto":
        backend = BACKENDS[name]
        if reason := backend.why_not(problem) or backend.why_broken(problem):
            raise BackendError(f"backend {name!r} cannot run: {reason}. backend='auto' picks one that can")
        return backend
    if problem.device.type != "cuda":  # Triton's interpreter can run on a CPU, but only as a test
        return BACKENDS["reference"]
    for backend in BACKENDS.values():
        if backend.why_not(problem):
            continue
        if not (reason := backend.why_broken(problem)):
            return backend
        warnings.warn(f"radial_attn falls back from {backend.name!r} to a slower backend: {reason}", stacklevel=2)
    raise AssertionError("the reference backend runs every problem")

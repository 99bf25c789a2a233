"""`radial-attn doctor`."""

import torch
import typer

from radial_attn.attention import sparse_attention
from radial_attn.backends import BACKENDS, Backend, Problem, choose_backend
from radial_attn.backends.machine import default_dtype
from radial_attn.benchmark.accuracy import relative_error
from radial_attn.benchmark.system import default_device, describe_system
from radial_attn.errors import one_line
from radial_attn.mask import radial_layout

_EXACT_LIMIT, _QUANTISED_LIMIT = 0.005, 0.05


def doctor() -> None:
    """Show versions and the GPU, and test each backend or say why it cannot run. Fails if one gives a wrong result."""
    device = default_device()
    for name, fact in describe_system(device).items():
        typer.echo(f"{name:<19}{fact}")
    problem = Problem(device, default_dtype(device), head_dim=128)
    typer.echo(f"\nBackends, for {problem.dtype} and head size {problem.head_dim}:")
    healthy = True
    for name, backend in BACKENDS.items():
        if reason := backend.why_not(problem) or backend.why_broken(problem):
            verdict = f"unavailable: {reason}"
        else:
            passed, verdict = _self_test(backend, problem)
            healthy &= passed
        typer.echo(f"  {name:<12}{verdict}")
    typer.echo(f"\nbackend='auto' takes {choose_backend('auto', problem).name}.")
    if not healthy:
        raise typer.Exit(1)


def _self_test(backend: Backend, problem: Problem) -> tuple[bool, str]:
    layout = radial_layout(10, 200, 77)  # ragged, with text, and with blocks to skip
    noise = torch.randn(3, 1, layout.tokens, 2, problem.head_dim, generator=torch.Generator().manual_seed(0))
    q, k, v = noise.to(problem.device, problem.dtype)
    try:
        error = relative_error(sparse_attention(q, k, v, layout, backend=backend.name), q, k, v, layout)
    except Exception as failure:
        return False, f"FAILED: {one_line(failure)}"
    limit = _EXACT_LIMIT if backend.exact else _QUANTISED_LIMIT
    if error < limit:
        return True, f"ok, error {error:.1e} against float32"
    return False, f"FAILED: error {error:.1e} against float32, over {limit}; do not use it"

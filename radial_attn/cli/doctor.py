"""`radial-attn doctor`."""

import torch
import typer
from torch import Tensor

from radial_attn.attention import sparse_attention
from radial_attn.backends import BACKENDS, Backend, Problem, choose_backend
from radial_attn.backends.base import RefinableBackend
from radial_attn.backends.machine import default_dtype
from radial_attn.benchmark.accuracy import relative_error
from radial_attn.benchmark.system import default_device, describe_system
from radial_attn.errors import one_line
from radial_attn.layout import BlockLayout
from radial_attn.mask import radial_layout
from radial_attn.recall import sampled_recall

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
    limit = _EXACT_LIMIT if backend.exact else _QUANTISED_LIMIT
    try:
        error = relative_error(sparse_attention(q, k, v, layout, backend=backend.name), q, k, v, layout)
        if not error < limit:
            return False, f"FAILED: error {error:.1e} against float32, over {limit}; do not use it"
        has_own_kernels = isinstance(backend, RefinableBackend) and backend.name != "reference"
        if has_own_kernels and not _quality_agrees(backend.name, q, k, v, layout, 2 * limit):
            return False, "FAILED: its far field or recall is wrong; do without far_field, measure and min_recall"
    except Exception as failure:
        return False, f"FAILED: {one_line(failure)}"
    return True, f"ok, error {error:.1e} against float32"


def _quality_agrees(backend: str, q: Tensor, k: Tensor, v: Tensor, layout: BlockLayout, limit: float) -> bool:
    def results(name: str) -> tuple[Tensor, Tensor]:
        recall = sampled_recall(q, k, layout, (0, layout.tokens), None, q.shape[3] ** -0.5, name)
        return sparse_attention(q, k, v, layout, backend=name, far_field=True).float(), recall

    pairs = zip(results(backend), results("reference"), strict=True)
    return all((got - want).norm() < limit * want.norm() for got, want in pairs)

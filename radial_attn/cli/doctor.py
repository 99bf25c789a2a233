"""`radial-attn doctor`."""

import typer


def doctor() -> None:
    """Show versions and the GPU, and test each backend or say why it cannot run.

    It fails if a backend gives a wrong result.
    """
    from radial_attn.backends import BACKENDS, Problem, choose_backend
    from radial_attn.backends.machine import default_device, default_dtype
    from radial_attn.benchmark.environment import describe_system
    from radial_attn.benchmark.self_test import check_on_this_machine
    from radial_attn.masks.adaptive.precision import LEAST_TOLERANCE, fastest_within

    device = default_device()
    for name, fact in describe_system(device).items():
        typer.echo(f"{name:<19}{fact}")
    problem, verdicts = Problem(device, default_dtype(device), head_dim=128), []
    typer.echo(f"\nBackends, for {problem.dtype} and head size {problem.head_dim}:")
    for name, backend in BACKENDS.items():
        verdicts.append(check_on_this_machine(backend, problem))
        typer.echo(f"  {name:<12}{verdicts[-1].text}")
    exact = choose_backend("auto", problem)
    fastest = fastest_within(LEAST_TOLERANCE, 100_000**2, exact, problem)
    also = (
        "" if fastest.exact else f", and {fastest.name} where that is faster, at a tolerance from {LEAST_TOLERANCE:g}"
    )
    typer.echo(f"\nbackend='auto' takes {exact.name}{also}.")
    if any(verdict.is_wrong for verdict in verdicts):
        raise typer.Exit(1)

"""The tables of `radial-attn fidelity --tolerance` and `--synthetic`. Each function returns what `--json` holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from radial_attn.cli.console import say, table, table_row

if TYPE_CHECKING:
    import torch

    from radial_attn.benchmark.tolerance.encoder import Call, ToleranceScore

ENCODER_NOTICE = "V-JEPA 2 is a video encoder, not a diffusion model"


def show_tolerances(
    videos: Sequence[Path],
    encoder: str,
    size: tuple[int, int, int],
    tolerances: Sequence[float],
    backend: str,
    device: torch.device,
    machine: str,
) -> dict[str, Any]:
    from radial_attn.benchmark.tolerance.encoder import score_tolerances

    result = score_tolerances(videos, encoder, size, tolerances, backend, device, _show_layer)
    typer.echo(
        f"{result.grid.tokens:,} tokens and {result.heads} heads on {machine}, with {result.backend}\n"
        f"{ENCODER_NOTICE}. Each column is {len(result.scores[0].calls)} calls, and a dense one takes "
        f"{result.dense_ms:.1f} ms."
    )
    columns = [_column(score) for score in result.scores]
    for name in columns[0]:
        typer.echo(table_row([name, *(column[name] for column in columns)], 36, 9))
    rows = [("density", "rms error", "ms")]
    rows += [(f"{one.density:.3f}", f"{one.error:.4f}", f"{one.ms:.2f}") for one in result.densities]
    typer.echo(table("The one density for all heads is interpolated between these, and is - outside them:", rows, {}))
    return asdict(result)


def _show_layer(calls: dict[float, Call]) -> None:
    first = next(iter(calls.values()))
    parts = [
        f"{call.error / tolerance:.2f} of {tolerance:g} at density {call.choices.density:.3f} in {call.ms:.1f} ms"
        for tolerance, call in calls.items()
        if call.choices
    ]
    say(f"{first.clip}, layer {first.layer}: error {'; '.join(parts)}")


def _column(score: ToleranceScore) -> dict[str, str]:
    one = score.one_density
    return {
        "tolerance": f"{score.tolerance:g}",
        "mean density": f"{score.density:.3f}",
        **{f"heads that ran {kind}": f"{share:.1%}" for kind, share in score.kinds.items()},
        "heads in 8 bits": f"{score.quantized:.1%}",
        "rms error": f"{score.error:.4f}",
        "rms error / tolerance": f"{score.error / score.tolerance:.2f}",
        "worst call": f"{score.worst_error:.4f}",
        "worst call / tolerance": f"{score.worst_error / score.tolerance:.2f}",
        "rms error on the calls' own probes": f"{score.checked_error:.4f}",
        "mean ms": f"{score.ms:.2f}",
        "one density with the same rms error": f"{one.density:.3f}" if one else "-",
        "its mean ms": f"{one.ms:.2f}" if one else "-",
        "blocks saved": f"{1 - score.density / one.density:.1%}" if one else "-",
        "time saved": f"{1 - score.ms / one.ms:.1%}" if one else "-",
    }


def show_hard_heads(
    size: tuple[int, int, int],
    tolerances: Sequence[float],
    seeds: int,
    backend: str,
    device: torch.device,
    machine: str,
) -> dict[str, Any]:
    from radial_attn.benchmark.tolerance.synthetic import USUAL_TOLERANCES, score_hard_heads, sides_of

    sides, scores = sides_of(*size), []
    typer.echo(
        f"Synthetic heads of {sides[0]} frames of {sides[1]} x {sides[2]} tokens on {machine}\n"
        f"`worst` is the largest error of {seeds} seeds, and `probed` the mean one on the calls' own probes. Both are "
        "divided by the tolerance."
    )
    typer.echo(table_row(("", "tolerance", "density", "worst", "probed", "radial", "its error"), others=9) + "  ran")
    for score in score_hard_heads(sides, tolerances or USUAL_TOLERANCES, seeds, backend, device):
        scores.append(asdict(score))
        ratios = (f"{error / score.tolerance:.2f}" for error in (score.worst_error, score.checked_error))
        radial = f"{score.radial_density:.3f}", f"{score.radial_error:.4f}"
        ran = ", ".join(kind if share == 1 else f"{share:.0%} {kind}" for kind, share in score.kinds.items() if share)
        ran += f"; {score.quantized:.0%} in 8 bits" if score.quantized else ""
        cells = score.heads, f"{score.tolerance:g}", f"{score.density:.3f}", *ratios, *radial
        typer.echo(f"{table_row(cells, others=9)}  {ran}")
    return {"grid": sides, "seeds": seeds, "backend": backend, "scores": scores}

"""`radial-attn compare`."""

import math
import shlex
from typing import TYPE_CHECKING, Any

import typer

from radial_attn import demo, generation
from radial_attn.cli.command import flag, with_flags
from radial_attn.cli.console import say
from radial_attn.cli.generate import DEFAULTS, FLAGS, parsed
from radial_attn.errors import InputError

if TYPE_CHECKING:
    from radial_attn.benchmark import Similarity

_NOT_IN_COMPARE = (
    "prompt_file",
    "measure",
    "choices",
    "query",
    "ring_degree",
    "use_sequence_parallel",
    "ulysses_degree",
)
_COMPARE_FLAGS = {
    heading: {name: kind for name, kind in flags.items() if name not in _NOT_IN_COMPARE}
    for heading, flags in FLAGS.items()
}
_COMPARING = {
    "also": flag(
        list[str] | None, 'Another setting to score, in quotes: --also "--quality fast". Repeatable.', metavar="FLAGS"
    ),
    "floor": flag(bool, "Also score a second dense video, which differs only by rounding.", "--floor/--no-floor"),
}


@with_flags({**_COMPARE_FLAGS, "Comparing": _COMPARING}, {**DEFAULTS, "floor": True})
def compare(prompt: str | None, also: list[str] | None, floor: bool, **flags: Any) -> None:
    """Make one video with dense and with sparse attention, and measure the difference.

    The output shows the videos side by side, with their difference below. NAME.json holds each frame's PSNR and SSIM,
    NAME-recall.png shows how much attention weight each head kept, and NAME-choices.png what it chose for a tolerance.
    """
    result = generation.compare(prompt, also=[*map(_setting, also or ())], floor=floor, **parsed(flags))
    dense_seconds = result.denoising_seconds["dense"]
    typer.echo(f"{result.report}\nAgainst dense attention, which denoised in {dense_seconds:.1f} s:")
    for trial in result.trials:
        seconds = trial.denoising_seconds
        pace = f"{seconds:.1f} s ({dense_seconds / seconds:.2f}x)"
        outcome = pace if trial.why_dense is None else f"ran dense, in {seconds:.1f} s, because {trial.why_dense}"
        typer.echo(f"  {trial.name}: {outcome}\n    {_scores(trial.scores)}")
        if (error := trial.report.error) is not None:
            typer.echo(f"    density {trial.report.density:.3f}; attention's error: {error.summary()}")
        if trial.report.sparse_calls:
            typer.echo(f"    {trial.report.verdict}")
    if result.floor is not None:
        typer.echo(f"  the floor, from dense attention with other rounding:\n    {_scores(result.floor)}")
    typer.echo(
        f"Times include measuring and any compiling.\nWrote {', '.join(map(typer.format_filename, result.files))}"
    )
    if result.report.recall is None:
        say("warning: no call of the first setting ran sparse, so there is no recall map")
    if flags["model"] is None:
        typer.echo(demo.NOTICE)


def _setting(text: str) -> dict[str, Any]:
    """Parse one `--also` into keywords of `apply`."""

    @with_flags(_COMPARE_FLAGS, {"backend": DEFAULTS["backend"]})
    def keywords(**flags: Any) -> dict[str, Any]:
        return parsed(flags)

    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"cannot read --also {text!r}: {str(error).lower()}") from None
    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(keywords)
    given, usual = (typer.main.get_command(app).main(one, standalone_mode=False) for one in (words, []))
    return {name: value for name, value in given.items() if value != usual[name]}


def _scores(scores: "Similarity") -> str:
    if math.isinf(scores.psnr):
        return "the same video as dense attention's"
    worst = scores.psnr_by_frame.index(min(scores.psnr_by_frame))
    return (
        f"PSNR {scores.psnr:.1f} dB and SSIM {scores.ssim:.4f}; at worst, in frame {worst}, "
        f"{scores.psnr_by_frame[worst]:.1f} dB and {scores.ssim_by_frame[worst]:.4f}"
    )

"""The `radial-attn` command. Subcommands import torch only when they run, so that `--help` is quick."""

import io
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from radial_attn import __version__
from radial_attn.cli.bench import bench
from radial_attn.cli.command import GroupedCommand
from radial_attn.cli.compare import compare
from radial_attn.cli.console import say, showing_progress
from radial_attn.cli.distill import distill
from radial_attn.cli.doctor import doctor
from radial_attn.cli.estimate import estimate
from radial_attn.cli.fidelity import fidelity
from radial_attn.cli.finetune import finetune
from radial_attn.cli.generate import GeneratingCommand, generate
from radial_attn.cli.mask import mask
from radial_attn.errors import RadialError

__all__ = ["main"]

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
_PROMPT = '--model wan2.1-1.3b --prompt "A fox trots through fresh snow"'
_EXAMPLES: dict[Callable[..., None], str] = {
    generate: f"{_PROMPT} -o fox.mp4",
    compare: f'{_PROMPT} --also "--quality fast"',
    estimate: "--model wan2.2-a14b --steps 4 --guidance 1",
    finetune: "clips --model wan2.1-1.3b --frames 161 --output long",
    distill: "--model wan2.1-1.3b --prompt-file prompts.txt --density 0.05 --output sparse",
    mask: "--model hunyuan --query 400,240,40",
    bench: "--shape wan-480p",
    fidelity: "--video clip.mp4 --only radial --only adaptive",
    doctor: "",
}
for command, example in _EXAMPLES.items():
    kind = GeneratingCommand if command in (generate, compare) else GroupedCommand
    app.command(cls=kind, epilog=f"radial-attn {command.__name__} {example}".strip())(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"radial-attn {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Fast sparse attention for video diffusion. Start with: radial-attn generate"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status. Only a bug ends in a traceback."""
    arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # printing a non-ASCII file name must not raise
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with showing_progress():
            status = typer.main.get_command(app).main(arguments, prog_name="radial-attn", standalone_mode=False)
    except typer.Abort:  # how older releases of typer pass on Ctrl-C
        return 130
    except Exception as error:
        if (cause := _cause(error)) is None:
            raise
        say(f"error: {cause}")
        return getattr(error, "exit_code", 1)
    return status if isinstance(status, int) else 0


def _cause(error: Exception) -> str | None:
    if hasattr(error, "format_message"):  # a usage error: its class comes from click or from typer's copy of click
        return " ".join(error.format_message().split())
    if isinstance(error, RadialError):  # handled here to avoid the slow import of torch below
        return " ".join(str(error).splitlines())
    from radial_attn.generation.failures import explain

    return explain(error)

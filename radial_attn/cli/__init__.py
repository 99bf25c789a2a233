"""The `radial-attn` command. Each subcommand imports diffusers and matplotlib only when it runs."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from radial_attn import __version__
from radial_attn.cli.bench import bench
from radial_attn.cli.compare import compare
from radial_attn.cli.console import explain, say, show_warning
from radial_attn.cli.doctor import doctor
from radial_attn.cli.finetune import finetune
from radial_attn.cli.generate import generate
from radial_attn.cli.mask import mask

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(generate)
app.command()(compare)
app.command()(finetune)
app.command()(mask)
app.command()(bench)
app.command()(doctor)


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
    """Fast sparse attention for video diffusion."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status. Only a bug ends in a traceback."""
    arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name in another script must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            status = typer.main.get_command(app).main(arguments, prog_name="radial-attn", standalone_mode=False)
    except typer.Abort:  # how older releases of typer pass on Ctrl-C
        return 130
    except Exception as error:
        if (cause := explain(error)) is None:
            raise
        say(f"error: {cause}")
        return getattr(error, "exit_code", 1)
    return status if isinstance(status, int) else 0

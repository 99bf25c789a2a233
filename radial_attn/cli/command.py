"""Building typer commands from tables of flags, so that several commands can share a flag's declaration."""

from collections.abc import Callable, Mapping
from functools import wraps
from inspect import Parameter, Signature
from itertools import groupby
from textwrap import fill, indent
from typing import Annotated, Any, get_args

from typer import Option
from typer.core import TyperCommand

from radial_attn.errors import resolve_size
from radial_attn.families import PRESETS

Flags = dict[str, Any]  # keyword -> the annotation from which typer builds its flag


def flag(kind: Any, help: str, *spellings: str, **more: Any) -> Any:
    return Annotated[kind, Option(*spellings, help=help, **more)]


def with_flags(groups: Mapping[str, Flags], defaults: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Give a function the signature from which typer reads these flags, which are grouped by their heading in `--help`.

    A flag that is not in `defaults` defaults to None, or to False if it is a switch. `--size` reaches the function as
    `height`, `width` and `frames`.
    """

    def parameter(name: str, kind: Any) -> Parameter:
        default = defaults.get(name, False if get_args(kind)[0] is bool else None)
        return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind)

    def decorate(function: Any) -> Any:
        command: Any = wraps(function)(lambda **flags: function(**resolve_size(flags)))
        command.__annotations__ = {name: kind for flags in groups.values() for name, kind in flags.items()}
        command.__signature__ = Signature([parameter(*entry) for entry in command.__annotations__.items()])
        command.headings = {name: heading for heading, flags in groups.items() for name in flags}
        return command

    return decorate


class GroupedCommand(TyperCommand):
    """Prints the flags under their headings, then an example and the presets.

    typer's own `rich_help_panel` is not used, because it truncates long flag names in an 80-column terminal.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        headings = getattr(self.callback, "headings", {})
        shown = [(param.name, record) for param in self.get_params(ctx) if (record := param.get_help_record(ctx))]
        for heading, records in groupby(shown, key=lambda entry: headings.get(entry[0], "Options")):
            with formatter.section(heading):
                formatter.write_dl([record for _, record in records])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write(f"\nExample:\n  {self.epilog}\n")
        if any(param.name == "model" for param in self.params):
            names = fill(", ".join(sorted(PRESETS)), 76, break_on_hyphens=False)
            formatter.write(f"\nPresets:\n{indent(names, '  ')}\n")

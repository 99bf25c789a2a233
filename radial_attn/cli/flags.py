"""The flags that several commands share, each declared once, and the grouping of flags in `--help`.

A flag's name is the keyword of the function that its command calls. Spellings with underscores are the older scripts'.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from itertools import groupby
from pathlib import Path
from textwrap import fill, indent
from typing import Annotated, Any, get_args

from typer import CallbackParam, Context, Option
from typer.core import TyperCommand

from radial_attn.errors import InputError, resolve_size
from radial_attn.families import PRESETS
from radial_attn.generation.options import Dtype

Flags = dict[str, Any]  # by name, the annotation from which typer makes the flag


def flag(kind: Any, help: str, *spellings: str, **more: Any) -> Any:
    return Annotated[kind, Option(*spellings, help=help, **more)]


def _none_unless_given(ctx: Context, param: CallbackParam, value: Any) -> Any:
    source = ctx.get_parameter_source(str(param.name))
    return None if source is not None and source.name == "DEFAULT" else value


def output_flag(help: str) -> Any:
    """An `--output` whose default is only shown. The command gets None in its place, and then finds a free name."""
    return flag(Path | None, help, "--output", "-o", callback=_none_unless_given)


MODEL: Flags = {
    "model": flag(
        str | None,
        "A folder, a Hugging Face id or a preset's name. By default a small built-in model runs.",
        "--model",
        "--model_id",
    )
}
SIZE: Flags = {
    "size": flag(str | None, "The next three flags in one, such as 480x832x81.", metavar="HEIGHTxWIDTHxFRAMES"),
    "height": flag(int | None, "The height of the video in pixels."),
    "width": flag(int | None, "The width of the video in pixels."),
    "frames": flag(int | None, "The number of frames of video.", "--frames", "--num_frames"),
}
QUALITY: Flags = {
    "quality": flag(
        str | None,
        "Run adaptive attention, with a density and a warm-up that suit the run. Other flags override their part.",
        metavar="fast|balanced|best",
    )
}
MASK: Flags = {
    "pattern": flag(
        str | None,
        "The mask: radial is the model's own, adaptive follows the contents, and dense is none.",
        metavar="radial|adaptive|dense|wan|hunyuan",
        callback=_none_unless_given,  # given, it overrides --quality
    ),
    "decay_factor": flag(
        float | None,
        "Scales the width of the band between frames. Smaller is sparser.",
        "--decay-factor",
        "--decay_factor",
    ),
    "block_size": flag(int | None, "The tokens along a block's side, by default 128.", metavar="128|64"),
}
DENSITY: Flags = {
    "density": flag(
        float | None,
        "The largest share of blocks to keep, in place of --decay-factor. For adaptive it is 0.15 by default.",
    )
}
KERNELS: Flags = {
    "dense_layers": flag(int | None, "The number of first layers that stay dense.", "--dense-layers", "--dense_layers"),
    "backend": flag(
        str, "The kernel, such as hopper, triton or int8. `radial-attn doctor` lists them.", metavar="NAME"
    ),
    "compile": flag(
        bool, "Compile the transformer's blocks. This pays in a long run or a batch, not in four steps.", "--compile"
    ),
}
DEVICE: Flags = {
    "device": flag(str | None, "The device, such as cuda:1 or cpu. By default it is a GPU if there is one."),
    "dtype": flag(Dtype | None, "The precision, by default bfloat16 on a GPU and float32 on a CPU."),
    "tile_vae": flag(
        bool | None, "Run the VAE in tiles. By default it does where the model needs that.", "--tile-vae/--no-tile-vae"
    ),
}


def parse_pixel(query: str) -> tuple[int, int, int]:
    try:
        x, y, frame = map(int, query.split(","))
    except ValueError:
        raise InputError(f"--query takes three whole numbers, X,Y,FRAME, such as 400,240,40, not {query!r}") from None
    return x, y, frame


def chosen_rows(only: Sequence[str] | None, known: Collection[str]) -> list[str]:
    for name in only or ():
        if name not in known:
            raise InputError(f"unknown row {name!r} for --only; choose from {', '.join(known)}")
    return list(only or known)


class GroupedCommand(TyperCommand):
    """Shows a command's flags under the headings that `with_flags` gave them, and then its example."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        headings = getattr(inspect.unwrap(self.callback), "headings", {})  # type: ignore[arg-type]
        shown = [(param.name, record) for param in self.get_params(ctx) if (record := param.get_help_record(ctx))]
        for heading, records in groupby(shown, key=lambda entry: headings.get(entry[0], "Options")):
            with formatter.section(heading):
                formatter.write_dl([record for _, record in records])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if self.epilog:
            formatter.write(f"\nExample:\n  {self.epilog}\n")
        if any(param.name == "model" for param in self.params):
            names = fill(", ".join(sorted(PRESETS)), 76, break_on_hyphens=False)
            formatter.write(f"\nPresets:\n{indent(names, '  ')}\n")


def with_flags(groups: Mapping[str, Flags], defaults: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Give a function of `**flags` the signature from which typer reads them. Other defaults are None, or False.

    The function never gets `size`: that flag reaches it as `height`, `width` and `frames`.
    """

    def decorate(function: Any) -> Any:
        command: Any = wraps(function)(lambda **flags: function(**resolve_size(flags)))
        kinds = {name: kind for flags in groups.values() for name, kind in flags.items()}
        unset = {name: False if get_args(kind)[0] is bool else None for name, kind in kinds.items()}
        command.__annotations__ = kinds
        command.__signature__ = inspect.Signature(
            [
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=defaults.get(name, unset[name]), annotation=kind
                )
                for name, kind in kinds.items()
            ]
        )
        function.headings = {name: heading for heading, flags in groups.items() for name in flags}
        return command

    return decorate

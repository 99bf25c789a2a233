"""The public signatures and flags, as plain data that can be saved and compared."""

import importlib
import inspect
import json
from pathlib import Path

import typer

MODULES = ("radial_attn", "radial_attn.adapters", "radial_attn.attn_mask", "radial_attn.compat")
OTHER_NAMES = ("radial_attn.parallel.Shards", "radial_attn.cli.main")


def resolve(name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def parameters(function):
    """Each parameter's name, kind and default, which is None if there is none."""
    return [
        [name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def describe(thing):
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)}
    if issubclass(thing, Exception):
        return {"bases": [base.__name__ for base in thing.__mro__]}
    names = {*dir(thing), *getattr(thing, "__dataclass_fields__", ())}
    members = {name: getattr(thing, name, None) for name in sorted(names) if not name.startswith("_")}
    return {
        "parameters": parameters(thing),
        "members": {name: parameters(member) if callable(member) else None for name, member in members.items()},
    }


def signatures():
    names = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    return {name: describe(resolve(name)) for name in (*names, *OTHER_NAMES)}


def default_of(flag):
    """A flag that may be repeated has its one default in a tuple."""
    (default,) = flag.default if isinstance(flag.default, tuple) else (flag.default,)
    return None if default is None else str(getattr(default, "value", default))


def commands():
    return typer.main.get_command(resolve("radial_attn.cli.app")).commands


def flags():
    """For each command and each spelling of a flag: whether it takes a value, and its default."""
    return {
        name: {
            spelling: {
                "takes_value": not getattr(flag, "is_flag", False),
                "default": default_of(flag),
            }
            for flag in command.params
            for spelling in (*flag.opts, *flag.secondary_opts)
        }
        for name, command in commands().items()
    }


def save(path, signatures):
    """Write these signatures and all flags as JSON, with one line for each name."""
    lines = [
        f'"{part}": {{\n' + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n}"
        for part, entries in {"signatures": signatures, "flags": flags()}.items()
    ]
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")

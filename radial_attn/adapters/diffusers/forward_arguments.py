"""Binding the arguments of a transformer's `forward` to their names, even if a wrapper hides its signature."""

import inspect
from typing import Any

from torch import nn


def arguments_by_name(transformer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments and defaults of `forward`, merged from each base class's signature and the instance's."""
    inherited = [vars(base)["forward"] for base in reversed(type(transformer).__mro__) if "forward" in vars(base)]
    inputs: dict[str, Any] = {}
    for forward, skipped in (*((forward, 1) for forward in inherited), (transformer.forward, 0)):
        parameters = list(inspect.signature(forward).parameters.values())[skipped:]
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        given = dict(zip(positional, args, strict=False), **kwargs)
        for parameter in parameters:
            if parameter.name in given:
                inputs[parameter.name] = given[parameter.name]
            elif parameter.default is not parameter.empty:
                inputs.setdefault(parameter.name, parameter.default)
    return {**inputs, **kwargs}

"""The saved form of a `BlockLayout`. docs/attention.md describes the format."""

import json
import os
from collections.abc import Callable
from typing import TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from radial_attn.errors import InputError, one_line
from radial_attn.io.files import replacing

KEY = "radial_attn.layout"
VERSION = 1

Layout = TypeVar("Layout")


def write_layout(path: str | os.PathLike[str], indptr: Tensor, indices: Tensor, sizes: dict[str, int | None]) -> None:
    header = json.dumps({"version": VERSION, **sizes})
    with replacing(path) as draft:
        draft.write_bytes(save({"indptr": indptr, "indices": indices}, {KEY: header}))


def read_layout(path: str | os.PathLike[str], build: Callable[..., Layout]) -> Layout:
    """`build` is the layout's constructor. Arrays that it refuses are reported as an unreadable file."""
    name = os.fspath(path)
    try:
        with safe_open(name, "pt") as file:
            header = json.loads((file.metadata() or {})[KEY])
            if header["version"] == VERSION:
                return build(
                    file.get_tensor("indptr"),
                    file.get_tensor("indices"),
                    header["q_tokens"],
                    (header["q_block"], header["kv_block"]),
                    kv_tokens=header["kv_tokens"],
                    heads=header["heads"],
                )
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot read a layout from {name!r} ({one_line(error)}); "
            "give a file written by BlockLayout.save or `radial-attn mask --save`"
        ) from error
    raise InputError(
        f"{name!r} has layout format {header['version']!r}, and this release reads format {VERSION}; "
        "upgrade radial-attn"
    )

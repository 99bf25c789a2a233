"""Whether a module would run just the code that we know, so that other code may compute its result."""

import ast
import functools
import inspect
import re
import textwrap
import zlib
from types import CodeType
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

from radial_attn.adapters.diffusers.own_forward import runs_class_forward

# The `checksum` of each long function that we depend on, in diffusers 0.36 to 0.44. A release that changes one runs it
# as it is, until someone has compared it with `linears/fused_forwards.py` and `chunked_layers.py`, and added it here.
CHECKSUMS: dict[str, set[int]] = {
    "WanTransformerBlock": {0xDC7E31FF},
    "WanAttnProcessor": {0xADCE7326, 0x54426AA7},
    "HunyuanVideoTransformerBlock": {0xFF3A1FE2},
    "HunyuanVideoSingleTransformerBlock": {0x0634904D},
    "HunyuanVideoTokenReplaceSingleTransformerBlock": {0xE690EB84},
    "HunyuanVideoAttnProcessor2_0": {0xD8A39132},
    "HunyuanVideo15AttnProcessor2_0": {0xFF5E090B},
}


def stock_name(part: Any) -> str | None:
    """The class of torch, diffusers or ours whose code a module or a processor has. None if that code is unknown."""
    name, is_known = _code_of(part)
    return name if is_known else None


def is_changed(part: Any) -> bool:
    """Whether it runs diffusers' own code for a class in `CHECKSUMS`, of a release that we do not know."""
    name, is_known = _code_of(part)
    return name is not None and not is_known


def _code_of(part: Any) -> tuple[str | None, bool]:
    function = part.__class__.forward if isinstance(part, nn.Module) else part.__class__.__call__
    # `functools.wraps` copies a function's names, but not its globals.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if not home.startswith(("torch.nn.", "diffusers.models.", "radial_attn.adapters.linears.")):
        return None, False
    name = function.__qualname__.partition(".")[0]
    return name, name not in CHECKSUMS or checksum(function.__code__) in CHECKSUMS[name]


def can_skip(layer: Any, *names: str) -> bool:
    """Whether a layer is of one of these classes, and no hook would notice if it were not called."""
    return (
        stock_name(layer) in names
        and runs_class_forward(layer)
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
    )


@functools.cache
def checksum(code: CodeType) -> int | None:
    """That of a function's body, without its comments, and without the layout that Python's versions disagree on."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    except OSError:  # a frozen application has no source
        return None
    assert isinstance(function, ast.FunctionDef)
    return zlib.crc32(re.sub(r"[\s()]", "", "".join(map(ast.unparse, function.body))).encode())

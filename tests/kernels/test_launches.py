"""What every launch of a kernel must say, checked with no GPU and no compiling."""

import ast
import sys
from pathlib import Path

import pytest

import radial_attn.kernels

pytest.importorskip("triton", "3.6")

PACKAGE = Path(radial_attn.__file__).parent
PARTS = "int8", "backward", "quality", "adaptive", "tolerance", "packed", "training"


def launches_in_the_source():
    """The file and line of every `kernel[grid](...)`."""
    return {
        (path, node.lineno)
        for path in PACKAGE.glob("**/kernels/**/*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)
    }


def test_every_launch_asks_for_fused_multiply_adds(monkeypatch):
    """Triton 3.9 warns of a launch that does not choose, and from 3.10 on it fuses nothing in one."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    from tests.kernels.offline import build

    asked = set()

    def record(kernel, grid):
        caller = sys._getframe(1)
        place = Path(caller.f_code.co_filename), caller.f_lineno
        return lambda *args, enable_fp_fusion=None, **options: asked.add((place, enable_fp_fusion))

    for kind in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(kind, "__getitem__", record)
    for kernels in ("hopper:90", "portable:86", "gluon:86"):
        for part in PARTS:
            build(f"{kernels}:bfloat16:64:128:{part}", lambda arch, launch, skipped: launch())
    assert asked == {(place, True) for place in launches_in_the_source()}

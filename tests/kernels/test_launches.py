"""What every launch of a kernel must say, checked with no GPU and no compiling."""

import ast
import os
import sys
from pathlib import Path

import pytest
import torch

import radial_attn.kernels
from radial_attn.backends import BACKENDS
from radial_attn.masks.adaptive.compiling import attend_first_item
from radial_attn.masks.adaptive.rule import AdaptiveRule

pytest.importorskip("triton", "3.6")

PACKAGE = Path(radial_attn.__file__).parent
PARTS = "int8", "backward", "quality", "adaptive", "tolerance", "packed", "training", "linears"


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
    x = torch.zeros(1, 512, 2, 64)
    attend_first_item(x, x, x, None, AdaptiveRule(1.0, tolerance=0.03), 1.0, BACKENDS["int8"])  # which mends its heads
    assert asked == {(place, True) for place in launches_in_the_source()}


@pytest.fixture
def launches(monkeypatch):
    """Each launch's kernel, constants and dtypes. Nothing runs, and what it would have written is NaN or 2**31 - 1."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    made = set()

    def record(kernel, grid):
        def launch(*args, **options):
            values = (*args, *options.values())
            made.add((kernel.fn.__name__, *(getattr(v, "dtype", v if type(v) is int else type(v)) for v in values)))

        return launch

    for kind in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(kind, "__getitem__", record)
    torch.use_deterministic_algorithms(True)  # which fills new tensors in that way
    yield made
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("kernels", ["hopper:90", "portable:86", "gluon:86"])
@pytest.mark.parametrize("part", ["int8:adaptive", "int8:tolerance"])
def test_a_rehearsal_indexes_with_nothing_that_a_kernel_writes(launches, kernels, part):
    """On a GPU, an index out of range would end the process's use of CUDA."""
    from tests.kernels.offline import build

    build(f"{kernels}:bfloat16:64:128:{part}", lambda arch, launch, skipped: launch())
    assert {"attention_kernel", "_quantize"} <= {name for name, *_ in launches}


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs the kernels to take tensors on a CPU")
@pytest.mark.parametrize(("backend", "tolerance"), [("triton", None), ("triton", 0.03), ("int8", 0.03)])
def test_the_first_call_rehearses_every_launch_that_it_makes(launches, monkeypatch, backend, tolerance):
    rehearsed = set()

    def rehearse(kind, device, call):
        call()
        rehearsed.update(launches)
        launches.clear()

    monkeypatch.setattr("radial_attn.masks.adaptive.compiling.rehearse_once", rehearse)
    q, grid = torch.zeros(1, 4096 + 77, 4, 32), radial_attn.TokenGrid(8, 512, text_tokens=77)
    radial_attn.adaptive_attention(
        q, q, q, None, 0, 0, torch.tensor([4100]), 1, backend, tolerance=tolerance, grid=grid
    )
    assert len(launches) > 10 and launches <= rehearsed

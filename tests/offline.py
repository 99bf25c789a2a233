"""Compile the kernels for a GPU that this machine need not have, and print what each one uses as JSON.

Run it in a process of its own, without TRITON_INTERPRET: `python -m tests.offline KERNEL:ARCH:DTYPE:DIM:BLOCK[:int8]`.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from radial_attn.kernels.launch import Tiles


class AbsentGpu:
    """Stands where Triton asks which GPU it is compiling for."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return self.arch  # Triton keeps one kernel cache for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def compile_launches(arch, launch):
    """Run `launch` with each kernel launch turned into a compile, and return the compiled kernels."""
    triton.runtime.driver.set_active(AbsentGpu(arch))
    built, run = [], JITFunction.run
    JITFunction.run = lambda self, *args, **kwargs: built.append(run(self, *args, **{**kwargs, "warmup": True}))
    try:
        launch()
    finally:
        JITFunction.run = run
    return built


def dump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def build(spec):
    name, arch, dtype, dim, block, *int8 = spec.split(":")
    arch, block, int8 = int(arch), int(block), bool(int8)
    x = torch.zeros(1, 256, 2, int(dim), dtype=getattr(torch, dtype))
    array = torch.zeros(1, 4, dtype=torch.int32)
    if name == "hopper":
        from radial_attn.kernels import hopper

        tiles = Tiles(array, array, array, block, block, False)
        return compile_launches(arch, lambda: hopper.attention(x, x, x, tiles, None, 1.0, int8))
    from radial_attn.kernels import portable

    tiles = Tiles(array, array, array, block, min(block, 64), False)
    return compile_launches(arch, lambda: portable.attention(x, x, x, tiles, None, 1.0, int8, arch))


def usage(kernel):
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump(kernel, "-res-usage")).groups()
    return {
        "shared": kernel.metadata.shared,
        "registers": int(registers),
        "stack": int(stack),
        "products": sorted(set(re.findall(r"\b(wgmma|tcgen05|mma)\.(?:mma|sync)", kernel.asm["ptx"]))),
    }


if __name__ == "__main__":
    print(json.dumps({spec: [usage(kernel) for kernel in build(spec)] for spec in sys.argv[1:]}))

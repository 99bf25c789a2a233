"""Compile the kernels for a GPU that this machine need not have, and print what each one uses as JSON.

Run it in a process of its own, without TRITON_INTERPRET:

    python -m tests.kernels.offline hopper|portable|gluon:ARCH:DTYPE:DIM:BLOCK[:int8][:PART] ...

PART is `backward`, `quality`, `adaptive`, `tolerance`, `packed` or `linears`; by default it is the forward kernel.
`reordered` is `adaptive` without the method's own kernels, and `training` is that with gradients. `gluon` is the
portable backend with its Gluon build; of the two in 8 bits, bfloat16 takes the first and float16 the second.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from radial_attn import BlockLayout
from radial_attn.backends.base import Outcome
from radial_attn.backends.hopper import Hopper
from radial_attn.backends.portable import Portable
from radial_attn.backends.rehearsal import rehearse
from radial_attn.backends.tuning import build_for
from radial_attn.kernels.configs import GLUON_BUILD, GLUON_INT8_BUILDS
from radial_attn.kernels.portable import block_scores, rounding
from radial_attn.layout.varlen import VarlenLayout
from radial_attn.masks.adaptive.arrangement import arrange
from radial_attn.masks.adaptive.compiling import attend_first_item
from radial_attn.masks.adaptive.gradients import Record, gradients
from radial_attn.masks.adaptive.rule import AdaptiveRule
from radial_attn.ops.summaries import SummaryPlan

ARRANGING = tuple(
    f"radial_attn.masks.adaptive.kernels.{name}" for name in ("features", "tree", "summaries", "choice", "slope")
)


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


def compile_launches(arch, launch, skipped=()):
    """The compiled kernels of `launch`, except for those in a module that starts with one of `skipped`."""
    triton.runtime.driver.set_active(AbsentGpu(arch))
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", lambda fn, **_: fn.module.startswith(skipped)):
        return [kernel for kernel in rehearse(launch) if kernel is not None]


def dump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def build(spec, handle_launches=compile_launches):
    name, arch, dtype, dim, block, *more = spec.split(":")
    arch, block = int(arch), int(block)
    backend = {"hopper": Hopper, "portable": Portable, "gluon": Portable}[name](int8="int8" in more)
    layout = BlockLayout.from_dense(torch.eye(256 // block).bool(), 256, block)
    x, lse = torch.zeros(1, 256, 2, int(dim), dtype=getattr(torch, dtype)), torch.zeros(1, 2, 256)

    gluon = GLUON_INT8_BUILDS[dtype == "float16"] if "int8" in more else GLUON_BUILD

    def launch():
        if "quality" in more:
            summaries = SummaryPlan.of(layout, x.device).summarise(x, x, None, 2, None, use_kernels=True)
            backend.forward(backend.plan(layout, x, x, 1.0), x, x, x, None, 1.0, summaries)
            block_scores.block_scores(x, x, layout.indptr, block, 1.0, arch)
        elif {"adaptive", "reordered", "tolerance"} & {*more}:
            long = x.new_empty(1, 2**17, *x.shape[2:])  # nodes of every size
            rule = AdaptiveRule(1.0, 0, 0, 0.03, 32, 4096) if "tolerance" in more else AdaptiveRule(0.1)
            attend_first_item(long, long, long, None, rule, 1.0, backend)
        elif "training" in more:
            long, rule = x.new_empty(1, 2**17, *x.shape[2:]), AdaptiveRule(0.1)
            next(arrange(long, long, long, None, rule, 1.0, backend)).attend(backend, 1.0, long, needs_lse=True)
            gradients(x, x, x, x, x, Record.blank(x, x, rule), False, rule, 1.0, backend)
        elif "packed" in more:
            ends = torch.tensor([0, 100, 256])
            plan = backend.plan_varlen(VarlenLayout(ends, ends, (None, None), 1), x, x, gradients=True)
            plan.backward(x, x, x, None, 1.0, Outcome(*plan.forward(x, x, x, None, 1.0), x, lse))
        elif "linears" in more:
            from radial_attn.kernels.sm90.linear import int8_product

            wide = x.new_zeros(16, 13824)
            operand = rounding.round_to_int8(wide, 256, gelu=True)
            rounding.round_to_fp8(wide, gelu=True)
            int8_product(*operand, *operand, wide[0], programs=1)
        elif "backward" in more:
            backend.backward(backend.plan_backward(layout, x, x, 1.0), x, x, x, None, 1.0, Outcome(x, lse, x, lse))
        else:
            backend.forward(backend.plan(layout, x, x, 1.0), x, x, x, None, 1.0)

    with (
        mock.patch("radial_attn.backends.portable.build_for", (lambda *_: gluon) if name == "gluon" else build_for),
        mock.patch("radial_attn.backends.portable.arch_of", lambda device: arch),
        mock.patch("radial_attn.masks.adaptive.arrangement.arch_of", lambda device: arch),
        mock.patch("radial_attn.backends.tiled.arch_of", lambda device: arch),
        mock.patch("radial_attn.ops.summaries.arch_of", lambda device: arch),
    ):
        return handle_launches(arch, launch, ARRANGING if {"reordered", "training"} & {*more} else ())


def unused_barriers(ir):
    """Those that are made before the warps specialise, and that neither they nor a view of them are used after."""
    before, _, after = ir.partition("ttg.warp_specialize")
    barriers = re.findall(r"(%\w+) = ttg.local_alloc : \(\) -> !ttg.memdesc<\d+x1xi64", before) if after else []
    used = set(re.findall(r"%\w+", after))
    return [b for b in barriers if used.isdisjoint([b, *re.findall(rf"(%\w+) = ttg.memdesc_index {b}\[", before)])]


def usage(kernel):
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump(kernel, "-res-usage")).groups()
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "registers": int(registers),
        "stack": int(stack),
        "unused_barriers": unused_barriers(kernel.asm["ttgir"]),
        "products": sorted(set(re.findall(r"\b(wgmma|tcgen05|mma)\.(?:mma|sync)", kernel.asm["ptx"]))),
    }


if __name__ == "__main__":
    print(json.dumps({spec: [usage(kernel) for kernel in build(spec)] for spec in sys.argv[1:]}))

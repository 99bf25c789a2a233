"""The kernels compile for each GPU, use its matrix units, and fit its shared memory. No GPU is needed."""

import pytest

from tests.kernels.process import json_from

pytest.importorskip("triton")

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one program may have
SM100_SPILLS = {"_halve_pairs": 96, "_fit": 96, "_summarise": 32}  # bytes, outside any loop


def build(*specs):
    built = json_from("tests.kernels.offline", *specs)
    assert list(built) == list(specs)
    assert all(any(kernel["products"] for kernel in kernels) for kernels in built.values())
    return [(spec, kernel) for spec, kernels in built.items() for kernel in kernels]


FORWARD = "bfloat16:128:128", "float16:128:128:int8"
OTHERS = "float16:40:64", "bfloat16:128:128:backward", "bfloat16:128:128:quality"
ADAPTIVE = "bfloat16:128:128:adaptive", "bfloat16:128:128:tolerance"
PACKED = "bfloat16:128:128:packed", "float16:256:128:packed"
# sm80 and sm89 run the code of sm86, and adaptive attention's own kernels are the same for sm120 too.
PORTABLE_VARIANTS = {
    80: FORWARD,
    86: FORWARD + OTHERS + ADAPTIVE + PACKED,
    89: FORWARD,
    90: (*FORWARD, "bfloat16:128:128:reordered", *PACKED),
    100: FORWARD + OTHERS + ADAPTIVE,
    120: (*FORWARD, *OTHERS, "bfloat16:128:128:reordered"),
}


def test_the_portable_kernel_fits_the_smallest_gpu():
    for spec, kernel in build("portable:86:bfloat16:128:128"):
        assert kernel["shared"] <= SHARED_KIB[86] * 1024, spec


@pytest.mark.slow
@pytest.mark.parametrize("arch", SHARED_KIB)
def test_every_portable_kernel_fits(arch):
    for spec, kernel in build(*(f"portable:{arch}:{variant}" for variant in PORTABLE_VARIANTS[arch])):
        assert kernel["shared"] <= SHARED_KIB[arch] * 1024, spec
        most = 256 if "int8" in spec else SM100_SPILLS.get(kernel["name"], 0)  # int8's are outside its loop
        assert arch != 100 or kernel["stack"] <= most, (spec, kernel["name"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "variants",
    [
        ("86:bfloat16:128:128", "120:float16:128:64:int8", "86:bfloat16:128:128:reordered"),
        ("86:bfloat16:128:128:int8", "80:float16:64:64"),
    ],
    ids=["each_branch", "more_shapes"],
)
def test_the_gluon_build_compiles(variants):
    for spec, kernel in build(*(f"gluon:{variant}" for variant in variants)):
        if kernel["name"] == "attention_kernel":
            assert kernel["products"] == ["mma"], spec
            # Two programs of four warps share an SM's 100 KiB, and each needs one more.
            assert kernel["shared"] <= 49 * 1024 * kernel["warps"] // 4, spec
            assert kernel["stack"] <= (384 if "int8" in spec else 128), spec  # int8's spills are outside its loops


@pytest.mark.slow
@pytest.mark.parametrize(
    "variants",
    [
        ("bfloat16:128:128", "bfloat16:128:128:backward", "float16:64:128:int8:reordered"),
        ("bfloat16:128:128:linears",),
        ("bfloat16:128:128:int8", "float16:128:64", "float16:64:64:backward", "bfloat16:128:128:int8:quality"),
    ],
    ids=["each_branch", "linears", "more_shapes"],
)
def test_the_hopper_kernel_compiles(variants):
    for spec, kernel in build(*(f"hopper:90:{variant}" for variant in variants)):
        assert kernel["shared"] <= SHARED_KIB[90] * 1024, spec
        assert kernel["products"] in ([], ["wgmma"]), spec
        assert not kernel["unused_barriers"], spec
        assert kernel["stack"] <= 128, spec  # more would mean that an accumulator was spilled


@pytest.mark.slow
def test_adaptive_attention_compiles_for_hopper():
    for spec, kernel in build("hopper:90:bfloat16:128:128:adaptive", "hopper:90:bfloat16:128:128:tolerance"):
        assert kernel["shared"] <= SHARED_KIB[90] * 1024, spec
        assert not kernel["unused_barriers"], spec
        # Triton 3.8 spills 184 bytes of the fit, which is one short program for each head.
        assert kernel["stack"] <= (256 if kernel["name"] == "_fit" else 128), spec


@pytest.mark.slow
def test_the_gradients_of_adaptive_attention_compile():
    for spec, kernel in build("hopper:90:bfloat16:128:128:training", "portable:86:bfloat16:128:128:training"):
        assert kernel["shared"] <= SHARED_KIB[int(spec.split(":")[1])] * 1024, spec
        assert not kernel["unused_barriers"], spec
        if spec.startswith("hopper"):  # these two visit each token only once, so their spills cost little
            assert kernel["stack"] <= (512 if kernel["name"] in ("_slope", "_finish_runs") else 128), (spec, kernel)

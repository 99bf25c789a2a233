"""A first run waits for each variant of a kernel, so a run on Hopper must ask for no more than it needs."""

import json
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from radial_attn.backends import BACKENDS
from radial_attn.backends.machine import why_trial_fails
from radial_attn.masks.adaptive.arrangement import problem_of
from radial_attn.masks.adaptive.compiling import attend_first_item
from radial_attn.masks.adaptive.rule import AdaptiveRule
from tests.kernels.process import json_from

triton = pytest.importorskip("triton", "3.6")


def variants_of_a_run():
    """The number that Triton would compile of each kernel, for Wan at 720p. This compiles and launches none."""
    from tests.kernels.offline import AbsentGpu

    asked, hopper, int8 = set(), BACKENDS["hopper"], BACKENDS["int8"]
    triton.runtime.driver.set_active(AbsentGpu(90))
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: asked.add((fn.name.split(".")[-1], key)) or True
    with (
        mock.patch("radial_attn.backends.hopper.arch_of", lambda device: 90),
        mock.patch("radial_attn.masks.adaptive.compiling.exact_kernels", lambda problem: hopper),
    ):
        for heads in (2, 5, 12):
            x = torch.empty(1, 21 * 3600, heads, 128, dtype=torch.bfloat16)
            problem = problem_of(x)
            for kernel in (hopper, int8.hopper):
                assert why_trial_fails(kernel, replace(problem, needs=kernel.tried_needs(problem))) is None
            for backend, tolerance in ((hopper, 0.0075), (int8, 0.03)):
                attend_first_item(x, x, x, None, AdaptiveRule(1.0, 0, 0, tolerance, 21, 3600), 0.1, backend)
    return Counter(name for name, _ in asked)


@pytest.mark.slow
def test_only_two_kernels_are_compiled_more_than_once():
    variants = json_from("tests.kernels.test_kernel_count")
    # Attention is dense in 16 bits, and adaptive in 16 and in 8.
    assert {name: count for name, count in variants.items() if count > 1} == {"attention_kernel": 3, "_halve_large": 2}


if __name__ == "__main__":
    print(json.dumps(variants_of_a_run()))

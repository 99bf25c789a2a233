"""The adaptive pattern's kernels are built while the weights load."""

import threading

import pytest
import torch

from radial_attn.generation.options import Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.job import make_job
from radial_attn.generation.run.kernel_building import attend_noise


@pytest.mark.parametrize("name", ["wan", "hunyuan", "cogvideox"])
def test_the_call_runs_and_leaves_the_users_random_numbers(saved, name):
    options = Options.of(model=str(saved(name)), device="cpu", quality="fast", height=64, width=64, frames=9)
    job, before = make_job(options, Ranks.from_environment()), torch.get_rng_state()
    attend_noise(job)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.gpu
def test_denoising_builds_no_adaptive_kernel(generate, saved, monkeypatch):
    import triton

    built = {}

    def note_thread(fn, **_):
        if ".adaptive." in fn.module:
            built.setdefault(threading.current_thread(), []).append(fn.name)

    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", note_thread)
    model = saved("wan", attention_head_dim=48)  # no other test builds kernels of this size
    flags = "--device cuda --backend triton --quality fast --density 0.2 --height 512 --width 512 --frames 33"
    assert "adaptive, quality fast" in generate(flags, model=model).out
    assert built and threading.main_thread() not in built, built

"""Attention's kernels are built while the weights load."""

import threading
from types import SimpleNamespace

import pytest
import torch

from radial_attn.backends import BACKENDS
from radial_attn.backends.rehearsal import is_rehearsing
from radial_attn.generation.options import Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.job import make_job
from radial_attn.generation.run import kernel_building
from radial_attn.generation.run.kernel_building import attend_noise
from radial_attn.masks.adaptive.mask import AdaptiveMask


@pytest.mark.parametrize("name", ["wan", "hunyuan", "cogvideox"])
def test_the_call_runs_and_leaves_the_users_random_numbers(saved, name):
    options = Options.of(model=str(saved(name)), device="cpu", backend="reference", height=64, width=64, frames=9)
    job, before = make_job(options, Ranks.from_environment()), torch.get_rng_state()
    attend_noise(job.attention)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("flags", "calls"),
    [
        ({}, ["dense", 0.03, 0.0075]),
        ({"dense_layers": 0}, [0.03, 0.0075]),
        ({"dense_layers": 0, "quality": "best"}, ["dense", 0.012]),
        ({"pattern": "dense"}, ["dense"]),
    ],
)
def test_each_route_of_the_run_is_called(saved, monkeypatch, flags, calls):
    backend, seen = BACKENDS["reference"], []
    monkeypatch.setattr(backend, "runs_dense_steps", True)
    monkeypatch.setattr(backend, "forward", lambda *a, run=backend.forward: seen.append("dense") or run(*a))
    monkeypatch.setattr(AdaptiveMask, "build_kernels", lambda *a: seen.append(a[-1].tolerance))
    size = {"height": 256, "width": 256, "frames": 33}
    options = Options.of(model=str(saved("wan")), device="cpu", backend="reference", **size, **flags)
    make_job(options, Ranks.from_environment(), attend_noise)
    assert seen == calls


@pytest.mark.parametrize("fails", [False, True])
def test_it_rehearses_before_it_returns_and_then_calls_for_real_even_after_an_error(monkeypatch, fails):
    pytest.importorskip("triton")
    seen, work = [], SimpleNamespace(placement=SimpleNamespace(device=torch.device("cuda")))
    monkeypatch.setattr(kernel_building, "attend_noise", lambda _: seen.append(is_rehearsing()) or 1 / (not fails))
    with kernel_building.building_kernels() as start:
        start(work)
        assert seen[:1] == [True]
    assert seen == [True, False]


def test_a_refusal_does_not_wait_for_the_compilers(monkeypatch):
    refused, compiled, seen = threading.Event(), threading.Event(), []

    def rehearse(call):
        call()
        seen.append(refused.wait(30))
        compiled.set()

    monkeypatch.setattr(kernel_building, "rehearse", rehearse)
    monkeypatch.setattr(kernel_building, "attend_noise", lambda _: seen.append("call"))
    with pytest.raises(ValueError, match="no such LoRA"), kernel_building.building_kernels() as start:
        start(SimpleNamespace(placement=SimpleNamespace(device=torch.device("cuda"))))
        raise ValueError("no such LoRA")
    refused.set()
    assert compiled.wait(30) and seen == ["call", True]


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

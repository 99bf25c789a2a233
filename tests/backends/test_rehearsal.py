"""A rehearsal compiles a call's kernels side by side, and launches none. This runs Triton's compiler with no GPU."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from radial_attn.backends import BACKENDS, Problem, rehearsal, tiled

triton = pytest.importorskip("triton", "3.6")
import triton.language as tl  # noqa: E402

from tests.kernels.offline import AbsentGpu  # noqa: E402


def fill(x, VALUE: tl.constexpr):
    tl.store(x, VALUE)


class Launched(Exception):
    pass


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A GPU on which loading a kernel, the first step of a launch, raises `Launched`."""

    def launch(*_):
        raise Launched

    gpu = AbsentGpu(86)
    gpu.launcher_cls = launch
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return gpu


@pytest.fixture
def launch(gpu):
    kernel = triton.JITFunction(fill)
    return lambda value: kernel[(1,)](torch.zeros(1), value, enable_fp_fusion=True)


def test_kernels_are_compiled_side_by_side_and_once(gpu, launch):
    both, met = threading.Barrier(2, timeout=60), []
    gpu.launcher_cls = lambda *_: met.append(both.wait())
    first, second, third = rehearsal.rehearse(lambda: [launch(value) for value in (1, 2, 1)])
    assert sorted(met) == [0, 1]
    assert first is third and first.asm["cubin"] != second.asm["cubin"]
    assert rehearsal.rehearse(lambda: launch(2)) == [second] and len(met) == 2


def test_other_threads_timed_calls_and_later_calls_still_launch(launch):
    def call():
        with ThreadPoolExecutor(1) as other:
            assert isinstance(other.submit(launch, 1).exception(), Launched)
        with pytest.raises(Launched):
            rehearsal.for_real(lambda: launch(1))
        launch(1)
        raise KeyboardInterrupt

    run = triton.JITFunction.run
    with pytest.raises(KeyboardInterrupt):
        rehearsal.rehearse(call)
    assert triton.JITFunction.run is run
    with pytest.raises(Launched):
        launch(1)


def test_a_compilation_that_was_interrupted_does_not_spoil_the_kernel(launch, monkeypatch):
    from triton.backends.nvidia.compiler import CUDABackend

    def interrupted(*_):
        monkeypatch.setattr(CUDABackend, "make_cubin", assemble)
        raise OSError("ptxas was stopped")

    assemble = CUDABackend.make_cubin
    monkeypatch.setattr(CUDABackend, "make_cubin", interrupted)
    assert rehearsal.rehearse(lambda: launch(1))[0].asm["cubin"]


def test_each_kind_of_call_is_rehearsed_once_and_its_errors_are_left_to_the_real_call(monkeypatch):
    calls, device = [], torch.device("cpu")
    rehearsal.rehearse_once("kind", device, lambda: calls.append("not on a GPU"))
    monkeypatch.setattr(rehearsal, "can_time_on", lambda device: True)
    monkeypatch.setattr(rehearsal, "_rehearsed", set())
    for kind in ("kind", "kind", "another"):
        rehearsal.rehearse_once(kind, device, lambda kind=kind: calls.append(kind) or 1 / 0)
    assert calls == ["kind", "another"]


def test_a_rehearsed_trial_counts_for_nothing_and_an_inner_rehearsal_joins_the_outer(monkeypatch):
    calls, backend, problem = [], BACKENDS["triton"], Problem(torch.device("cuda"), torch.float16, 64)
    monkeypatch.setattr(tiled, "why_trial_fails", functools.cache(lambda *_: calls.append("trial")))
    monkeypatch.setattr(rehearsal, "can_time_on", lambda device: True)
    monkeypatch.setattr(rehearsal, "_rehearsed", set())
    rehearsal.rehearse(lambda: (backend.why_broken(problem), rehearsal.rehearse_once("kind", "cpu", calls.clear)))
    assert not backend.why_broken(problem) and not backend.why_broken(problem)
    assert calls == ["trial", "trial"]

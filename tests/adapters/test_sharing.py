"""Runs that share a transformer give what they give one after another, with the same reports, however they overlap."""

import copy
import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import radial_attn
from radial_attn import InputError
from radial_attn.adapters.diffusers.patch import patch_of
from tests import tiny
from tests.adapters.features import in_call
from tests.adapters.oracle import SPARSE, assert_same, distance, generate, inputs_for
from tests.released.freeze_pickles import UnknownModel

pytestmark = pytest.mark.filterwarnings("error:radial_attn", "ignore:radial_attn. UnknownModel is not built in")
SETTINGS_A = {**SPARSE, "dense_steps": 1, "decay_factor": 0.2}
SETTINGS_B = {"backend": "reference", "dense_steps": 0.5, "dense_layers": 1, "pattern": "adaptive", "density": 0.4}
RUN_A = {"steps": 3, "height": 128, "width": 128, "num_frames": 29, "guidance_scale": 1.0}
RUN_B = {"steps": 4, "height": 128, "width": 176, "num_frames": 21, "guidance_scale": 1.0, "seed": 1}
PATIENCE = 60  # seconds, after which a thread that waits for another fails


def sibling(pipe, **components):
    """A pipeline with the same weights. A scheduler holds the state of one run, so each has its own."""
    other = type(pipe)(
        **{**pipe.components, "scheduler": copy.deepcopy(pipe.scheduler), **components},
        boundary_ratio=pipe.config.boundary_ratio,
    )
    other.set_progress_bar_config(disable=True)
    return other


def outcome(pipe, handle, run, **more):
    return generate(pipe, **run, **more), handle.report()


@functools.cache
def alone(name, build=tiny.wan):
    """A run with no other beside it."""
    pipe, (settings, run) = build(), {"A": (SETTINGS_A, RUN_A), "B": (SETTINGS_B, RUN_B)}[name]
    stock, (latents, report) = generate(pipe, **run), outcome(pipe, radial_attn.apply(pipe, **settings), run)
    assert distance(latents, stock) > 1e-5 and 0 < report.sparse_steps < report.steps
    return latents, report


def assert_outcome(got, want):
    assert torch.equal(got[0], want[0])
    assert got[1] == want[1]


def patched_pair(build=tiny.wan, **more_for_a):
    a = build()
    b = sibling(a)
    return a, radial_attn.apply(a, **SETTINGS_A, **more_for_a), b, radial_attn.apply(b, **SETTINGS_B)


def on_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


class TakingTurns:
    """Two threads run in turn, and change over before each call of these modules, until one has finished."""

    def __init__(self, *modules):
        self._changed, self._turn, self._places, self._finished = threading.Condition(), 0, {}, False
        for module in modules:
            module.register_forward_pre_hook(self._change_over)

    def run(self, *works):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(self._work, range(2), works))

    def _work(self, place, work):
        self._places[threading.get_ident()] = place
        try:
            with self._changed:
                assert self._changed.wait_for(lambda: self._turn == place or self._finished, PATIENCE)
            return work()
        finally:
            with self._changed:
                self._finished = True
                self._changed.notify_all()

    @torch.compiler.disable
    def _change_over(self, *_):
        place = self._places.get(threading.get_ident())
        with self._changed:
            if place is not None:
                self._turn = 1 - place
                self._changed.notify_all()
                assert self._changed.wait_for(lambda: self._turn == place or self._finished, PATIENCE)


@pytest.mark.parametrize("start", [on_a_thread, lambda work: work()], ids=["thread", "nested"])
@pytest.mark.parametrize("where", ["between steps", "in a forward"])
def test_b_is_patched_runs_and_is_removed_within_a(where, start):
    a = tiny.wan()
    b, handle = sibling(a), radial_attn.apply(a, **SETTINGS_A)

    def run_b():
        with radial_attn.apply(b, **SETTINGS_B) as own:
            return outcome(b, own, RUN_B)

    def callback(pipe, step, timestep, values):
        if step == 0:
            results.append(start(run_b))
        return values

    is_between = where == "between steps"
    results = [] if is_between else in_call(a.transformer.blocks[1], 2, lambda: start(run_b))
    assert_outcome(outcome(a, handle, RUN_A, callback_on_step_end=callback if is_between else None), alone("A"))
    assert_outcome(*results, alone("B"))


@pytest.mark.parametrize("build", [tiny.wan, tiny.wan22])
def test_two_pipelines_take_turns_within_each_attention_layer(build):
    a, handle_a, b, handle_b = patched_pair(build)
    experts = [model for model in (a.transformer, a.transformer_2) if model is not None]
    turns = TakingTurns(*(block.attn1.to_k for model in experts for block in model.blocks))
    got = turns.run(lambda: outcome(a, handle_a, RUN_A), lambda: outcome(b, handle_b, RUN_B))
    for name, handle, result in zip("AB", (handle_a, handle_b), got, strict=True):
        assert_outcome(result, alone(name, build))
        assert handle.report() == result[1]


@pytest.mark.parametrize("b_compiles", [False, True])
def test_each_pipeline_is_compiled_or_not_as_it_asked(graphs, b_compiles):
    a, handle_a, b, _ = patched_pair(compile=True)
    handle_b = radial_attn.apply(b, **SETTINGS_B, compile=b_compiles)
    turns = TakingTurns(a.transformer.blocks[0].attn1, a.transformer.blocks[1].attn1)
    got = turns.run(lambda: outcome(a, handle_a, RUN_A), lambda: outcome(b, handle_b, RUN_B))
    for name, (latents, report) in zip("AB", got, strict=True):
        assert_same(latents, alone(name)[0])
        eager = alone(name)[1]  # under a fixed density or mask, only eager calls are sampled for their error
        assert replace(report, settings=eager.settings, error=eager.error, why_unmeasured=None) == eager
    assert any("adaptive" in graph.code for graph in graphs.graphs) == b_compiles
    assert any("sparse_attention" in graph.code for graph in graphs.graphs)
    handle_a.remove()
    assert (a.transformer.blocks[0]._compiled_call_impl is not None) == b_compiles


def test_a_pipeline_runs_while_another_thread_is_compiling(monkeypatch):
    def backend(graph, inputs):
        if not results:
            results.append(on_a_thread(lambda: outcome(b, handle_b, RUN_B)))
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    (a, _, b, handle_b), results, want = patched_pair(compile=True), [], alone("B")
    assert_same(generate(a, **RUN_A), alone("A")[0])
    assert_outcome(*results, want)
    assert results[0][1].attention_seconds is not None


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_one_fails_within_the_others_forward(error):
    def fail():
        raise error

    def run_b():
        in_call(b.transformer.blocks[0].attn1.to_k, 3, fail)
        with pytest.raises(error):
            generate(b, **RUN_B)

    a, handle_a, b, handle_b = patched_pair()
    in_call(a.transformer.blocks[1], 2, lambda: on_a_thread(run_b))
    assert_outcome(outcome(a, handle_a, RUN_A), alone("A"))
    assert handle_b.report().steps == 2
    assert_outcome(outcome(b, handle_b, RUN_B), alone("B"))


def test_one_that_is_removed_is_stock_while_the_other_runs_on_and_the_last_restores_the_model():
    a, handle_a, b, handle_b = patched_pair()

    def remove_and_run_a():
        handle_a.remove()
        return generate(a, **RUN_A)

    results = in_call(a.transformer.blocks[1], 3, lambda: on_a_thread(remove_and_run_a))
    assert_outcome(outcome(b, handle_b, RUN_B), alone("B"))
    assert torch.equal(*results, generate(tiny.wan(), **RUN_A))
    handle_b.remove()
    assert patch_of(a.transformer) is None and "progress_bar" not in {*vars(a), *vars(b)}
    assert type(a.transformer.blocks[0].attn1.processor).__module__.startswith("diffusers.")


def test_a_shallow_copy_of_a_pipeline_gets_a_patch_of_its_own():
    a = tiny.wan()
    handle_a, b = radial_attn.apply(a, **SETTINGS_A), copy.copy(a)
    handle_b = radial_attn.apply(b, **SETTINGS_B)
    assert_outcome(outcome(a, handle_a, RUN_A), alone("A"))
    assert_outcome(outcome(b, handle_b, RUN_B), alone("B"))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_of_one_pipeline_keeps_its_own_settings(copied):
    clone = copied(patched_pair()[0])
    assert torch.equal(generate(clone, **RUN_A), alone("A")[0])
    radial_attn.apply(clone).remove()
    assert patch_of(clone.transformer) is None


@pytest.mark.parametrize(("is_searched", "sets_step"), [(False, True), (False, False), (True, False)])
def test_one_bare_transformer_on_two_threads(is_searched, sets_step):
    wan = tiny.wan_transformer()
    model = UnknownModel(wan) if is_searched else wan
    handle = radial_attn.apply(model, **{**(SETTINGS_B if is_searched else SETTINGS_A), "dense_steps": 1})

    @torch.no_grad()
    def loop(frames, timesteps):
        outputs = []
        for step, timestep in enumerate(timesteps):
            if sets_step:
                handle.set_step(step, len(timesteps))
            inputs = {**inputs_for(model, frames=frames), "timestep": torch.tensor([timestep])}
            outputs.append(model(**inputs, return_dict=False)[0])
        return torch.stack(outputs), handle.report()

    loops = [functools.partial(loop, 5, (900, 500)), functools.partial(loop, 6, (800, 600, 300))]
    wanted = [one() for one in loops]
    assert [(report.steps, report.sparse_steps) for _, report in wanted] == [(2, 1), (3, 2)]
    for got, want in zip(TakingTurns(*(block.attn1.to_k for block in wan.blocks)).run(*loops), wanted, strict=True):
        assert_outcome(got, want)


def test_a_backward_pass_on_another_thread_runs_checkpointed_layers_as_its_forward_did():
    """On a GPU, autograd has a thread of its own. This checkpointing is the user's, and not that of diffusers."""

    def gradient(start):
        model = tiny.wan_transformer()
        for block in model.blocks:
            block.forward = functools.partial(torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False)
        radial_attn.apply(model, **SPARSE)
        start(model(**inputs_for(model, frames=6)).sample.square().mean().backward)
        return model.blocks[0].attn1.to_q.weight.grad

    assert torch.equal(gradient(on_a_thread), gradient(lambda work: work()))


def test_under_sequence_parallelism_a_second_thread_is_refused_and_the_first_carries_on(tmp_path):
    def intrude():
        with pytest.raises(InputError, match="two threads"):
            generate(b, **RUN_B)

    a, handle_a, b, _ = patched_pair()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        radial_attn.parallelize(a)
        results = in_call(a.transformer.blocks[1], 2, lambda: on_a_thread(intrude))
        assert_outcome(outcome(a, handle_a, RUN_A), alone("A"))
        assert len(results) == 1
    finally:
        torch.distributed.destroy_process_group()

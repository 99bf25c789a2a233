"""Under Ulysses, the heads of all ranks share one tolerance."""

from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist

import radial_attn
from radial_attn.runtime.routes import Routes
from tests import tiny
from tests.adapters.oracle import assert_same, distance, forward
from tests.parallel.processes import ODD, run, with_context_parallelism

CHECKED = {"tolerance": 0.05, "backend": "reference", "dense_steps": 0, "dense_layers": 0}


def assert_equals_one_process(model, share_out, size, **settings):
    model.double()  # in float32, the rounding of a shard can move a token to another block
    handle = radial_attn.apply(model, **CHECKED, **settings)
    want, alone = forward(model, **size), handle.report()
    assert len({density for row in alone.choices.density for density in row}) > 1 and alone.density < 0.9
    handle = radial_attn.apply(model, **CHECKED, **settings)
    share_out(model)
    assert_same(forward(model, **size), want)
    assert handle.report().choices == alone.choices
    assert handle.report().check.rms_ratio == pytest.approx(alone.check.rms_ratio, rel=1e-3)


def two_ranks():
    hunyuan = tiny.hunyuan_transformer(num_attention_heads=3)
    assert_equals_one_process(hunyuan, radial_attn.parallelize, {**ODD, "text": (3, 20)})
    assert_equals_one_process(tiny.wan_transformer(), lambda m: with_context_parallelism(m, ulysses_degree=2), {})


def a_rank_with_no_head():
    model = tiny.wan_transformer(num_attention_heads=dist.get_world_size() - 1)
    assert_equals_one_process(model, radial_attn.parallelize, ODD, measure=True)


def unlike_devices():
    """Only rank 1 would take int8, keep its warm-up dense, or gain nothing. The others then run as in one process."""
    model, settings = tiny.wan_transformer().double(), {**CHECKED, "dense_steps": 1, "warmup_density": 0.5}
    choose = Routes.choose

    def run_step(step, change=None, **more):
        handle = radial_attn.apply(model, **settings | more)
        handle.set_step(step, 2)
        if change is None:
            return forward(model)
        radial_attn.parallelize(model)
        own = change if dist.get_rank() else lambda routes: routes
        with mock.patch.object(Routes, "choose", lambda *args: own(choose(*args))):
            return forward(model)

    sparse, dense = run_step(1), run_step(0, warmup_density=1)
    gaps = distance(sparse, dense), distance(run_step(0), dense)
    assert min(gaps) > 1e-5, gaps
    assert_same(run_step(1, lambda routes: replace(routes, sparse=replace(routes.sparse, backend="int8"))), sparse)
    assert_same(run_step(0, lambda routes: replace(routes, warmup=None)), dense)
    with pytest.warns(UserWarning, match="ran dense because " + ("it is short" if dist.get_rank() else "another rank")):
        assert_same(run_step(1, lambda routes: routes.kept_dense("it is short")), dense)


@pytest.mark.parametrize(("ranks", "work"), [(2, two_ranks), (3, a_rank_with_no_head), (2, unlike_devices)])
def test_the_output_and_the_report_equal_those_of_one_process(ranks, work, tmp_path):
    run(ranks, work, tmp_path)

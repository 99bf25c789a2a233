"""Ring attention, alone and with Ulysses, in real gloo processes on loopback."""

from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers.utils.import_utils import compare_versions

import radial_attn
from radial_attn import BlockLayout, InputError, radial_layout
from radial_attn.parallel import Shards, ring, ring_attention
from radial_attn.parallel.ring_plan import RingPlan
from tests import oracle, tiny
from tests.adapters.oracle import SPARSE, assert_same, expected, forward, generate
from tests.parallel.processes import ODD, compiled, in_processes, one_rank_fails, run, with_context_parallelism


def layouts():
    """Each with its video tokens and heads."""
    generator = torch.Generator().manual_seed(0)
    by_head, holes = (torch.rand(shape, generator=generator) < 0.3 for shape in ((3, 11, 6), (8, 8)))
    holes[2] = False
    return [
        (radial_layout(13, 77, 30, "hunyuan", block_size=64), 13 * 77, 5),
        (BlockLayout.full(9), 7, 1),  # fewer blocks than segments, and fewer heads than ranks
        (BlockLayout.from_dense(by_head, 171, (16, 32)), 171, 3),
        (BlockLayout.from_dense(holes, 128, 16), 90, 2),  # a row that sees nothing, and several blocks of text
    ]


def degrees():
    return [degree for degree in range(1, dist.get_world_size() + 1) if dist.get_world_size() % degree == 0]


def any_layout():
    for (layout, video, heads), degree in product(layouts(), degrees()):
        whole = torch.randn(3, 2, layout.tokens, heads, 8, generator=torch.Generator().manual_seed(0)).double()
        shards, lengths = Shards.of(video), torch.tensor([layout.tokens, video - 2])
        want = oracle.attention(*whole, layout, lengths)[0]
        whole[1:, 1, video - 2 :] = torch.nan
        mine = torch.cat([shards.take(whole[:, :, :video], 2), whole[:, :, video:]], dim=2)
        got = ring_attention(*mine, layout, shards, degree, lengths)
        torch.testing.assert_close(got, torch.cat([shards.take(want[:, :video]), want[:, video:]], dim=1))


def only_kept_blocks_travel():
    ranks, blocks = dist.get_world_size(), torch.arange(4 * dist.get_world_size())
    layout = BlockLayout.from_dense((blocks[:, None] - blocks) % len(blocks) <= 1, block_size=16)
    shards, x = Shards.of(layout.tokens), torch.randn(1, 64, 2, 8)
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as transfers:
        ring_attention(x, x, x, layout, shards, ranks)
    received = [(op.peer, op.tensor.shape[2]) for call in transfers.call_args_list for op in call.args[0][:1]]
    assert received == [((dist.get_rank() - 1) % ranks, 16)]
    with pytest.raises(InputError, match="does not divide"):
        ring_attention(x, x, x, layout, shards, 5)
    with pytest.raises(InputError, match="does not fit"):
        ring_attention(x, x, x, BlockLayout.full(64), shards, ranks)


def calls():
    any_layout()
    only_kept_blocks_travel()
    transformers()
    ranks = dist.get_world_size()
    if ranks == 2 or (ranks == 4 and compare_versions("diffusers", ">=", "0.37")):  # before, it refuses the hybrid
        context_parallelism()


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow), 4])
def test_every_degree_equals_one_process(ranks, tmp_path):
    run(ranks, calls, tmp_path)


@pytest.mark.parametrize(
    ("frames", "frame", "text", "pattern", "degrees"),
    [
        (21, 3600, 0, "wan", (2, 3, 4, 8, 16)),
        (33, 3600, 256, "hunyuan", (2, 8, 32)),
        (129, 3600, 256, "hunyuan", (64,)),
    ],
)
def test_the_busiest_segment_is_near_the_mean(frames, frame, text, pattern, degrees):
    layout = radial_layout(frames, frame, text, pattern)
    for degree in degrees:
        work = RingPlan.of(layout, frames * frame, degree).work()
        assert sum(work) == len(layout.indices) and max(work) <= 1.15 * sum(work) / degree


@pytest.mark.gpu
def test_nccl_at_a_world_size_of_one():
    layout = radial_layout(13, 770, 30, "hunyuan")
    q, k, v = torch.randn(3, 2, layout.tokens, 3, 128, device="cuda", dtype=torch.bfloat16)
    lengths = torch.tensor([layout.tokens, layout.tokens - 20], device="cuda")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        got = ring_attention(q, k, v, layout, Shards.of(13 * 770), 1, lengths)
    finally:
        dist.destroy_process_group()
    assert torch.equal(got, radial_attn.sparse_attention(q, k, v, layout, lengths))


@pytest.mark.gpu
def test_each_ranks_turns_on_the_kernels():
    layout = radial_layout(13, 770, 30, "hunyuan")
    q, k, v = torch.randn(3, 1, layout.tokens, 2, 128, device="cuda", dtype=torch.bfloat16)
    lengths, both = torch.tensor([layout.tokens - 20], device="cuda"), torch.stack([k, v])
    want = radial_attn.sparse_attention(q.double(), k.double(), v.double(), layout, lengths)
    for rank in range(4):
        schedule = ring.schedule_of(layout, (2503, 2503, 2502, 2502), rank, 4, 2, q.device)
        own = slice(*(0, *schedule.cuts, None)[rank : rank + 2])
        segment = (t[:, own] for t in (q, k, v))
        got = ring.attend_in_turns(
            schedule, lambda turn, _: (both[:, :, turn.hop.keys], []), lengths, 128**-0.5, "auto", *segment
        )
        assert (got - want[:, own]).norm() < 8e-3 * want[:, own].norm()


def transformers():
    hunyuan = tiny.hunyuan_transformer(num_attention_heads=3, image_condition_type="token_replace")
    for model in (tiny.wan_transformer(num_attention_heads=3), tiny.wan_vace().transformer, hunyuan):
        size = {**ODD, "text": (3, 20)}
        dense = forward(model, **size)
        with radial_attn.apply(model, **SPARSE):
            sparse = forward(model, **size)
        for degree in degrees()[1:]:
            radial_attn.parallelize(model, ring_degree=degree)
            assert_same(forward(model, **size), dense)
            with (
                radial_attn.apply(model, **SPARSE) as handle,
                mock.patch.object(ring, "_start", wraps=ring._start) as spy,
            ):
                assert_same(forward(model, **size), sparse)
            assert spy.call_count == (degree - 1) * handle.report().sparse_calls > 0


def context_parallelism():
    want = forward(tiny.wan_transformer()), expected(tiny.wan_transformer())
    model = with_context_parallelism(tiny.wan_transformer(), ring_degree=2, ulysses_degree=dist.get_world_size() // 2)
    handle = radial_attn.apply(model, **{**SPARSE, "dense_steps": 1})
    for step in range(2):
        handle.set_step(step, 2)
        assert_same(forward(model), want[step])
    assert (handle.report().sparse_calls, handle.report().dense_backend) == (2, "reference")
    radial_attn.apply(model, quality="fast")
    with pytest.raises(InputError, match="adaptive attention, which quality runs, does not run under ring attention"):
        forward(model)


def a_pipeline_and_refusals():
    pipe = tiny.wan22()
    radial_attn.apply(pipe, **{**SPARSE, "dense_steps": 1})
    want = generate(pipe)
    with pytest.raises(InputError, match="does not divide the number of processes, which is 2"):
        radial_attn.parallelize(pipe, ring_degree=3)
    handle = radial_attn.parallelize(pipe, ring_degree=2)
    for setting in ({"far_field": True}, {"min_recall": 0.9}, {"measure": True}, {"pattern": "adaptive"}):
        with pytest.raises(InputError, match="does not run under ring attention"):
            radial_attn.apply(pipe, **setting)
    assert_same(generate(pipe), want)
    handle.remove()
    radial_attn.apply(pipe, quality="balanced")
    with pytest.raises(InputError, match="does not run under ring attention"):
        radial_attn.parallelize(pipe, ring_degree=2)
    radial_attn.apply(pipe)
    with radial_attn.parallelize(pipe, ring_degree=2) as handle:
        assert handle.report().method == radial_attn.apply(pipe).report().method == "radial"
        radial_attn.apply(pipe).remove()
    radial_attn.apply(pipe, measure=True)
    with pytest.raises(InputError, match="measure does not run under ring attention"):
        radial_attn.parallelize(pipe, ring_degree=2)


@pytest.mark.parametrize(
    "work", [a_pipeline_and_refusals, pytest.param(partial(compiled, ring_degree=2), marks=pytest.mark.slow)]
)
def test_on_two_ranks(work, tmp_path):
    run(2, work, tmp_path)


def test_a_rank_that_fails_ends_the_others(tmp_path):
    codes, errors = in_processes(3, partial(one_rank_fails, ring_degree=3), tmp_path)
    assert codes == [1, 1, 1] and "ZeroDivisionError" in errors

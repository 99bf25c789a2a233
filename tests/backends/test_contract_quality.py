"""The far field, a head's choice of layout, and sampled recall, on each of our backends against float64."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from radial_attn import BackendError, BlockLayout, InputError, radial_layout, sparse_attention
from radial_attn.backends import BACKENDS, Feature
from radial_attn.benchmark.self_test import quality_agrees
from radial_attn.kernels.common.launch import key_counts
from radial_attn.ops import summaries
from radial_attn.ops.attention import refined_attention
from radial_attn.ops.operators import sparse_attention_op
from radial_attn.ops.recall import SAMPLED_QUERIES, sampled_recall, sparsest_meeting
from radial_attn.ops.sampling import spread
from tests import oracle
from tests.contract import (
    BUDGETS,
    DEVICE,
    INTERPRETER_NOISE,
    VIEWS,
    Subject,
    assert_close,
    available,
    having,
    lengths,
    scattered,
    subjects,
)

pytestmark = INTERPRETER_NOISE
ON_GPU = DEVICE.type == "cuda"


# The interpreter is slow, and there `int8` runs the same kernels for all this as `triton` does.
@pytest.fixture(params=subjects(*(name for name in having(Feature.FAR_FIELD) if ON_GPU or BACKENDS[name].exact)))
def ours(request, monkeypatch):
    return available(request, monkeypatch)


@pytest.fixture
def few_clusters(monkeypatch):
    """Several keys to a cluster even at these lengths: one tile of the widest kernel that can run here."""
    for name in ("_FEWEST_CLUSTERS", "SUMMARY_TILE"):
        monkeypatch.setattr(summaries, name, 128 if ON_GPU else 64)


def check_far_field(subject, q, k, v, layout, kv_lengths=None, scale=None):
    out, lse = subject.run(q, k, v, layout, kv_lengths=kv_lengths, scale=scale, far_field=True, return_lse=True)
    seeds = summaries.SummaryPlan.of(layout, DEVICE).seeds(key_counts(kv_lengths, k))
    want, want_lse = oracle.far_field(q, k, v, layout, seeds, kv_lengths, scale)
    assert (out.dtype, out.is_contiguous()) == (q.dtype, True)
    assert_close(subject, out, want)
    assert torch.equal(lse.isfinite(), want_lse.isfinite())
    assert_close(subject, lse.nan_to_num(neginf=0), want_lse.nan_to_num(neginf=0))
    return out


@pytest.mark.usefixtures("few_clusters")
class TestFarField:
    @pytest.mark.parametrize(
        ("tokens", "kv_tokens", "block", "dim"), [(300, 300, 128, 128), (257, 450, 64, 21), (330, 330, (192, 64), 40)]
    )
    def test_ragged_blocks_and_any_head_size(self, ours, tokens, kv_tokens, block, dim):
        inputs = ours.inputs(tokens, heads=1, dim=dim, kv_tokens=kv_tokens)
        scale = min(0.2, 1.3 * dim**-0.5) if ours.name in BUDGETS else 0.2  # int8's error grows with the scores
        check_far_field(ours, *inputs, scattered(tokens, block, kv_tokens=kv_tokens), scale=scale)

    @pytest.mark.parametrize("layout_heads", [None, 4])
    def test_grouped_heads(self, ours, layout_heads):
        check_far_field(ours, *ours.inputs(260, heads=4, kv_heads=2), scattered(260, heads=layout_heads))

    def test_padding_gets_no_weight_whatever_it_holds(self, ours):
        q, k, v = ours.inputs(400, heads=1, batch=3)
        for item, length in enumerate(valid := (390, 131, 0)):
            k[item, length:], v[item, length:] = torch.nan, torch.inf
        assert not check_far_field(ours, q, k, v, scattered(400), lengths(*valid))[2].any()

    def test_a_row_that_keeps_nothing_sees_the_summaries_and_one_that_keeps_all_is_unchanged(self, ours):
        layout = BlockLayout.from_dense(torch.tensor([[0, 0, 0], [1, 1, 1], [0, 1, 0]]).bool(), 300)
        inputs = ours.inputs(300, heads=1)
        assert torch.equal(check_far_field(ours, *inputs, layout)[:, 128:256], ours.run(*inputs, layout)[:, 128:256])

    def test_it_adds_nothing_to_a_full_mask(self, ours):
        inputs, layout = ours.inputs(200), BlockLayout.full(200)
        plain, far = (ours.run(*inputs, layout, return_lse=True, far_field=flag) for flag in (False, True))
        assert all(map(torch.equal, plain, far))

    @pytest.mark.parametrize("view", ["heads first", "unaligned", "channels first"])
    @pytest.mark.slow
    def test_strided_inputs_are_read_and_left_alone(self, ours, view):
        inputs = [VIEWS[view](t) for t in ours.inputs(260, dim=32)]
        before = [t.clone() for t in inputs]
        check_far_field(ours, *inputs, scattered(260))
        assert all(map(torch.equal, inputs, before))

    def test_scores_far_above_and_below_the_kept_ones(self, ours):
        if ours.name in BUDGETS:
            pytest.skip("such scores are beyond int8's precision")
        q, k, v = ours.inputs(384, heads=1)
        q[..., 0], k[0, :, 0, 0] = 8, torch.tensor([-200.0, 0, 200]).repeat_interleave(128)
        k[0, :, 0, 1:] = k[0, ::128, 0, 1:].repeat_interleave(128, 0)
        check_far_field(ours, q, k, v, BlockLayout.from_dense(torch.eye(3).bool()))

    def test_a_row_that_keeps_nothing_and_whose_scores_are_all_very_low(self, ours):
        q, k, v = ours.inputs(256, heads=1)
        q[:, :128], k[..., 0] = 0, -4
        q[:, :128, :, 0] = 256
        if ours.name in BUDGETS:
            k[..., 1:] /= 32  # the rotation puts these channels' rounding into the one that such queries magnify
        check_far_field(ours, q, k, v, BlockLayout.from_dense(torch.tensor([[0, 0], [0, 1]]).bool()))

    def test_clusters_that_hold_most_keys_or_none(self, ours):
        q, k, v = ours.inputs(900, heads=1)
        k = (k * 4).round() / 4  # so that no rounding breaks a tie between equal seeds
        k[:, 70:400], k[:, 450:880] = k[:, 0], k[:, 1]
        mean = 12 if ours == Subject("int8", torch.float16) else 0  # empty clusters must not widen int8's scale
        check_far_field(ours, q, k + mean, v, scattered(900))

    @pytest.mark.gpu
    def test_more_clusters_in_all_than_16_bits_can_number(self, ours):
        check_far_field(ours, *ours.inputs(260, heads=65, batch=4), scattered(260))

    def test_keys_kept_by_every_row_stay_out_of_the_clusters(self, ours):
        """Such as text, whose values can be far larger than the video's."""
        layout = BlockLayout.from_dense(torch.tensor([[1, 0, 1], [0, 1, 1], [1, 1, 1]]).bool())
        assert summaries.SummaryPlan.of(layout, DEVICE).clustered.tolist() == list(range(256))
        check_far_field(ours, *ours.inputs(384, heads=1), layout)


@pytest.mark.parametrize("ours", subjects("int8"), indirect=True)
@pytest.mark.usefixtures("few_clusters")
def test_int8_takes_a_choice_and_the_far_field_without_a_gpu_too(ours):
    layout, inputs = scattered(300), ours.inputs(300, heads=1)
    want = check_far_field(ours, *inputs, layout, scale=0.125)
    masks = BlockLayout.from_dense(torch.stack([torch.ones(3, 3).bool(), layout.to_dense()]), 300)
    got, _ = refined_attention(*inputs, masks, None, 0.125, ours.name, True, torch.tensor([1], device=DEVICE))
    assert torch.equal(got, want)


def test_the_far_field_is_dense_attention_where_keys_repeat(ours, monkeypatch):
    """With 20 different keys, each with its own value, the summaries are exact, so dense attention is the oracle."""
    monkeypatch.setattr(summaries, "_FEWEST_CLUSTERS", 512 if ON_GPU else 128)
    q, k, v = ours.inputs(640, heads=1)
    kind = torch.randint(20, (640,), generator=torch.Generator().manual_seed(0)).sort().values
    k, v, layout = k[:, kind], v[:, kind], scattered(640)
    dense = oracle.attention(q, k, v, BlockLayout.full(640))[0]
    assert_close(ours, ours.run(q, k, v, layout, far_field=True), dense)
    assert (ours.run(q, k, v, layout) - dense).norm() > 0.3 * dense.norm()


@pytest.mark.usefixtures("few_clusters")
@pytest.mark.parametrize(("far", "block"), [(False, 128), (False, 64), (True, 128)])
def test_heads_that_choose_equal_a_layout_for_each_head(ours, far, block):
    masks, choice = scattered(300, block, heads=3), torch.tensor([2, 0, 2, 1])
    inputs, kv_lengths = ours.inputs(300, heads=4, kv_heads=2, dim=32), lengths(290)
    spelled_out = BlockLayout.from_dense(masks.to_dense()[choice], 300, block)
    want = ours.run(*inputs, spelled_out, kv_lengths=kv_lengths, scale=0.2, far_field=far, return_lse=True)
    got = refined_attention(*inputs, masks, kv_lengths, 0.2, ours.name, far, choice.to(DEVICE))
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize(("block", "among", "tokens"), [(128, (0, 430), 430), (64, (30, 130), 380)])
def test_recall_is_the_ratio_of_the_softmax_denominators(ours, block, among, tokens):
    """The second case has fewer queries than the sample, and tensors that end before the layout does."""
    q, k, _ = ours.inputs(430, heads=4, kv_heads=2, batch=2, dim=40)
    masks, kv_lengths = scattered(430, block, heads=3), lengths(tokens, 200)
    k[1, 200:] = torch.nan
    queries = among[0] + spread(min(SAMPLED_QUERIES, among[1] - among[0]), among[1] - among[0], DEVICE)
    layouts = [*(BlockLayout.from_dense(mask, 430, block) for mask in masks.to_dense()), BlockLayout.full(430)]
    *sparse, dense = (oracle.attention(q, k, k, layout, kv_lengths, 0.5)[1][..., queries] for layout in layouts)
    want = torch.stack([(lse - dense).exp().mean(-1).amin(0) for lse in sparse], dim=1)
    got = sampled_recall(q[:, :tokens], k[:, :tokens], masks, among, kv_lengths, 0.5, BACKENDS[ours.name].gpu_kernels)
    torch.testing.assert_close(got, want.float(), atol=1e-4, rtol=0)


def test_a_budget_takes_the_first_layout_that_meets_it_or_else_the_last():
    recall = torch.tensor([[0.95, 0.97, 1], [0.5, 0.9, 1], [0.5, 0.6, 0.8], [torch.nan] * 3])
    assert sparsest_meeting(recall, 0.9).tolist() == [0, 1, 2, 2]
    assert sparsest_meeting(torch.ones(2, 1), 0.9).tolist() == [0, 0]


def test_a_sample_covers_the_sequence_and_every_place_in_a_frame():
    sample = spread(256, 256 * 1000, "cpu")  # as many frames as samples: a fixed stride would stay on one spot
    assert (sample // 1000).tolist() == list(range(256))
    assert torch.bincount(sample % 1000 // 100).min() >= 23


def test_the_far_field_refuses_gradients_and_other_libraries():
    q, k, v = Subject("reference", torch.float32).inputs(300)
    layout = scattered(300)
    with pytest.raises(InputError, match="far_field has no gradients"):
        sparse_attention(q, k, v.requires_grad_(), layout, far_field=True)
    with torch.no_grad():
        assert sparse_attention(q, k, v, layout, far_field=True).isfinite().all()
        for name in ("flashinfer", "sage"):
            with pytest.raises(BackendError, match="does not take far_field; use auto, hopper"):
                sparse_attention(q, k, v, layout, backend=name, far_field=True)
    with pytest.raises(InputError, match="far_field must be True or False"):
        sparse_attention(q, k, v, layout, far_field="no")


def test_the_far_field_with_torchs_tools():
    q, k, v = Subject("reference", torch.float32).inputs(300)
    layout = scattered(300)
    arguments = q, k, v, layout.indptr, layout.indices, lengths(280), 128, 128, 0.1, "reference"
    torch.library.opcheck(sparse_attention_op, (*arguments, None, True, False, True, None))
    with FlopCounterMode(display=False) as counter, torch.autocast(DEVICE.type, torch.bfloat16):
        want = sparse_attention(q, k, v, layout, far_field=True)
    assert counter.get_total_flops() == int(4 * q.numel() * 300 * layout.density)
    compiled = torch.compile(sparse_attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q, k, v, layout, far_field=True), want)


@pytest.mark.parametrize("ours", subjects("triton"), indirect=True)
@pytest.mark.usefixtures("few_clusters")
def test_doctor_notices_a_wrong_far_field(ours, monkeypatch):
    arguments = ours.name, *ours.inputs(300, heads=1), scattered(300), 0.01
    assert quality_agrees(*arguments)
    monkeypatch.setattr("radial_attn.kernels.portable.summary_pass.extend", lambda *_: None)
    assert not quality_agrees(*arguments)


@pytest.mark.gpu
def test_a_real_size_agrees_with_the_reference_repeats_and_makes_no_host_sync(ours):
    if ours.name == "reference":
        pytest.skip("this is what the kernels are checked against")
    layouts = [radial_layout(21, 1560, 256, decay_factor=decay) for decay in (0.2, 1.0)]
    masks = BlockLayout.from_dense(torch.stack([layout.to_dense() for layout in layouts]), layouts[0].tokens)
    (q, k, v), kv_lengths = ours.inputs(masks.tokens, heads=3, dim=128), lengths(masks.tokens - 200)

    def run(backend):
        recall = sampled_recall(q, k, masks, (0, 21 * 1560), kv_lengths, 0.09, BACKENDS[backend].gpu_kernels)
        return recall, refined_attention(
            q, k, v, masks, kv_lengths, 0.09, backend, True, sparsest_meeting(recall, 0.4)
        )[0]

    want, first = run("reference"), run(ours.name)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = run(ours.name)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first[0], want[0], atol=1e-3, rtol=0)
    assert (first[1] - want[1]).float().norm() < BUDGETS.get(ours.name, 0.02) * want[1].float().norm()

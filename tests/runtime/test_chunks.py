"""A runtime in a loop that makes video chunk by chunk, and the radial mask over a key cache."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from radial_attn import BlockLayout, InputError, Runtime, TokenGrid, adaptive_attention, radial_layout
from radial_attn.masks.radial.rule import PATTERNS
from tests import oracle

FRAMES, FRAME = 12, 100
Q, K, V = torch.randn(3, 1, FRAMES * FRAME, 2, 16, generator=torch.Generator().manual_seed(0))


@given(
    st.integers(2, 24),
    st.integers(1, 300),
    st.sampled_from([0, 70]),
    st.booleans(),
    st.sampled_from(list(PATTERNS)),
    st.data(),
)
def test_the_newest_frames_follow_the_rule(frames, frame, text, text_first, pattern, data):
    cached = data.draw(st.integers(max(1, frames - 4), frames - 1))
    layout = radial_layout(frames, frame, text, pattern, None, 64, text_first=text_first, query_frames=frames - cached)
    assert torch.equal(
        layout.to_dense(), oracle.block_mask(frames, frame, text, PATTERNS[pattern], 64, text_first, cached)
    )


def test_on_whole_blocks_they_are_the_last_rows_of_the_published_mask():
    assert torch.equal(radial_layout(40, 512, query_frames=3).to_dense(), radial_layout(40, 512).to_dense()[-12:])


def test_the_blocks_of_a_chunk_grow_as_the_logarithm_of_the_history():
    kept = torch.tensor([len(radial_layout(frames, 1560, query_frames=3).indices) for frames in (60, 120, 240, 480)])
    added = kept.diff()  # by each doubling; in linear growth these would double too
    assert (added[1:] < 1.1 * added[:-1]).all()


@pytest.mark.parametrize("query_frames", [3, 6, None])
def test_dense_and_sparse_steps_are_causal(query_frames):
    runtime = Runtime(pattern="wan", dense_steps=1, dense_layers=0, backend="reference")
    grid = TokenGrid(FRAMES, FRAME, query_frames=query_frames, causal=3 * FRAME)
    q = Q[:, -grid.query_tokens :]
    layouts = (
        BlockLayout.full(grid.query_tokens, kv_tokens=grid.tokens),
        radial_layout(FRAMES, FRAME, query_frames=query_frames),
    )
    for layout in runtime.steps(layouts):
        expected = oracle.attention(q, K, V, layout, causal=3 * FRAME)[0]
        torch.testing.assert_close(runtime.attention(q, K, V, layer=0, grid=grid), expected.float())
    assert runtime.report().sparse_calls == 1 and runtime.report().density == layouts[1].density < 1


def test_adaptive_attention_serves_the_newest_chunk():
    runtime = Runtime(pattern="adaptive", density=0.3, dense_steps=0, dense_layers=0, backend="reference")
    q, grid = Q[:, -3 * FRAME :], TokenGrid(FRAMES, FRAME, query_frames=3, causal=3 * FRAME)
    assert torch.equal(runtime.attention(q, K, V, layer=0, grid=grid), adaptive_attention(q, K, V, density=0.3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"far_field": True}, "far_field does not support causal chunks, where later chunks must not reach"),
        ({"quality": "fast"}, "which quality runs, does not support causal chunks.*leave out quality"),
        ({"pattern": "adaptive"}, "adaptive attention does not support causal chunks.*leave out that pattern"),
        ({"min_recall": 0.9}, "min_recall does not support causal chunks"),
        ({"measure": True}, "measure does not support causal chunks"),
    ],
)
def test_what_could_leak_is_refused_at_the_first_call(settings, message):
    with pytest.raises(InputError, match=message):
        Runtime(**settings).attention(Q, K, V, layer=0, grid=TokenGrid(FRAMES, FRAME, causal=300))


def test_a_grid_that_contradicts_itself_or_the_tensors_is_refused():
    with pytest.raises(InputError, match="query_frames=13 is more than the 12 frames"):
        TokenGrid(FRAMES, FRAME, query_frames=13)
    with pytest.raises(InputError, match="hide the text"):
        TokenGrid(FRAMES, FRAME, 77, causal=300)
    with pytest.raises(InputError, match="give it query_frames"):
        Runtime().attention(Q[:, -300:], K, V, layer=0, grid=TokenGrid(FRAMES, FRAME))

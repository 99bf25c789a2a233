import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radial_attn import InputError, radial_layout
from radial_attn.masks.radial.ladder import radial_ladder
from radial_attn.masks.radial.rule import PATTERNS


@settings(max_examples=15)
@given(
    st.integers(1, 20), st.integers(1, 700), st.sampled_from([0, 77]), st.sampled_from(list(PATTERNS)), st.booleans()
)
def test_the_rungs_are_ever_denser_radial_masks_and_then_dense(frames, frame, text, name, text_first):
    ladder = radial_ladder(frames, frame, text, PATTERNS[name], 64, text_first)
    *masks, last = ladder.layout.to_dense()
    assert last.all() and all(a < b for a, b in itertools.pairwise(ladder.densities))
    for mask, pattern, density in zip(masks, ladder.patterns, ladder.densities[:-1], strict=True):
        layout = radial_layout(frames, frame, text, pattern, None, 64, text_first=text_first)
        assert mask.equal(layout.to_dense()) and density == layout.density
    assert radial_ladder(frames, frame, text, ladder.patterns, 64, text_first).layout == ladder.layout


def test_a_real_size_has_fine_steps_from_well_below_the_preset():
    densities = radial_ladder(21, 1560, 0, PATTERNS["wan"], 128).densities
    assert densities[0] < 0.6 * radial_layout(21, 1560).density
    assert max(b / a for a, b in itertools.pairwise(densities)) < 1.25


def test_a_long_video_has_a_ladder_of_at_most_two_dense_layouts():
    ladder = radial_ladder(210, 3600, 256, PATTERNS["hunyuan"], 128)
    assert len(ladder.densities) > 5 and sum(ladder.densities) < 2
    radial_ladder.cache_clear()


def test_a_ladder_too_large_to_hold_is_refused_before_any_layout_is_built(monkeypatch):
    monkeypatch.setattr("radial_attn.masks.radial.ladder.build_layout", lambda *_: pytest.fail("a layout was built"))
    with pytest.raises(InputError, match="too large to hold"):
        radial_ladder(600, 3600, 0, PATTERNS["wan"], 128)

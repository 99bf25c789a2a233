import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from radial_attn import InputError, RadialPattern, radial_layout
from radial_attn.masks.radial.rule import PATTERNS
from tests import oracle

with np.load(Path(__file__).parents[1] / "data" / "golden_masks.npz") as archive:
    GOLDEN = dict(archive)  # the block masks of the paper's authors

patterns = st.sampled_from(list(PATTERNS.values())) | st.builds(
    RadialPattern, st.booleans(), st.floats(0.01, 1), st.floats(0.01, 4), st.sampled_from([128, 32, 512])
)
videos = st.one_of(
    st.tuples(st.integers(1, 40), st.integers(1, 140)),
    st.tuples(st.integers(2, 18), st.integers(128, 600)),
    st.tuples(st.integers(2, 6), st.integers(600, 1300)),
)
texts = st.just(0) | st.integers(1, 400)
blocks = st.sampled_from([128, 64])


@pytest.mark.parametrize("key", GOLDEN)
def test_the_published_mask_is_matched_when_aligned_and_contained_otherwise(key):
    pattern, *sizes, decay = re.fullmatch(r"([a-z]+)_f(\d+)_t(\d+)_x(\d+)_b(\d+)_d([\d.]+)", key).groups()
    frames, tokens, text, block = map(int, sizes)
    golden = torch.from_numpy(GOLDEN[key])
    ours = radial_layout(frames, tokens, text, pattern, float(decay), block).to_dense()
    assert len(ours) == math.ceil((frames * tokens + text) / block)
    ours = ours[: len(golden), : len(golden)]
    assert torch.equal(ours if tokens % block == 0 else ours & golden, golden)


@given(videos, texts, patterns, blocks, st.booleans())
def test_the_closed_form_equals_the_rule_token_by_token(video, text, pattern, block, text_first):
    layout = radial_layout(*video, text, pattern, block_size=block, text_first=text_first)
    assert torch.equal(layout.to_dense(), oracle.block_mask(*video, text, pattern, block, text_first))


def check_guarantees(frames, tokens, text, pattern, block):
    mask = radial_layout(frames, tokens, text, pattern, block_size=block).to_dense()
    block_of = torch.arange(frames * tokens).view(frames, tokens) // block
    text_blocks = torch.arange(frames * tokens, frames * tokens + text) // block
    assert mask.diagonal().all()
    assert mask[text_blocks].all() and mask[:, text_blocks].all()
    assert not pattern.sink or mask[:, block_of[0].unique()].all()
    for i in range(frames):
        own = block_of[i].unique()
        assert mask[own][:, own].all()
        kept = [j for j in range(frames) if oracle.band_width(tokens, abs(i - j), pattern, block) is not None]
        assert mask[block_of[i], block_of[kept]].all()


@given(st.integers(1, 70), st.integers(1, 4200), texts, patterns, blocks)
def test_each_token_sees_its_frame_the_sink_the_text_and_its_own_position(frames, tokens, text, pattern, block):
    check_guarantees(frames, tokens, text, pattern, block)


@pytest.mark.parametrize("size", ["480x832x81", "480x832x5", "384x640x81", "432x768x61", "544x960x81"])
def test_the_guarantees_at_sizes_that_have_failed_elsewhere(size):
    height, width, frames = map(int, size.split("x"))
    check_guarantees((frames - 1) // 4 + 1, height // 16 * (width // 16), 0, PATTERNS["wan"], 128)


@pytest.mark.parametrize(
    ("frames", "hunyuan", "wan"), [(21, 0.335, 0.241), (30, 0.275, 0.199), (128, 0.110, 0.089), (512, 0.039, 0.034)]
)
def test_density_falls_with_length(frames, hunyuan, wan):
    assert radial_layout(frames, 3840, pattern="hunyuan").density == pytest.approx(hunyuan, abs=6e-4)
    assert radial_layout(frames, 3840, pattern="wan").density == pytest.approx(wan, abs=6e-4)


@pytest.mark.parametrize("density", [0.6, 0.3, 0.22, 0.17])
def test_a_density_target_is_met_closely_even_below_the_floor_of_the_decay_factor(density):
    assert radial_layout(18, 3840, decay_factor=1e-6).density > 0.26
    assert 0.85 * density < radial_layout(18, 3840, density=density).density <= density


@given(videos, texts, patterns, st.floats(0.01, 1))
def test_a_density_is_reached_or_the_lowest_is_named(video, text, pattern, density):
    try:
        layout = radial_layout(*video, text, pattern, density=density)
    except InputError as refusal:
        lowest = float(re.search(r"the lowest is ([\d.]+);", str(refusal))[1])
        assert lowest > density
        layout, density = radial_layout(*video, text, pattern, density=lowest), lowest
    assert layout.density <= density
    assert layout.to_dense().diagonal().all()


@pytest.mark.parametrize("density", [0.7, 0.9, 1])
def test_a_density_above_that_of_the_widest_bands_is_neared_by_thinning_less(density):
    assert 0.94 * density < radial_layout(33, 256, density=density).density <= density


def test_a_pattern_of_numpy_numbers_can_be_saved_as_json():
    pattern = RadialPattern(True, np.float32(0.5), np.float64(0.25), np.int64(64))
    assert RadialPattern(**json.loads(json.dumps(vars(pattern)))) == RadialPattern(True, 0.5, 0.25, 64)


def test_the_lowest_density_keeps_each_position_in_the_adjacent_frames():
    mask = radial_layout(18, 3840, pattern="hunyuan", density=0.1).to_dense()
    assert mask.diagonal(30).all() and mask.diagonal(-30).all()


def test_the_cache_is_keyed_by_every_argument():
    base = {"frames": 9, "tokens_per_frame": 1000, "text_tokens": 200, "pattern": "wan", "decay_factor": 0.2}
    first = radial_layout(**base)
    changes = {"frames": 10, "tokens_per_frame": 999, "text_tokens": 0, "pattern": "hunyuan", "decay_factor": 2}
    for name, value in {**changes, "block_size": 64, "text_first": True}.items():
        assert radial_layout(**{**base, name: value}) != first
    assert radial_layout(**base) is first


def test_the_cache_is_bounded():
    first = radial_layout(3, 300)
    for frames in range(4, 24):
        radial_layout(frames, 300)
    assert radial_layout(3, 300) is not first
    assert radial_layout(3, 300) == first


def test_the_default_device_and_dtype_do_not_matter():
    with torch.device("meta"):
        layout = radial_layout(7, 777, 5)
        mask = layout.to_dense()
    assert torch.equal(mask, oracle.block_mask(7, 777, 5, PATTERNS["wan"], 128))


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB on Linux only")
def test_a_long_video_needs_little_memory():
    script = (
        "import resource, radial_attn; peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss; "
        "before = peak(); radial_attn.radial_layout(330, 3600, 256, 'hunyuan'); print(peak() - before)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 300_000


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(({"frames": bad}, "frames must be") for bad in (0, -1, 2.5, True, "3", None)),
        ({"tokens_per_frame": 0}, "tokens_per_frame"),
        ({"text_tokens": -1}, "text_tokens"),
        *(({"decay_factor": bad}, "decay_factor") for bad in (0, -0.5, math.nan, math.inf, "1")),
        ({"pattern": "mochi"}, "'wan', 'hunyuan'"),
        *(({"density": bad}, "density") for bad in (0, 1.5, math.nan)),
        ({"density": 0.5, "decay_factor": 1}, "only one"),
        ({"block_size": 100}, "128 or 64"),
        ({"frames": 10**9}, "over the limit of 8,000,000"),
        ({"frames": 2, "tokens_per_frame": 4_000_000}, "too large to hold"),
        ({"frames": 1, "text_tokens": 7_000_000}, "too large to hold"),
    ],
)
def test_bad_arguments_are_refused(changes, cause):
    with pytest.raises(InputError, match=cause):
        radial_layout(**{"frames": 4, "tokens_per_frame": 256, **changes})


@pytest.mark.parametrize(
    "fields", [{"sink": 1}, {"neighbour_window": 0}, {"neighbour_window": 1.5}, {"thinning_width": 100}]
)
def test_bad_patterns_are_refused(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        RadialPattern(**fields)

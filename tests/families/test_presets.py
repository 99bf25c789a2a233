"""Settings and presets, which work with no weights at hand."""

import diffusers
import numpy as np
import pytest
import torch

from radial_attn import InputError, RadialPattern, TokenGrid
from radial_attn.families import FAMILIES, PRESETS, family_of, named_preset
from radial_attn.masks.radial.rule import resolve_pattern
from radial_attn.runtime import Settings


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("dense_steps", [-1, 1.5, 12.0, float("nan"), True, "3"]),
        ("dense_last_steps", [-0.1, float("inf")]),
        ("dense_layers", [-1, 0.5]),
        ("decay_factor", [0, -1, float("nan")]),
        ("pattern", ["radiant", 3]),
        ("block_size", [0, 96, None]),
        ("backend", ["flash", None]),
        ("compile", ["no"]),
    ],
)
def test_a_bad_setting_is_named_in_one_line(name, values):
    for value in values:
        with pytest.raises(InputError, match=name) as caught:
            Settings(**{name: value})
        assert "\n" not in str(caught.value)


def test_counts_and_fractions():
    assert Settings(1, 0).sparse_steps(10) == range(1, 10)
    assert Settings(0.1, 0.1).sparse_steps(50) == range(5, 45)
    assert Settings(0.28).sparse_steps(25) == range(7, 25)  # the product is a little over 7
    assert Settings(np.float32(0.25), np.int64(1)).sparse_steps(4) == range(1, 3)
    assert Settings(np.float32(0.1)).sparse_steps(50) == range(5, 50)
    assert not Settings(1.0).sparse_steps(10)
    assert Settings().filled_from(PRESETS["wan2.2-a14b"].settings).sparse_steps(40) == range(11, 40)


def test_another_pattern_brings_its_own_decay():
    defaults = PRESETS["wan2.2-a14b"].settings
    filled = [
        Settings(**given).filled_from(defaults)
        for given in (
            {},
            {"pattern": "wan"},
            {"pattern": "hunyuan"},
            {"pattern": RadialPattern(decay_factor=0.4)},
            {"pattern": "hunyuan", "decay_factor": 0.5},
        )
    ]
    decays = [resolve_pattern(settings.pattern, settings.decay_factor).decay_factor for settings in filled]
    assert decays == [0.8, 0.8, 0.95, 0.4, 0.5]


@pytest.mark.parametrize(
    ("name", "grid", "billions"),
    [
        ("wan2.1-1.3b", TokenGrid(21, 1560), 1.4),
        ("wan2.1-14b", TokenGrid(21, 3600), 14.3),
        ("wan2.2-5b", TokenGrid(31, 880), 5.0),
        ("hunyuan", TokenGrid(33, 3600, 256), 12.8),
        ("mochi", TokenGrid(28, 1590, 256), 10.0),
        ("cogvideox", TokenGrid(13, 1350, 226, text_first=True), 5.6),
        ("ltx", TokenGrid(21, 352), 1.9),
        ("ltx2", TokenGrid(16, 384), 18.9),
        ("ltx2.3", TokenGrid(16, 384), 19.0),
        ("kandinsky5", TokenGrid(31, 1536), 2.0),
        ("minimax-h3", TokenGrid(37, 1008, 414, text_first=True), 33.1),
    ],
)
def test_a_preset_gives_the_real_token_grid_and_model_size(name, grid, billions):
    preset = named_preset(name)
    if not hasattr(diffusers, preset.transformer_class):
        pytest.skip(f"this diffusers has no {preset.transformer_class}")
    with torch.device("meta"):
        model = getattr(diffusers, preset.transformer_class)(**preset.config)
    assert preset.grid() == grid
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.05)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_found_from_its_own_config(name):
    preset = PRESETS[name]
    model_index = {"boundary_ratio": 0.875 if "a14b" in name else None}
    assert FAMILIES[preset.transformer_class].preset_for(preset.config, model_index) == preset


def test_minimax_h3s_frames_are_rounded_as_its_pipeline_rounds_them():
    rules, preset = (
        pytest.importorskip("diffusers.modular_pipelines.minimax_h3.modular_pipeline"),
        PRESETS["minimax-h3"],
    )
    for frames in range(1, 150):
        whole = rules.align_num_frames(frames, 17, 5)
        assert preset.whole_frames(frames) == whole
        assert preset.grid(frames=frames).frames == rules.video_latent_num_frames(whole, 17, 5)


def test_unknown_names_and_sizes_are_refused_with_the_fix():
    with pytest.raises(InputError, match="hunyuan"):
        named_preset("sora")
    with pytest.raises(InputError, match="FluxTransformer2DModel is not a supported"):
        family_of(type("FluxTransformer2DModel", (), {})())
    with pytest.raises(InputError, match="try 704x1280"):
        PRESETS["wan2.2-5b"].grid(710, 1280)

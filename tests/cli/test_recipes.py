"""The scripts in models/ keep working."""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from radial_attn.families import FAMILIES, PRESETS
from radial_attn.generation.request.job import attention_settings
from radial_attn.generation.request.sizes import check_size

ROOT = Path(__file__).parents[2]
RECIPES = sorted(ROOT.glob("models/*/run.sh"))
BY_CHECKPOINT = {preset.checkpoint: preset for preset in PRESETS.values()}


@pytest.fixture
def parsed(options_of, tmp_path, monkeypatch):
    """The options that the command's parser makes of what a script passes to `radial-attn`."""
    recorder = tmp_path / "radial-attn"
    recorder.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    recorder.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def parse(script, *extra):
        words = subprocess.run([script, *extra], capture_output=True, text=True, check=True).stdout.splitlines()
        return options_of(words)

    return parse


@pytest.mark.parametrize("script", RECIPES, ids=lambda script: script.parent.name)
def test_a_recipe_parses_and_takes_more_flags(parsed, script):
    _, options = parsed(script)
    preset = BY_CHECKPOINT[options.model]
    check_size(
        options.height or preset.height,
        options.width or preset.width,
        options.frames or preset.frames,
        preset,
        attention_settings(options.settings).filled_from(preset.settings),
    )
    assert bool(options.negative_prompt) == (preset.name.startswith("wan") and options.guidance != 1)
    page = (script.parent / "README.md").read_text()
    assert options.model in page and f"{preset.height}x{preset.width}x{preset.frames}" in page
    assert parsed(script, "--prompt", "two words")[0] == "two words"


@pytest.mark.parametrize("script", RECIPES, ids=lambda script: script.parent.name)
def test_a_recipe_starts_from_quality_and_its_page_says_how_to_get_the_radial_mask(parsed, script):
    _, options = parsed(script)
    page = (script.parent / "README.md").read_text()
    assert (
        attention_settings(options.settings).or_default_level().quality == "balanced" and "`--quality balanced`" in page
    )

    preset = BY_CHECKPOINT[options.model]
    steps = options.steps or preset.steps
    flags = re.search(r"`(--pattern radial[^`]*)`", page)[1].split()
    radial = attention_settings(parsed(script, *flags)[1].settings).filled_from(preset.settings)
    published = attention_settings({"pattern": "radial"}).filled_from(preset.settings)
    assert radial.sparse_steps(steps) == published.sparse_steps(steps)
    assert replace(radial, dense_steps=published.dense_steps) == published


def test_every_family_with_a_preset_has_a_recipe(parsed):
    with_presets = {name for name, family in FAMILIES.items() if family.presets}
    assert {BY_CHECKPOINT[parsed(script)[1].model].transformer_class for script in RECIPES} == with_presets

"""The manual's table of what each method supports agrees with the code, and its listings run."""

import re
from pathlib import Path

import pytest
import torch

from radial_attn import BlockLayout, InputError, Runtime, TokenGrid
from radial_attn.families import CAUTIOUS
from radial_attn.masks import MASKS, RADIAL, Use
from radial_attn.runtime import Settings

PAGE = (Path(__file__).parents[2] / "docs" / "methods.md").read_text(encoding="utf-8")
SECTION = PAGE.partition("## What each method supports")[2].partition("\n## ")[0]
HEADER, _, *ROWS = ([cell.strip() for cell in row.split("|")] for row in re.findall(r"^\|(.*)\|$", SECTION, re.M))
COLUMNS = {
    "Gradients": Use.GRADIENTS,
    "Causal chunks": Use.CAUSAL,
    "Key cache": Use.KEY_CACHE,
    "Ulysses": Use.ULYSSES,
    "Ring": Use.RING,
}
GRID = TokenGrid(8, 128, columns=16)


@pytest.fixture(scope="module")
def names():
    """What the page's listings define, and the other names that its table uses."""
    defined = {"__name__": __name__}
    for listing in re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.M):
        exec(listing, defined)
    return {**defined, "layout": BlockLayout.full(GRID.tokens), "path": "calibration.safetensors"}


def settings_in(cell, names):
    return [Settings(**eval(f"dict({keywords})", names)) for keywords in re.findall("`([^`]+)`", cell)]


def test_the_table_has_every_use_and_every_named_method(names):
    assert [COLUMNS[title] for title in HEADER[1:]] == list(COLUMNS.values()) and set(COLUMNS.values()) == set(Use)
    patterns = [settings.pattern for row in ROWS for settings in settings_in(row[0], names)]
    assert {pattern for pattern in patterns if isinstance(pattern, str)} == {RADIAL, *MASKS}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_each_row_says_what_is_refused(row, names):
    for settings in settings_in(row[0], names):
        settings = settings.filled_from(CAUTIOUS)
        selector = settings.mask.prepare(GRID, settings)
        reasons = [settings.why_unsupported(COLUMNS[title], selector=selector) for title in HEADER[1:]]
        assert ["no" if reason else "yes" for reason in reasons] == row[1:]


@pytest.mark.parametrize("name", ["Window", "Top"])
def test_the_pages_methods_attend_and_report(name, names):
    runtime = Runtime(pattern=names[name](), dense_steps=0, dense_layers=0, backend="reference", measure=True)
    q, k, v = torch.randn(3, 1, GRID.tokens, 2, 16, generator=torch.Generator().manual_seed(0))
    runtime.attention(q, k, v, layer=0, grid=GRID)
    report = runtime.report()
    assert report.density < 0.7 and report.recall.mean[0] == pytest.approx([report.density] * 2, abs=0.1)


def test_a_refusal_names_the_cause_and_both_ways_out():
    with pytest.raises(InputError) as refusal:
        Settings(quality="fast").check_support(Use.KEY_CACHE, Use.RING)
    assert str(refusal.value) == (
        "adaptive attention, which quality runs, does not run under ring attention; "
        "leave out quality to get the radial mask, or set ring_degree to 1"
    )


@pytest.mark.parametrize(("name", "cause"), [("Gated", "overrides attend"), ("Top", "has no fixed layout")])
def test_declaring_ring_attention_does_not_make_it_run_a_selector(name, cause, names):
    settings = Settings(pattern=type(name, (names[name],), {"supports": frozenset(Use)})())
    selector = settings.mask.prepare(GRID, settings)
    settings.check_support(Use.GRADIENTS, Use.ULYSSES, selector=selector)
    with pytest.raises(InputError, match=f"whose selector {cause}, does not run under ring attention"):
        settings.check_support(Use.RING, selector=selector)

"""Save the calls, members and flags that a release's user docs show: `python -m tests.released.freeze_surface FILE`.

`tests/data/d786f8c/surface.json` holds its output for that commit.
"""

import re
import sys
from pathlib import Path

import radial_attn
from tests.released import surface

DEVELOPERS_PAGES = ("architecture.md", "development.md")
CALLED = (
    "adapters.fp8.quantize_linears",
    "generation.generate_batch",
    "masks.FixedSelector",
    "masks.Mask",
    "masks.Selection",
    "masks.Selector",
    "parallel.Shards",
    "parallel.ring_attention",
    *radial_attn.__all__,
)
# The docs show the members of these, and never call their constructors.
NOT_CALLED = (
    "adapters.Handle",
    "backends.Feature",
    "generation.BatchResult",
    "generation.Comparison",
    "generation.GeneratedVideo",
    "masks.AttentionCall",
    "runtime.LayerErrors",
    "runtime.RecallMap",
    "runtime.Report",
    "training.TrainingResult",
)
# The docs use these words, but never for a member of these classes.
NAMESAKES = {
    "masks.AttentionCall": {"recall"},
    "masks.FixedSelector": {"layout", "patterns"},
    "masks.Selector": {"layout", "patterns"},
}


def words_in_code():
    """Every identifier in a listing or between backticks."""
    root = Path(radial_attn.__file__).parents[1]
    pages = [root / "README.md", *(page for page in root.glob("docs/*.md") if page.name not in DEVELOPERS_PAGES)]
    code = [span for page in pages for span in re.findall(r"(?s)```python.*?```|(?<!`)`[^`\n]+`", page.read_text())]
    return set(re.findall(r"\w+", " ".join(code)))


def signatures():
    shown, found = words_in_code(), {}
    for name in (*CALLED, *NOT_CALLED):
        described = found[f"radial_attn.{name}"] = surface.describe(surface.resolve(f"radial_attn.{name}"))
        if name in NOT_CALLED:
            del described["parameters"]
        if "members" in described:
            kept = shown - NAMESAKES.get(name, set())
            described["members"] = {member: value for member, value in described["members"].items() if member in kept}
    del found["radial_attn.masks.Selection"]["parameters"][1:]  # the docs pass only the layout
    return found


if __name__ == "__main__":
    surface.save(sys.argv[1], signatures())

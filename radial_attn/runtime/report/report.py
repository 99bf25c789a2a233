"""`Report`: what ran."""

from dataclasses import asdict, dataclass, field
from typing import Any

from radial_attn.grid import TokenGrid
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.runtime.report.choices import Choices
from radial_attn.runtime.report.layer_errors import LayerErrors
from radial_attn.runtime.report.recall_map import RecallMap
from radial_attn.runtime.report.tolerance_check import ToleranceCheck
from radial_attn.runtime.report.verdict import judge
from radial_attn.runtime.settings import Settings

REPORT_VERSION = 1


@dataclass(frozen=True)
class Report:
    """The self-attention of the latest run. A call is one layer in one forward of a transformer.

    Attributes:
        model: The name of the preset, or of the user's family.
        settings: Those in force, with the preset's values filled in.
        backend: What ran the latest sparse call; None if there was none.
        dense_backend: What ran the dense calls: a backend's name, or `"stock"`. None if there were none.
        grid: The tokens of the latest forward.
        density: The share of blocks that its layout keeps; where calls differ, as under `min_recall`, their mean.
        steps: Denoising steps that were run, as far as they are known.
        sparse_steps: Those of them in which any call was sparse.
        bypassed_calls: Calls that another tool took away from the patch. They are in neither of the other counts.
        dense_flops: What all the calls would have cost with dense attention.
        saved_flops: The part of that which was skipped.
        notes: Why attention ran dense where sparse might be expected, and other warnings.
        recall: What `measure` or `min_recall` found in the sparse calls.
        error: Their error against dense attention. It covers every sparse call under a tolerance or `measure`, and
            a few of them otherwise.
        attention_seconds: The time that all the calls took. None if any was compiled, or left to another tool.
        run_seconds: With that, the time from the start of the first call to the end of the last.
        check: Under a tolerance, the calls' errors as multiples of it, how often the ceiling on the density bound,
            and how many heads `int8` left to 16 bits.
        choices: Under a tolerance, what each layer and head ran.
        why_unmeasured: If sparse calls ran and `error` is None, the reason and the way to get it.

    Example:
        >>> import radial_attn
        >>> print(radial_attn.Runtime("wan2.1-14b", quality="fast").report())
        Adaptive attention on wan2.1-14b: nothing has run
    """

    model: str
    settings: Settings
    backend: str | None = None
    dense_backend: str | None = None
    grid: TokenGrid | None = None
    density: float | None = None
    steps: int = 0
    sparse_steps: int = 0
    sparse_calls: int = 0
    dense_calls: int = 0
    bypassed_calls: int = 0
    dense_flops: int = 0
    saved_flops: int = 0
    notes: tuple[str, ...] = ()
    recall: RecallMap | None = None
    error: LayerErrors | None = None
    attention_seconds: float | None = field(default=None, compare=False)
    run_seconds: float | None = field(default=None, compare=False)
    check: ToleranceCheck | None = None
    choices: Choices | None = None
    why_unmeasured: str | None = None

    @property
    def method(self) -> str:
        """`"adaptive"`, `"radial"`, `"dense"`, `"layout"` for a `BlockLayout`, or the name or class of another mask."""
        pattern = self.settings.pattern
        if self.settings.always_dense:
            return "dense"
        if self.settings.is_radial:
            return "radial"
        if isinstance(pattern, BlockLayout):
            return "layout"
        return pattern if isinstance(pattern, str) else type(pattern).__name__

    @property
    def verdict(self) -> str:
        """A sentence on what the error means and what to do about it. It starts with the `outcome`."""
        return str(judge(self))

    @property
    def outcome(self) -> str:
        """The verdict in one word.

        A tolerance was `"held"` or `"missed"`. The error of another method was `"measured"`. It is `"dense"` if all or
        nearly all of the work was done, and `"unmeasured"` if the error is not known.
        """
        return judge(self).outcome

    @property
    def calls(self) -> int:
        """The number of sparse, dense and bypassed calls together."""
        return self.sparse_calls + self.dense_calls + self.bypassed_calls

    @property
    def saved_share(self) -> float:
        """The share of self-attention's FLOPs that was skipped, over dense and sparse calls together."""
        return self.saved_flops / self.dense_flops if self.dense_flops else 0.0

    @property
    def attention_share(self) -> float | None:
        """The share of `run_seconds` that went to self-attention."""
        return self.attention_seconds / self.run_seconds if self.attention_seconds and self.run_seconds else None

    def to_dict(self) -> dict[str, Any]:
        """The report in the types that JSON has, with a `version`."""
        parts = {name: getattr(self, name) for name in ("grid", "recall", "error", "check", "choices")}
        return {
            "version": REPORT_VERSION,
            **vars(self),
            **{name: None if part is None else asdict(part) for name, part in parts.items()},
            "settings": self.settings.to_dict(),
            "notes": list(self.notes),
            "saved_share": self.saved_share,
            "attention_share": self.attention_share,
            "why_unmeasured": self.why_unmeasured,
            "method": self.method,
            "outcome": self.outcome,
            "verdict": self.verdict,
        }

    def __str__(self) -> str:
        rows = []
        if self.grid is not None:
            others = self.grid.tokens - self.grid.video_tokens
            text = f" + {others:,} text or conditioning" if others else ""
            rows.append(("tokens", f"{self.grid.frames} frames x {self.grid.tokens_per_frame:,}{text}"))
        if self.sparse_calls:
            parts = f"{self.sparse_calls:,} calls on {self.backend}", f"density {self.density:.3f}"
            rows.append(("sparse", ", ".join([*parts, *self.settings.method_summary])))
        if (check := self.check) is not None and check.int8_calls:
            rest = "" if check.int8_calls == self.sparse_calls else ", and the warm-up in 16"
            mended = f"{check.mended_heads:,} of their {check.int8_heads:,} heads needed 16 bits to hold the tolerance"
            rows.append(("int8", f"{check.int8_calls:,} of those ran in 8 bits{rest}; {mended}"))
        if self.dense_calls:
            rows.append(("dense", f"{self.dense_calls:,} calls on {self.dense_backend} attention"))
        if self.bypassed_calls:
            rows.append(("bypassed", f"{self.bypassed_calls:,} calls"))
        if self.steps:
            rows.append(("steps", f"{self.sparse_steps} of {self.steps} sparse"))
        if self.calls:
            rows.append(("saved", f"{self.saved_share:.0%} of self-attention's FLOPs"))
        if self.attention_share is not None:
            seconds = f"{self.attention_seconds:.1f} s of {self.run_seconds:.1f} s"
            rows.append(("time", f"{seconds} in self-attention ({self.attention_share:.0%})"))
        if self.choices is not None:
            rows.append(("heads", self.choices.summary()))
        if self.error is not None:
            is_partial = (self.error.calls or self.sparse_calls) < self.sparse_calls
            part = f"; measured in {self.error.calls:,} of the calls" if is_partial else ""
            rows.append(("error", self.error.summary() + part))
            rows += [("", line) for line in str(self.error).splitlines() if self.settings.measure]
        if self.recall is not None:
            rows.append(("recall", self.recall.summary()))
            rows += [("", line) for line in str(self.recall).splitlines() if self.settings.measure]
        if self.calls:
            rows.append(("verdict", self.verdict))
        rows += [("note", note) for note in self.notes]
        return "\n".join([self._heading(), *(f"  {name:<9}{text}" for name, text in rows)])

    def _heading(self) -> str:
        is_ours = self.method in ("adaptive", "radial", "dense")
        method = f"{self.method.capitalize()} attention" if is_ours else f"Sparse attention ({self.method})"
        summary = f"{self.sparse_calls:,} of {self.calls:,} calls ran sparse" if self.calls else "nothing has run"
        if self.sparse_calls and self.outcome == "dense":
            summary = f"{self.sparse_calls:,} of {self.calls:,} calls could run sparse, and kept nearly every block"
        return f"{method} on {self.model}: {summary}"

"""The radial rule as a `Mask`: one layout for all heads, or under `min_recall` a choice of layouts for each head."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from radial_attn.backends import check_backend
from radial_attn.backends.base import Feature
from radial_attn.grid import TokenGrid
from radial_attn.masks.base import Mask, MaskSettings, Selector
from radial_attn.masks.fixed import FixedSelector
from radial_attn.masks.radial.budget import BudgetSelector
from radial_attn.masks.radial.calibration import Calibration
from radial_attn.masks.radial.ladder import radial_ladder
from radial_attn.masks.radial.rule import PATTERNS, radial_layout, resolve_pattern
from radial_attn.masks.support import EVERY_USE, Support, Use

_SUPPORT_OF_SETTINGS = (
    Support("min_recall", frozenset({Use.ULYSSES})),
    Support("calibration", frozenset()),  # a rank does not know which of the file's heads it has
)


@dataclass(frozen=True)
class RadialMask(Mask):
    """With a `calibration`, `min_recall` follows that in place of measuring."""

    calibration: Calibration | None = None
    takes = ("density", "decay_factor", "min_recall")
    supports = EVERY_USE

    def support(self, settings: MaskSettings, selector: Selector | None) -> list[Support]:
        own = [support for support in _SUPPORT_OF_SETTINGS if getattr(settings, support.subject)]
        return own + super().support(settings, selector)

    def check(self, settings: MaskSettings) -> None:
        if settings.min_recall is not None:
            check_backend(settings.backend, Feature.HEAD_CHOICE)

    def loaded(self, settings: MaskSettings) -> Mask:
        return self if settings.calibration is None else RadialMask(Calibration.load(settings.calibration))

    def check_model(
        self, heads: Mapping[str, int], sparse_layers: Iterable[str], may_be_absent: Callable[[str], bool]
    ) -> None:
        if self.calibration is not None:
            self.calibration.check_model(heads, sparse_layers, may_be_absent)

    def prepare(self, grid: TokenGrid, settings: MaskSettings) -> Selector:
        pattern = resolve_pattern(settings.pattern or "wan", settings.decay_factor)
        sizes, block = (grid.frames, grid.tokens_per_frame, grid.text_tokens), settings.block_size
        if settings.min_recall is None:
            ends: dict[str, Any] = {"text_first": grid.text_first, "leading_tokens": grid.leading_tokens}
            rule = {"density": settings.density, "query_frames": grid.query_frames, **ends}
            return FixedSelector(radial_layout(*sizes, pattern, None, block, **rule))
        if self.calibration is not None:
            self.calibration.check_size(grid, block)
        patterns = pattern if self.calibration is None else self.calibration.patterns
        ladder = radial_ladder(*sizes, patterns, block, grid.text_first, grid.leading_tokens)
        return BudgetSelector(ladder, settings.min_recall, self.calibration)


MASKS = dict.fromkeys(PATTERNS, RadialMask())

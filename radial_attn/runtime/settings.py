"""`Settings`: the keywords of `apply`, checked with no model at hand."""

import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from radial_attn.backends import BACKENDS, check_backend
from radial_attn.backends.base import Feature
from radial_attn.errors import InputError, check_tolerance, positive_number, share, true_or_false, whole_number
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.masks import RADIAL, find_mask
from radial_attn.masks.adaptive.levels import DEFAULT_QUALITY, LEVELS, WARMUP_SHARE, WARMUP_TOLERANCE, check_quality
from radial_attn.masks.base import Mask, Selector
from radial_attn.masks.radial.mask import RadialMask
from radial_attn.masks.radial.rule import RadialPattern, check_block_size, check_density, resolve_pattern
from radial_attn.masks.support import OF_SETTINGS, Use, why_unsupported
from radial_attn.masks.trained import TrainedMask

_WIDTHS = ("density", "decay_factor", "min_recall")  # each of them sets how many blocks a mask keeps
_RADIAL_ONLY = ("decay_factor", "min_recall", "calibration", "far_field")


@dataclass(frozen=True)
class Settings:
    """What `apply` was asked for; its docstring explains each field. None stands for the preset's value."""

    dense_steps: int | float | None = None
    dense_last_steps: int | float | None = None
    dense_layers: int | None = None
    decay_factor: float | None = None
    pattern: str | RadialPattern | BlockLayout | Mask | None = None
    block_size: int = 128
    backend: str = "auto"
    compile: bool = False
    density: float | None = None
    far_field: bool = False
    measure: bool = False
    min_recall: float | None = None
    calibration: str | os.PathLike[str] | None = None
    warmup_density: float | None = None
    quality: str | None = None
    quantize_dense: bool = False
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.quality is not None or self.tolerance is not None:
            self._take_level()
        checked: dict[str, Any] = {"block_size": check_block_size(self.block_size)}
        for name in ("dense_steps", "dense_last_steps"):
            if getattr(self, name) is not None:
                checked[name] = _count_or_fraction(name, getattr(self, name))
        if self.dense_layers is not None:
            checked["dense_layers"] = whole_number("dense_layers", self.dense_layers, minimum=0)
        if self.decay_factor is not None:
            checked["decay_factor"] = positive_number("decay_factor", self.decay_factor)
        if self.density is not None:
            checked["density"] = check_density(self.density, self.decay_factor)
        for name in (*_WIDTHS, "tolerance") if self.pattern is not None else ():
            if name not in self.mask.takes and getattr(self, name) is not None:
                raise InputError(f"{name} does not apply to the pattern {self.pattern!r}; leave it out")
        check_backend(self.backend)
        for name in ("compile", "far_field", "measure", "quantize_dense"):
            true_or_false(name, getattr(self, name))
        if self.quantize_dense and (self.backend == "auto" or BACKENDS[self.backend].exact):
            raise InputError(
                f"quantize_dense runs dense calls on an 8-bit backend, and {self.backend!r} is not one; "
                "name int8 or sage as the backend, or leave it out"
            )
        if self.far_field:
            check_backend(self.backend, Feature.FAR_FIELD)
        # Plain Python values, whatever was passed.
        vars(self).update(checked, **self._checked_budget(), **self._checked_warmup())
        self.mask.check(self)

    def _take_level(self) -> None:
        """Fill in the pattern and the warm-up that a quality or a tolerance stands for."""
        if self.quality is not None:
            check_quality(self.quality)
        if self.tolerance is not None:
            vars(self)["tolerance"] = check_tolerance(self.tolerance)
        if self.pattern is None and (radial := self._radial_only):
            chooser = "quality" if self.tolerance is None else "tolerance"
            raise InputError(
                f"{radial} belongs to the radial mask, and {chooser} chooses adaptive attention; leave out one of them"
            )
        level = {"pattern": "adaptive", "dense_steps": WARMUP_SHARE}
        vars(self).update({name: value for name, value in level.items() if getattr(self, name) is None})

    @property
    def _radial_only(self) -> str | None:
        """The name of the first setting that only the radial mask has, if one is given."""
        return next((name for name in _RADIAL_ONLY if getattr(self, name)), None)

    def _checked_warmup(self) -> dict[str, Any]:
        if self.warmup_density is None:
            return {}
        if "warmup_density" not in self.mask.takes and not self.leaves_method_open:
            raise InputError("warmup_density does not apply to this pattern; leave it out, or use pattern='adaptive'")
        if self.dense_steps == 0:
            raise InputError("warmup_density is the density of the first dense_steps, which are 0; give it some steps")
        return {"warmup_density": share("warmup_density", self.warmup_density, "the share of blocks to keep")}

    def _checked_budget(self) -> dict[str, Any]:
        if self.min_recall is None:
            if self.calibration is not None:
                raise InputError(
                    "a calibration holds the measurements for min_recall; give min_recall too, such as 0.9"
                )
            return {}
        if self.decay_factor is not None or self.density is not None:
            raise InputError("min_recall chooses each head's mask, so leave out decay_factor and density")
        if not isinstance(self.calibration, str | os.PathLike | None):
            raise InputError(f"calibration must be the path of a saved one, not {self.calibration!r}")
        return {
            "min_recall": share("min_recall", self.min_recall, "the share of attention's weight to keep"),
            "calibration": None if self.calibration is None else os.fspath(self.calibration),
        }

    @property
    def leaves_method_open(self) -> bool:
        """Whether nothing here names a method or asks for what only a fixed mask has. It holds before `filled_from`."""
        if self.pattern is not None or self._radial_only or self.density is not None:
            return False
        is_able = self.backend == "auto" or Feature.ADAPTIVE in BACKENDS[self.backend].features
        return is_able and self.block_size == Settings.block_size

    def or_default_level(self) -> "Settings":
        """These settings with the default `quality`, if they leave the method open."""
        return replace(self, quality=DEFAULT_QUALITY) if self.leaves_method_open else self

    def filled_from(self, defaults: Mapping[str, Any]) -> "Settings":
        """These settings with each None replaced by a preset's or a level's. With no pattern, that is the radial mask.

        Another radial pattern brings its own decay factor.
        """
        if self.pattern == RADIAL:
            return replace(self, pattern=defaults["pattern"], quality=None).filled_from(defaults)
        defaults = {"dense_last_steps": 0, **defaults, "tolerance": self.level_tolerance}
        if isinstance(self.mask, TrainedMask):
            defaults = {"dense_steps": 0, "dense_last_steps": 0, "dense_layers": 0}
        filled: dict[str, Any] = {name: defaults.get(name) for name, value in vars(self).items() if value is None}
        if self.pattern is not None and self.pattern != defaults.get("pattern"):
            filled["decay_factor"] = resolve_pattern(self.pattern).decay_factor if self.is_radial else None
            filled["density"] = filled.get("density") if self.is_radial else self.mask.default_density
        if self.tolerance is not None or self.level_tolerance is not None:
            filled["density"] = None  # no ceiling
        widths = {name: getattr(self, name) for name in _WIDTHS}
        if any(value is not None for value in widths.values()):  # if one is given, the others get no default
            filled |= widths
        return replace(self, **filled)

    @property
    def level_tolerance(self) -> float | None:
        """The tolerance of `quality`, if there is one and the method follows tolerances."""
        return LEVELS[self.quality].tolerance if self.quality and "tolerance" in self.mask.takes else None

    def in_warmup(self) -> "Settings | None":
        """The settings in force in the first `dense_steps`, or None if those run dense."""
        tolerance = self.tolerance
        if tolerance is None and self.warmup_density is None:  # an old pickle's level may have only a density
            tolerance = self.level_tolerance
        is_dense = not tolerance or (self.quality is not None and LEVELS[self.quality].dense_warmup)
        is_dense = is_dense if self.warmup_density is None else self.warmup_density == 1
        if is_dense or not self.dense_steps or self.always_dense:
            return None
        tighter = None if tolerance is None else tolerance * WARMUP_TOLERANCE
        return replace(self, tolerance=tighter, density=self.warmup_density)

    @property
    def mask(self) -> Mask:
        return find_mask(self.pattern if self.pattern is not None else RADIAL)

    @property
    def is_radial(self) -> bool:
        return isinstance(self.mask, RadialMask)

    def why_unsupported(self, *uses: Use, selector: Selector | None = None) -> str | None:
        """The message for the first of these uses that the method or a setting lacks. None if they have them all."""
        shared = [support for support in OF_SETTINGS if getattr(self, support.subject)]
        return why_unsupported(uses, [*shared, *self.mask.support(self, selector)])

    def check_support(self, *uses: Use, selector: Selector | None = None) -> None:
        """Raise unless the method, the settings and a named backend support these uses."""
        if reason := self.why_unsupported(*uses, selector=selector):
            raise InputError(reason)
        if Use.RING in uses:  # the parts of a ring are merged by their log-sum-exp
            check_backend(self.backend, Feature.LSE)

    @property
    def method_summary(self) -> list[str]:
        """What a report says of the method, after the density."""
        parts = ["with the far field"] if self.far_field else []
        parts += ["adaptive"] if self.pattern == "adaptive" else []
        parts += [f"quality {self.quality}"] if self.quality else []
        return parts if self.tolerance in (None, self.level_tolerance) else [*parts, f"tolerance {self.tolerance:g}"]

    @property
    def always_dense(self) -> bool:
        """Whether a fraction of 1.0 asks for every step to be dense, however long the run."""
        first = self.dense_steps if self.warmup_density is None else 0
        return any(isinstance(steps, float) and steps == 1 for steps in (first, self.dense_last_steps))

    def sparse_steps(self, total: int) -> range:
        """The steps of a run of `total` that are sparse after the warm-up. Fractions round up to whole dense steps."""
        first = _whole_steps(self.dense_steps, total)
        return range(first, max(first, total - _whole_steps(self.dense_last_steps, total)))

    def warmup_steps(self, total: int) -> range:
        """The first steps, which run as `in_warmup` says."""
        return range(min(_whole_steps(self.dense_steps, total), total - _whole_steps(self.dense_last_steps, total)))

    def to_dict(self) -> dict[str, Any]:
        """The fields, in the types that JSON has. `quantize_dense` is there only if it is set."""
        pattern, record = self.pattern, dict(vars(self))
        if not self.quantize_dense:  # a batch's file names come from this record
            record.pop("quantize_dense", None)
        if self.tolerance is None:
            record.pop("tolerance", None)
        if isinstance(pattern, BlockLayout | Mask):
            return {**record, "pattern": repr(pattern)}
        return {**record, "pattern": asdict(pattern) if isinstance(pattern, RadialPattern) else pattern}


def _whole_steps(steps: int | float | None, total: int) -> int:
    return math.ceil(round(steps * total, 6)) if isinstance(steps, float) else steps or 0


def _count_or_fraction(name: str, value: Any) -> int | float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if isinstance(value, numbers.Integral) and int(value) >= 0:
            return int(value)
        if 0 <= float(value) <= 1:
            return float(value)
    raise InputError(
        f"{name} must be a whole number of steps, such as 12, or a fraction of the run from 0.0 to 1.0, not {value!r}"
    )

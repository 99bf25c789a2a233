"""The verdict of a report: what its measured error means, and what to do about it."""

import statistics
from typing import TYPE_CHECKING, NamedTuple

from radial_attn.backends import BACKENDS
from radial_attn.masks.adaptive.levels import DEFAULT_QUALITY, LEVELS
from radial_attn.masks.checks import ROUNDING, WITH_INT8_VALUES
from radial_attn.runtime.report.layer_errors import LayerErrors
from radial_attn.runtime.report.tolerance_check import CALL_LIMIT, RMS_LIMIT, ToleranceCheck

if TYPE_CHECKING:
    from radial_attn.runtime.report.report import Report

_NEARLY_DENSE = 0.9


class Verdict(NamedTuple):
    """`outcome` is one of the words that `Report.outcome` lists, and `reason` is the rest of the sentence."""

    outcome: str
    reason: str

    def __str__(self) -> str:
        return f"{self.outcome}: {self.reason}"


def judge(report: "Report") -> Verdict:
    if not report.calls:
        return Verdict("unmeasured", "nothing has run")
    if not report.sparse_calls:
        why = "; the notes say why" if report.notes and not report.settings.always_dense else ""
        return Verdict("dense", f"no call ran sparse, so the density is 1 and skipping added no error{why}")
    if report.check is not None:
        return _against_tolerance(report, report.check)
    if report.error is not None:
        return _against_levels(report, report.error)
    return Verdict("unmeasured", report.why_unmeasured or "this run had no measure=True, which gives the error")


def _against_tolerance(report: "Report", check: ToleranceCheck) -> Verdict:
    loosest, *tighter = check.tolerances
    tolerance = f"the tolerance of {loosest:g}" + (f" ({tighter[-1]:g} in the warm-up)" if tighter else "")
    ratios = (
        f"the rms error is {check.rms_ratio:.2f} times {tolerance}, and the worst call's is {check.worst_ratio:.2f} "
        f"times, in layer {check.worst_layer}"
    )
    ceiling, rounding = _ceiling(report, check), _rounding(check)
    if check.is_missed:
        causes = [f"{ceiling}, so raise it or leave it out"] if ceiling else []
        causes += [rounding] if rounding else []
        why = "; ".join(causes) or "pass a lower tolerance to leave a margin"
        return Verdict("missed", f"{ratios}, where {RMS_LIMIT} and {CALL_LIMIT} are allowed; {why}")
    bound = f"; {ceiling}" if ceiling else ""
    if check.not_finite_calls:
        lost = f"the output of {check.not_finite_calls:,} of {check.calls:,} calls is not finite, so check the model"
        return Verdict("unmeasured", lost + ("" if report.error is None else f"; elsewhere {ratios}") + bound)
    if (report.density or 0) < _NEARLY_DENSE:
        return Verdict("held", ratios + bound)
    if not loosest:
        why = "a tolerance of 0 asks for dense attention"
    elif check.unprobed_calls >= _NEARLY_DENSE * check.calls:
        why = "the calls are too short for a sparse choice to be faster"
    else:
        why = rounding or (
            f"they needed nearly every block to hold {tolerance}, as attention that is like noise does; "
            "a higher tolerance, or density as a ceiling, gives up accuracy for speed"
        )
    dense = 1.0 if report.choices is None else report.choices.shares["dense"]
    return Verdict("dense", f"nothing was gained, with {dense:.0%} of the heads dense, because {why}{bound}")


def _ceiling(report: "Report", check: ToleranceCheck) -> str | None:
    if not check.capped_calls:
        return None
    given = ((name, getattr(report.settings, name)) for name in ("density", "warmup_density"))
    names = " or ".join(f"{name}={value:g}" for name, value in given if value is not None)
    return f"the ceiling {names or 'on the density'} bound in {check.capped_calls:,} of {check.calls:,} calls"


def _rounding(check: ToleranceCheck) -> str | None:
    """The cause and its fix, if rounding alone takes up most of the tolerance of the worst call."""
    if check.backend in BACKENDS and not BACKENDS[check.backend].exact:
        name, error, fix = check.backend, WITH_INT8_VALUES.usual, "use backend='auto'"
    else:
        name, error = check.dtype, ROUNDING.get(check.dtype, 0.0)
        fix = "use float32" if name == "float16" else "use float16"
    if error * RMS_LIMIT <= check.worst_tolerance:
        return None
    return (
        f"{name}'s rounding alone, about {error:g}, leaves no room in a tolerance of {check.worst_tolerance:g}, so "
        f"raise the tolerance or {fix}"
    )


def _against_levels(report: "Report", error: LayerErrors) -> Verdict:
    rms = statistics.fmean(error.mean) if error.rms is None else error.rms
    measured = f"the {'mean' if error.rms is None else 'rms'} error of {rms:.3f} is"
    levels = sorted((level.tolerance, name) for name, level in LEVELS.items())
    for tolerance, name in levels:
        if rms <= tolerance:
            place = f"{measured} within the {tolerance:g} of quality={name!r}"
            return Verdict("measured", f"{place}; use that quality to have every call checked and held to it")
    tolerance, name = levels[-1]
    place = f"{measured} {rms / tolerance:.1f} times the {tolerance:g} of quality={name!r}, the loosest level"
    fix = f"keep more blocks, or use quality={DEFAULT_QUALITY!r} with no pattern or density"
    return Verdict("measured", f"{place}; to lower it, {fix}")

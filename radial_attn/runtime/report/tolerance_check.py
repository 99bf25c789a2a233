"""`ToleranceCheck`: the errors of a run's calls, each held against the tolerance that the call had."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from radial_attn.masks.checks import HeadChecks
from radial_attn.runtime.report.choices import ChoiceSums
from radial_attn.runtime.report.device_sums import DeviceSums
from radial_attn.runtime.report.layer_errors import ErrorSums, ErrorTotal

# The promise, in multiples of the tolerance: for the root mean square of the error over calls, and for any one call.
RMS_LIMIT, CALL_LIMIT = 1.1, 1.5
_LEAST_TOLERANCE = 1e-12  # stands for 0 in a division


@dataclass(frozen=True)
class ToleranceCheck:
    """What the calls that followed a tolerance measured of themselves. Each item of a batch is judged alone.

    Attributes:
        tolerances: Those that the calls had, from the loosest. The warm-up's is the tighter one.
        calls: The number of calls.
        rms_ratio: The root mean square over them of the error divided by the call's tolerance.
        worst_ratio: The highest such ratio.
        worst_layer: The layer of the call that had it.
        worst_tolerance: That call's tolerance.
        backend: That call's backend.
        dtype: The name of its dtype.
        capped_calls: The calls in which the ceiling on the density kept a head from the blocks that it needed.
        unprobed_calls: The calls that ran dense without measuring.
        not_finite_calls: The calls whose output was not finite. The ratios leave those outputs out.
        int8_calls: The calls that `int8` ran. The warm-up's are never among them.
        int8_heads: Their heads, over all items of a batch.
        mended_heads: Those of them that ran in 16 bits after all, because 8 would not hold the tolerance.
    """

    tolerances: list[float]
    calls: int
    rms_ratio: float
    worst_ratio: float
    worst_layer: str
    worst_tolerance: float
    backend: str
    dtype: str
    capped_calls: int = 0
    unprobed_calls: int = 0
    not_finite_calls: int = 0
    int8_calls: int = 0
    int8_heads: int = 0
    mended_heads: int = 0

    @property
    def is_missed(self) -> bool:
        """Whether the errors are above what a tolerance promises."""
        return self.rms_ratio > RMS_LIMIT or self.worst_ratio > CALL_LIMIT


class Terms(NamedTuple):
    """What a call was asked to hold, and what it ran with."""

    tolerance: float
    backend: str
    dtype: torch.dtype


class CheckSums:
    """Adds up the `HeadChecks` of a run's calls on the device.

    Attributes:
        calls: Their number so far.
    """

    def __init__(self) -> None:
        self.calls, self.choices = 0, ChoiceSums()
        self._errors: defaultdict[Terms, ErrorSums] = defaultdict(ErrorSums)
        self._counts: DeviceSums[None] = DeviceSums()
        self._int8_calls = self._int8_heads = 0
        self._quantized_heads: DeviceSums[None] = DeviceSums()

    def add(self, calls: Sequence[tuple[str, Terms, HeadChecks]]) -> None:
        """Each call comes with its layer. Calls that are alike, as a forward's are, share their launches."""
        alike: defaultdict[tuple[Terms, torch.Size, torch.device], list[tuple[str, HeadChecks]]] = defaultdict(list)
        for layer, terms, checks in calls:
            alike[terms, checks.kind.shape, checks.kind.device].append((layer, checks))
        for (terms, shape, _), group in alike.items():
            layers = tuple(layer for layer, _ in group)
            fields = torch.stack([field for _, checks in group for field in checks]).view(len(group), -1, *shape)
            each, summed = HeadChecks(*fields.unbind(1)), HeadChecks(*fields.sum(3).unbind(1))
            is_unprobed = summed.squared_norm + summed.squared_error == 0
            self._errors[terms].add(layers, (summed.squared_error / summed.squared_norm).sqrt().where(~is_unprobed, 0))
            self._counts.add(None, torch.stack([summed.is_capped.any(1), is_unprobed.all(1)]).sum(1))
            self.choices.add(layers, each.density, each.kind)
            if terms.backend == "int8":
                self._int8_calls += len(group)
                self._int8_heads += each.is_quantized.numel()
                self._quantized_heads.add(None, each.is_quantized.count_nonzero())
        self.calls += len(calls)

    def read(self) -> tuple[ToleranceCheck | None, list[ErrorTotal]]:
        """The check, or None if there was no call, and the errors. This synchronises with the GPU."""
        totals = [(terms, total) for terms, sums in list(self._errors.items()) for total in sums.read()]
        if not totals:
            return None, []
        scaled = [(max(terms.tolerance, _LEAST_TOLERANCE), terms, total) for terms, total in totals]
        weight = sum(total.weight for _, total in totals)
        tolerance, terms, worst = max(scaled, key=lambda entry: entry[2].highest / entry[0])
        counts = [row for _, row in self._counts.read()]
        check = ToleranceCheck(
            tolerances=sorted({terms.tolerance for terms, _ in totals}, reverse=True),
            calls=self.calls,
            rms_ratio=math.sqrt(sum(total.squares / own**2 for own, _, total in scaled) / weight) if weight else 0.0,
            worst_ratio=worst.highest / tolerance,
            worst_layer=worst.layer,
            worst_tolerance=terms.tolerance,
            backend=terms.backend,
            dtype=str(terms.dtype).removeprefix("torch."),
            capped_calls=sum(capped for capped, _ in counts),
            unprobed_calls=sum(unprobed for _, unprobed in counts),
            not_finite_calls=sum(total.not_finite for _, total in totals),
            int8_calls=self._int8_calls,
            int8_heads=self._int8_heads,
            mended_heads=self._int8_heads - sum(heads for _, heads in self._quantized_heads.read()),
        )
        return check, [total for _, total in totals]

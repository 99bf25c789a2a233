"""`PipelineRuntime`: a `Runtime` with what the patches of one pipeline's transformers share."""

import weakref
from collections.abc import Mapping
from typing import Any

from radial_attn.errors import InputError
from radial_attn.families.preset import CAUTIOUS
from radial_attn.masks.radial.calibration import Calibration
from radial_attn.runtime.runtime import Runtime
from radial_attn.runtime.settings import Settings


class PipelineRuntime(Runtime):
    """Made by one call of `apply`.

    Attributes:
        patches: Those that use it. They are held weakly, so that a kept handle does not keep the weights.
        heads: By layer, the model's number of heads.
    """

    def __init__(self, model: str, given: Settings, defaults: Mapping[str, Any] = CAUTIOUS) -> None:
        self._set_up_from(model, given, defaults)

    def _set_up(self, model: str, settings: Settings, calibration: Calibration | None = None) -> None:
        super()._set_up(model, settings, calibration)
        self.patches: weakref.WeakSet[Any] = weakref.WeakSet()
        self.heads: dict[str, int] = {}

    def measured_calibration(self) -> Calibration:
        calibration = super().measured_calibration()
        if any(table.shape[1] != self.heads.get(name) for name, table in calibration.recall.items()):
            raise InputError("this rank measured only its share of the heads; calibrate in one process")
        return calibration

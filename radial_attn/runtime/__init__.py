"""Settings, the schedule, each call's route, and the report. It needs torch alone.

The *host* is the library or program that runs the model, such as diffusers or ComfyUI.
"""

from radial_attn.runtime.report.choices import Choices
from radial_attn.runtime.report.layer_errors import LayerErrors
from radial_attn.runtime.report.recall_map import RecallMap
from radial_attn.runtime.report.report import Report
from radial_attn.runtime.report.tolerance_check import ToleranceCheck
from radial_attn.runtime.runtime import Runtime
from radial_attn.runtime.settings import Settings

__all__ = ["Choices", "LayerErrors", "RecallMap", "Report", "Runtime", "Settings", "ToleranceCheck"]

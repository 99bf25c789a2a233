"""From what each attention call measured to the report of a run."""

from radial_attn.runtime.report.report import Report

__all__ = ["Report"]

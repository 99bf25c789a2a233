"""`Run`: the denoising step and the running report, which the transformers of one pipeline share."""

import warnings
from dataclasses import replace

from radial_attn.adapters.plan import Plan
from radial_attn.adapters.report import Report
from radial_attn.adapters.settings import Settings
from radial_attn.layout import BlockLayout


class Run:
    def __init__(self, model: str, settings: Settings) -> None:
        self.settings = settings
        self.report = Report(model, settings)
        self.layout: BlockLayout | None = None
        self.step: int | None = None
        self.total = 0
        self.driver: object = None  # the progress bar that sets the step, while a pipeline runs
        self._sparse_by_step: dict[int, bool] = {}

    def begin(self, total: int, driver: object = None) -> None:
        self.report = Report(self.report.model, self.settings)
        self.step, self.total, self.driver, self._sparse_by_step = 0, total, driver, {}

    def end(self) -> None:
        self.step = self.driver = None

    def step_is_dense(self) -> bool:
        settings = self.settings
        if settings.always_dense:
            return True
        if self.step is None:
            if settings.dense_steps or settings.dense_last_steps:
                self.warn(
                    "the denoising step is unknown, so no step is kept dense; apply the patch to the pipeline that "
                    "runs, call handle.set_step(i, total) in your own loop, or pass dense_steps=0"
                )
            return False
        sparse = settings.sparse_steps(self.total)
        if not sparse:
            self.warn(f"dense_steps and dense_last_steps cover all {self.total} steps; lower them to gain any speed")
        return self.step not in sparse

    def warn(self, note: str) -> None:
        """Put a note in the report and raise it as a warning, once in a run."""
        if note not in self.report.notes:
            self.report = replace(self.report, notes=(*self.report.notes, note))
            warnings.warn(f"radial_attn: {note}", stacklevel=2)

    def count(self, plan: Plan, sparse: int, dense: list[str], bypassed: int, call_flops: int) -> None:
        """Add one forward: its sparse calls, the backend of each dense call, and one call's dense cost."""
        if self.step is not None:
            self._sparse_by_step[self.step] = self._sparse_by_step.get(self.step, False) or sparse > 0
        report = self.report
        self.report = replace(
            report,
            backend=plan.backend.name if sparse else report.backend,
            dense_backend=dense[-1] if dense else report.dense_backend,
            grid=plan.grid,
            density=plan.layout.density,
            steps=len(self._sparse_by_step),
            sparse_steps=sum(self._sparse_by_step.values()),
            sparse_calls=report.sparse_calls + sparse,
            dense_calls=report.dense_calls + len(dense),
            bypassed_calls=report.bypassed_calls + bypassed,
            dense_flops=report.dense_flops + (sparse + len(dense) + bypassed) * call_flops,
            saved_flops=report.saved_flops + round(sparse * call_flops * (1 - plan.layout.density)),
        )

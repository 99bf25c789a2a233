"""Timing the stages of generating a video."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Seconds:
    """The stages of a video, in order. All but `compiling` add up to the whole.

    Attributes:
        loading: Checks, downloads, weights and LoRAs. In a batch, all of this counts towards the first video.
        encoding: The prompt, and any picture or video that it starts from.
        first_step: The first denoising step, in which kernels are built and offloaded weights first move.
        later_steps: The rest of the denoising.
        compiling: The part of those two that `torch.compile` took.
        decoding: The VAE, and turning its output into bytes. Frames that it finishes early are encoded meanwhile.
        writing: The wait for the file after the last frame is decoded.
    """

    loading: float = 0.0
    encoding: float = 0.0
    first_step: float = 0.0
    later_steps: float = 0.0
    compiling: float = 0.0
    decoding: float = 0.0
    writing: float = 0.0

    @property
    def denoising(self) -> float:
        return self.first_step + self.later_steps

    @property
    def total(self) -> float:
        return self.loading + self.encoding + self.denoising + self.decoding + self.writing

    def __str__(self) -> str:
        compiling = f", torch.compile {self.compiling:.1f} s" if self.compiling else ""
        rows = {
            "loading": f"{self.loading:6.1f} s",
            "encoding": f"{self.encoding:6.1f} s",
            "denoising": f"{self.denoising:6.1f} s  (the first step {self.first_step:.1f} s{compiling})",
            "decoding": f"{self.decoding:6.1f} s",
            "writing": f"{self.writing:6.1f} s",
        }
        return "\n".join(f"  {stage:<10}{text}" for stage, text in rows.items())


class Stopwatch:
    """Times a pipeline's call by its transformers' forwards, since not every pipeline has a callback for its steps."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize
        self._steps: list[float] = []  # when each began
        self._timestep: Tensor | None = None
        self._started = self._last_forward = time.perf_counter()
        self._compiled = _seconds_compiling()

    @contextmanager
    def watching(self, transformers: Iterable[nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks:
            for model in transformers:
                hooks.enter_context(model.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True))
                hooks.enter_context(model.register_forward_hook(self._after))
            yield

    def read(self) -> Seconds:
        """The stages from encoding to decoding, which ends now."""
        first, second, *_ = *self._steps, self._last_forward
        return Seconds(
            encoding=first - self._started,
            first_step=second - first,
            later_steps=self._last_forward - second,
            compiling=_seconds_compiling() - self._compiled,
            decoding=self._now() - self._last_forward,
        )

    def _before(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        timestep = kwargs["timestep"].unique()  # guidance repeats a timestep, in several calls or in a batch
        if self._timestep is None or not torch.equal(timestep, self._timestep):
            self._steps.append(self._now())
        self._timestep = timestep

    def _after(self, *_: Any) -> None:
        self._last_forward = self._now()

    def _now(self) -> float:
        self._synchronize()
        return time.perf_counter()


def _seconds_compiling() -> float:
    from torch._dynamo.utils import calculate_time_spent

    return calculate_time_spent()["total_wall_time"]

"""What the far field, measuring and a recall budget add to the time of an attention call, or of a whole forward."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from radial_attn.adapters.diffusers.api import apply
from radial_attn.backends import choose_backend
from radial_attn.backends.base import Problem
from radial_attn.backends.machine import default_device, default_dtype
from radial_attn.benchmark.attention import SHAPES
from radial_attn.benchmark.denoising import random_inputs, random_transformer
from radial_attn.benchmark.timing import interleaved_medians
from radial_attn.errors import InputError
from radial_attn.families import named_preset
from radial_attn.layout.block_layout import BlockLayout
from radial_attn.masks.radial.ladder import radial_ladder
from radial_attn.masks.radial.rule import PATTERNS, radial_layout
from radial_attn.ops.attention import refined_attention, sparse_attention
from radial_attn.ops.dense_sample import DenseSample
from radial_attn.ops.recall import sampled_recall, sparsest_meeting

_QUEUED_ON_GPU = 4


def time_quality_settings(shape: str, backend: str = "auto", seconds: float = 5.0) -> dict[str, float]:
    """The milliseconds of one call on this machine: plain, and with each quality setting.

    Under the budget every head is held to the rung nearest the preset's density, so its time shows the cost of
    measuring and choosing, and not the effect of another mask.

    Args:
        shape: The name of one of `radial-attn bench`'s shapes.
        backend: As for `sparse_attention`.
        seconds: How long each setting runs.

    Raises:
        InputError: The shape is unknown.

    Example:
        >>> time_quality_settings("wan")  # doctest: +SKIP
    """
    if shape not in SHAPES:
        raise InputError(f"unknown shape {shape!r}; choose from {', '.join(SHAPES)}")
    size, device = SHAPES[shape], default_device()
    layout = radial_layout(size.frames, size.tokens_per_frame, size.text_tokens, size.pattern)
    scale = size.head_dim**-0.5
    ladder = radial_ladder(size.frames, size.tokens_per_frame, size.text_tokens, PATTERNS[size.pattern], 128)
    q, k, v = torch.randn(3, 1, layout.tokens, size.heads, size.head_dim, device=device, dtype=default_dtype(device))
    chosen = choose_backend(backend, Problem.of(q, layout))
    rung = int((torch.tensor(ladder.densities) - layout.density).abs().argmin())

    def plain(far_field: bool = False) -> Tensor:
        return sparse_attention(q, k, v, layout, backend=chosen.name, far_field=far_field)

    def probe(masks: BlockLayout) -> Tensor:
        return sampled_recall(q, k, masks, (0, layout.tokens), None, scale, chosen.gpu_kernels)

    def measure() -> None:
        probe(layout)
        DenseSample.of(q, k, v, (0, layout.tokens), None, scale, chosen.gpu_kernels).error(plain())

    def budget(far_field: bool) -> None:
        choice = sparsest_meeting(probe(ladder.layout), 0.9).fill_(rung)
        refined_attention(q, k, v, ladder.layout, None, scale, chosen.name, far_field, choice)

    calls: dict[str, Callable[[], object]] = {
        "plain": plain,
        "far field": partial(plain, True),
        "measure": measure,
        "budget": partial(budget, False),
        "both": partial(budget, True),
    }
    return _queued_medians(calls, device, seconds)


@torch.no_grad()
def time_quality_settings_in_model(preset: str, backend: str = "auto", seconds: float = 5.0) -> dict[str, float]:
    """The milliseconds of a sparse forward of a preset's full-size transformer, with random weights.

    Raises:
        InputError: The preset is unknown.

    Example:
        >>> time_quality_settings_in_model("wan2.1-1.3b")  # doctest: +SKIP
    """
    found, device = named_preset(preset), default_device()

    def forward(**quality: Any) -> Callable[[], object]:
        model = random_transformer(found, device, default_dtype(device))
        apply(model, preset=preset, backend=backend, dense_steps=0, **quality)
        return partial(model, **random_inputs(found, model.config, device, default_dtype(device)))

    calls = {"plain": forward(), "far field": forward(far_field=True), "measure": forward(measure=True)}
    return _queued_medians(calls, device, seconds)


def _queued_medians(
    calls: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, float]:
    """A sample is several calls in a row, so that the host runs ahead of the GPU, as it does in a pipeline."""
    queued = _QUEUED_ON_GPU if device.type == "cuda" else 1

    def repeat(call: Callable[[], object]) -> None:
        for _ in range(queued):
            call()

    for call in calls.values():
        call()
    times = interleaved_medians({name: partial(repeat, call) for name, call in calls.items()}, device, seconds)
    return {name: ms / queued for name, ms in times.items()}

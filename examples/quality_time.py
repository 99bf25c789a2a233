"""Time what summaries (`far_field`), `measure` and `min_recall` add to a call: python examples/quality_time.py [SHAPE]

The shapes are those of `radial-attn bench`. In the `budget` row (`min_recall`), every head is forced to the mask that
is nearest the preset's density, so the row shows only the cost of measuring recall and choosing a mask. If no shape is
given, a GPU also times a whole forward pass of Wan 2.1 1.3B. This benchmark uses the package's internals.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from radial_attn import BlockLayout, apply, radial_layout, sparse_attention
from radial_attn.backends import Problem, choose_backend
from radial_attn.backends.machine import default_device, default_dtype
from radial_attn.benchmark.attention import SHAPES, Shape
from radial_attn.benchmark.denoising import random_inputs, random_transformer
from radial_attn.benchmark.timing import interleaved_medians
from radial_attn.families import PRESETS, Preset
from radial_attn.masks.radial.ladder import radial_ladder
from radial_attn.masks.radial.rule import PATTERNS
from radial_attn.ops.attention import refined_attention
from radial_attn.ops.dense_sample import DenseSample
from radial_attn.ops.recall import sampled_recall, sparsest_meeting

Calls = dict[str, Callable[[], object]]
DEVICE = default_device()
DTYPE = default_dtype(DEVICE)


def attention_calls(shape: Shape, backend: str) -> Calls:
    """One attention call on random tensors: plain, and with each setting."""
    counts, scale = (shape.frames, shape.tokens_per_frame, shape.text_tokens), shape.head_dim**-0.5
    layout, ladder = radial_layout(*counts, shape.pattern), radial_ladder(*counts, PATTERNS[shape.pattern], 128)
    q, k, v = torch.randn(3, 1, layout.tokens, shape.heads, shape.head_dim, device=DEVICE, dtype=DTYPE)
    chosen = choose_backend(backend, Problem.of(q, layout))
    nearest = int((torch.tensor(ladder.densities) - layout.density).abs().argmin())
    plain = partial(sparse_attention, q, k, v, layout, backend=chosen.name)

    def recall(masks: BlockLayout) -> torch.Tensor:
        return sampled_recall(q, k, masks, (0, layout.tokens), None, scale, chosen.gpu_kernels)

    def measure() -> None:
        recall(layout)
        DenseSample.of(q, k, v, (0, layout.tokens), None, scale, chosen.gpu_kernels).error(plain())

    def budget(far_field: bool) -> None:
        choice = sparsest_meeting(recall(ladder.layout), 0.9).fill_(nearest)
        refined_attention(q, k, v, ladder.layout, None, scale, chosen.name, far_field, choice)

    return {
        "plain": plain,
        "far field": partial(plain, far_field=True),
        "measure": measure,
        "budget": partial(budget, far_field=False),
        "both": partial(budget, far_field=True),
    }


def forward_calls(preset: Preset, backend: str) -> Calls:
    """A sparse forward pass of the preset's transformer, with random weights: plain, and with each setting."""

    def forward(**settings: Any) -> Callable[[], object]:
        model = random_transformer(preset, DEVICE, DTYPE)
        apply(model, preset=preset.name, pattern="radial", backend=backend, dense_steps=0, **settings)
        return partial(model, **random_inputs(preset, model.config, DEVICE, DTYPE))

    return {"plain": forward(), "far field": forward(far_field=True), "measure": forward(measure=True)}


@torch.no_grad()
def milliseconds(calls: Calls, seconds: float) -> dict[str, float]:
    """Each sample queues several calls, so that the CPU runs ahead of the GPU as it does in a pipeline."""
    queued = 4 if DEVICE.type == "cuda" else 1

    def repeat(call: Callable[[], object]) -> None:
        for _ in range(queued):
            call()

    for call in calls.values():
        call()  # compiles kernels and builds plans
    times = interleaved_medians({name: partial(repeat, call) for name, call in calls.items()}, DEVICE, seconds)
    return {name: ms / queued for name, ms in times.items()}


def show(title: str, calls: Calls, seconds: float) -> None:
    times = milliseconds(calls, seconds)
    print(title)
    for name, ms in times.items():
        print(f"  {name:<10}{ms:9.2f} ms {ms / times['plain'] - 1:+7.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seconds", type=float, default=5.0, help="How long each row runs.")
    given, on_gpu = parser.parse_args(), DEVICE.type == "cuda"
    if unknown := set(given.shapes) - SHAPES.keys():
        parser.error(f"unknown shape {min(unknown)!r}; choose from {', '.join(SHAPES)}")
    for name in given.shapes or (["hunyuan", "wan", "wan-480p"] if on_gpu else ["small"]):
        show(name, attention_calls(SHAPES[name], given.backend), given.seconds)
    if on_gpu and not given.shapes:
        calls = forward_calls(PRESETS["wan2.1-1.3b"], given.backend)
        show("A sparse forward of wan2.1-1.3b, with random weights", calls, given.seconds)

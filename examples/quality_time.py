"""What the quality settings add to one attention call: python examples/quality_time.py [SHAPE ...]

The shapes are those of `radial-attn bench`. For the budget, every head is held to the rung nearest the preset's
density, so its row shows the cost of measuring and choosing, and not the effect of another mask. With no shape
named, a GPU also times a whole forward of Wan 2.1 1.3B, where the settings weigh most.
"""

import argparse
from functools import partial

import torch

from radial_attn import apply, sparse_attention
from radial_attn.adapters.presets import PRESETS, Preset
from radial_attn.attention import refined_attention
from radial_attn.backends import Problem, choose_backend
from radial_attn.backends.machine import default_dtype
from radial_attn.benchmark.attention import SHAPES, Shape
from radial_attn.benchmark.denoising import random_inputs, random_transformer
from radial_attn.benchmark.system import default_device
from radial_attn.benchmark.timing import interleaved_medians
from radial_attn.ladder import radial_ladder
from radial_attn.mask import PATTERNS
from radial_attn.recall import sampled_recall, sparsest_meeting


def report(shape: Shape, device: torch.device, backend_name: str, seconds: float) -> None:
    layout, scale = shape.layout(), shape.head_dim**-0.5
    ladder = radial_ladder(shape.frames, shape.tokens_per_frame, shape.text_tokens, PATTERNS[shape.pattern], 128)
    q, k, v = torch.randn(3, 1, layout.tokens, shape.heads, shape.head_dim, device=device, dtype=default_dtype(device))
    backend = choose_backend(backend_name, Problem.of(q, layout)).name
    rung = int((torch.tensor(ladder.densities) - layout.density).abs().argmin())
    plain = partial(sparse_attention, q, k, v, layout, backend=backend)
    probe = partial(sampled_recall, q, k, among=(0, layout.tokens), kv_lengths=None, scale=scale, backend=backend)

    def budget(far_field: bool) -> None:
        choice = sparsest_meeting(probe(ladder.layout), 0.9).fill_(rung)
        refined_attention(q, k, v, ladder.layout, None, scale, backend, far_field, choice)

    calls = {
        "plain": plain,
        "far field": partial(plain, far_field=True),
        "measure": lambda: (probe(layout), plain()),
        "budget": partial(budget, False),
        "both": partial(budget, True),
    }
    print(f"{shape} on {backend}; density {layout.density:.3f}, and {ladder.densities[rung]:.3f} for the budget")
    compare(calls, device, seconds)


@torch.no_grad()
def report_forward(preset: Preset, device: torch.device, backend: str, seconds: float) -> None:
    def forward(**quality: bool) -> partial:
        model = random_transformer(preset, device, default_dtype(device))
        handle = apply(model, **{**vars(preset.settings), "backend": backend, **quality})
        handle.set_step(preset.settings.sparse_steps(preset.steps)[0], preset.steps)
        return partial(model, **random_inputs(preset, model.config, device, default_dtype(device)))

    print(f"{preset.name} at {preset.height}x{preset.width}x{preset.frames}: a sparse forward, with random weights")
    calls = {"plain": forward(), "far field": forward(far_field=True), "measure": forward(measure=True)}
    compare(calls, device, seconds)


def compare(calls: dict, device: torch.device, seconds: float) -> None:
    """A sample is several calls in a row, so that the host runs ahead of the GPU, as it does in a pipeline."""
    queued = 4 if device.type == "cuda" else 1

    def repeat(call: partial) -> None:
        for _ in range(queued):
            call()

    for call in calls.values():
        call()
    times = interleaved_medians({name: partial(repeat, call) for name, call in calls.items()}, device, seconds)
    for name, ms in times.items():
        print(f"  {name:<10}{ms / queued:9.2f} ms {ms / times['plain'] - 1:+7.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seconds", type=float, default=5.0, help="for each row")
    given, device = parser.parse_args(), default_device()
    if unknown := set(given.shapes) - set(SHAPES):
        parser.error(f"unknown shape {unknown.pop()!r}; choose from {', '.join(SHAPES)}")
    for name in given.shapes or (["hunyuan", "wan", "wan-480p"] if device.type == "cuda" else ["small"]):
        report(SHAPES[name], device, given.backend, given.seconds)
    if device.type == "cuda" and not given.shapes:
        report_forward(PRESETS["wan2.1-1.3b"], device, given.backend, given.seconds)

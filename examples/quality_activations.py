"""Error against time for the far field and a recall budget: python examples/quality_activations.py VIDEO...

Q, K and V come from facebook/dinov2-small, and are attended across all the frames. It is an image model with no sense
of time, so this is no evidence about a video model. Errors are relative L2 against dense attention in float32.
"""

import argparse
import bisect
import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import imageio.v3 as iio
import numpy as np
from dino import PER_FRAME, activations
from torch import Tensor

from radial_attn import BlockLayout, radial_layout, sparse_attention
from radial_attn.attention import refined_attention
from radial_attn.backends import Problem, choose_backend
from radial_attn.benchmark.system import default_device
from radial_attn.benchmark.timing import time_call
from radial_attn.ladder import radial_ladder
from radial_attn.mask import PATTERNS
from radial_attn.recall import sampled_recall, sparsest_meeting

BUDGETS = (0.7, 0.9)


def measure(q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[str, float, float, float, float]]:
    """For each variant: its name, error, density and milliseconds, and the lowest head's recall over all queries."""
    tokens, scale = q.shape[1], q.shape[3] ** -0.5
    frames = tokens // PER_FRAME
    layout, ladder = radial_layout(frames, PER_FRAME), radial_ladder(frames, PER_FRAME, 0, PATTERNS["wan"], 128)
    backend = choose_backend("auto", Problem.of(q, layout)).name
    dense, dense_lse = sparse_attention(q.float(), k.float(), v.float(), BlockLayout.full(tokens), return_lse=True)

    def shared(layout: BlockLayout, far_field: bool = False) -> tuple[Tensor, Tensor, float]:
        return *sparse_attention(q, k, v, layout, return_lse=True, far_field=far_field), layout.density

    def budgeted(budget: float, far_field: bool) -> tuple[Tensor, Tensor, float]:
        choice = sparsest_meeting(sampled_recall(q, k, ladder.layout, (0, tokens), None, scale, backend), budget)
        result = refined_attention(q, k, v, ladder.layout, None, scale, backend, far_field, choice)
        return *result, statistics.fmean(ladder.densities[rung] for rung in choice.tolist())

    def scored(call: partial[tuple[Tensor, Tensor, float]]) -> tuple[float, float, float, float]:
        out, lse, density = call()
        recall = float("nan") if call.keywords.get("far_field") else float((lse - dense_lse).exp().mean(-1).min())
        return float((out - dense).norm() / dense.norm()), density, time_call(call, q.device), recall

    yield "plain", *scored(partial(shared, layout))
    yield "far field", *scored(partial(shared, layout, far_field=True))
    rungs = [BlockLayout.from_dense(mask, tokens) for mask in ladder.layout.to_dense()]
    for budget in BUDGETS:
        result = scored(partial(budgeted, budget, far_field=False))
        yield f"budget {budget}", *result
        yield f"both {budget}", *scored(partial(budgeted, budget, far_field=True))
        # One mask for all heads at the budget's mean density, interpolated between the rungs on either side.
        above = min(bisect.bisect(ladder.densities, result[1]), len(rungs) - 1)
        sides = zip(*(scored(partial(shared, rung)) for rung in rungs[above - 1 : above + 1]), strict=True)
        yield f"one mask {budget}", *(np.interp(result[1], ladder.densities[above - 1 : above + 1], y) for y in sides)


def main(videos: list[str]) -> None:
    device, rows = default_device(), defaultdict(list)
    print(f"{'':<14}{'error':>8}{'density':>8}{'ms':>8}{'recall':>8}")
    for video in videos:
        for layer, tensors in activations(iio.imiter(video), "facebook/dinov2-small", str(device)).items():
            print(f"{video}, layer {layer}")
            for name, *row in measure(*(t if t.is_cuda else t.float() for t in tensors)):
                rows[name].append(row)
                print(f"{name:<14}{row[0]:8.4f}{row[1]:8.3f}{row[2]:8.1f}{row[3]:8.3f}", flush=True)
    print("Means, with the lowest recall")
    for name, results in rows.items():
        error, density, ms, _ = np.mean(results, axis=0)
        print(f"{name:<14}{error:8.4f}{density:8.3f}{ms:8.1f}{np.min(results, axis=0)[3]:8.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+")
    main(parser.parse_args().videos)

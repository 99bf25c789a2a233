"""The hard heads, and the benchmarks that say whether a tolerance holds."""

import json
from pathlib import Path

import pytest
import torch

from radial_attn import TokenGrid, adaptive_attention, radial_layout, sparse_attention
from radial_attn.backends import Problem, choose_backend
from radial_attn.backends.machine import default_device, default_dtype
from radial_attn.benchmark.dense import dense_attention
from radial_attn.benchmark.tolerance import synthetic
from radial_attn.benchmark.tolerance.encoder import OneDensity, one_density_for
from radial_attn.benchmark.tolerance.hard_heads import KINDS, hard_heads


def test_a_head_follows_from_its_kind_and_seed_alone():
    mixed = hard_heads(list(KINDS), (2, 4, 4), seed=1)
    for head, kind in enumerate(KINDS):
        for among, alone, other in zip(mixed, *(hard_heads([kind], (2, 4, 4), seed) for seed in (1, 2)), strict=True):
            assert alone.isfinite().all() and torch.equal(among[:, :, [head]], alone) and not torch.equal(alone, other)


def test_one_density_is_interpolated_and_never_extrapolated():
    measured = [OneDensity(density, 0.004 / density, 2 + 50 * density) for density in (0.05, 0.1, 0.4)]
    found = one_density_for(0.02, measured)
    assert (found.density, found.ms) == pytest.approx((0.2, 12))
    assert one_density_for(0.1, measured) is None and one_density_for(0.005, measured) is None


def test_the_table_of_synthetic_heads(cli, monkeypatch):
    monkeypatch.setattr(synthetic, "KINDS", {kind: KINDS[kind] for kind in ("large mean", "retrieval")})
    result = cli("fidelity --synthetic --size 128x128x16 --tolerance 0.03 --seeds 1 --json f.json")
    assert result.status == 0, result.err
    scores = {score["heads"]: score for score in json.loads(Path("f.json").read_bytes())["scores"]}
    assert list(scores) == ["large mean", "retrieval", "mixed", "mixed evenly"]
    assert scores["retrieval"]["kinds"]["dense"] == 1 and scores["mixed"]["density"] < 1
    q, k, v = hard_heads(["large mean"], (8, 8, 8), 0, default_device(), default_dtype(default_device()))
    dense, grid, score = dense_attention(q, k, v).float(), TokenGrid(8, 64), scores["large mean"]
    backend = choose_backend("auto", Problem(q.device, q.dtype, 128)).name
    outs = (
        adaptive_attention(q, k, v, tolerance=0.03, grid=grid, backend=backend),
        sparse_attention(q, k, v, radial_layout(8, 64)),
    )
    errors = [float((out - dense).norm() / dense.norm()) for out in outs]
    assert [score["worst_error"], score["radial_error"]] == pytest.approx(errors, rel=1e-3, abs=1e-6)
    assert f"{errors[0] / 0.03:.2f}" in result.out and errors[0] > 1e-4

"""The calculated peak memory is that which was measured on GPUs, and that which a small model takes on this CPU."""

import itertools
import json
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from radial_attn.adapters.diffusers import chunked_layers, chunking
from radial_attn.benchmark.denoising import random_inputs, random_transformer
from radial_attn.benchmark.estimate.memory import GIB, MemoryModel
from radial_attn.benchmark.estimate.workload import Workload
from radial_attn.cli import main
from radial_attn.families import PRESETS
from radial_attn.runtime import Settings
from tests.benchmark.presets import tiny_preset


@pytest.mark.parametrize(
    ("name", "frames", "stock", "compiled"),  # GiB from docs/performance.md, with the radial mask
    [("wan2.1-14b", 69, 34.1, 30.8), ("hunyuan", 117, 35.9, 31.3)],
)
def test_it_lands_near_what_bench_measured(name, frames, stock, compiled):
    memory = MemoryModel(Workload.of(replace(PRESETS[name], height=768, frames=frames)), "model")
    assert memory.of(None).denoising == pytest.approx(stock, rel=0.01)
    assert memory.of(Settings(pattern="radial", compile=True)).denoising == pytest.approx(compiled, rel=0.03)


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(
    ("name", "shape"),
    [("wan2.1-14b", {"ffn_dim": 1024}), ("hunyuan", {"rope_axes_dim": (32, 112, 112), "mlp_ratio": 4})],
)
@torch.no_grad()
def test_the_activations_are_what_the_allocator_sees(name, shape, is_chunked, monkeypatch):
    monkeypatch.setattr(chunked_layers, "_FEWEST_TOKENS", 256)
    preset, cpu = tiny_preset(name), torch.device("cpu")
    config = {**preset.config, "num_attention_heads": 1, "attention_head_dim": 256, "num_layers": 2, **shape}
    preset = replace(preset, config=config, frames=29)
    model = random_transformer(preset, cpu, torch.float32)
    inputs = random_inputs(preset, model.config, cpu, torch.float32)
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with chunking.chunk_blocks(model) if is_chunked else nullcontext(), profile:
        model(**inputs)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    measured = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    memory = MemoryModel(Workload.of(preset), dtype=torch.float32)
    assert memory.activations(is_chunked).peak == pytest.approx(measured, rel=0.05)
    assert memory.transformer == sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize(("bits", "vae", "measured"), [(16, torch.float32, 43.8), (8, torch.bfloat16, 22.3)])
def test_it_lands_near_what_generate_measured(bits, vae, measured):
    """The GiB are from docs/performance.md. That run's text encoder had one layer, so it is left out here."""
    memory = MemoryModel(Workload.of(PRESETS["wan2.1-14b"]), "none", bits, vae).of(Settings(quality="balanced"))
    assert memory.peak - 5.68e9 * 2 / GIB == pytest.approx(measured, rel=0.02)


def test_each_offloading_keeps_less_and_the_stages_share_the_weights():
    work = Workload.of(PRESETS["wan2.2-a14b"])
    none, model, group, sequential = (MemoryModel(work, how, 8) for how in ("none", "model", "group", "sequential"))
    assert model.transformer == none.transformer > 10 * group.transformer > 10 * sequential.transformer
    for other in (model, group, sequential):
        other.activations = none.activations  # the same, and slow to trace
    whole, alone = none.of(None), model.of(None)
    assert whole.weights == pytest.approx(2 * alone.weights + (5.68e9 * 2 + 0.127e9 * 4) / GIB)
    assert whole.peak == whole.decoding == pytest.approx(whole.weights + 21)


def test_estimate_prints_it_and_saves_it(tmp_path, capsys):
    def run(flags):
        assert main(["estimate", "--no-gpu", *flags.split(), "--json", str(tmp_path / "a.json")]) == 0
        return json.loads((tmp_path / "a.json").read_text()), capsys.readouterr().out

    record, text = run("--model wan2.2-a14b --quality fast --offload group --weight-bits 8 --vae-dtype bfloat16")
    stock, fast = (row["memory_gib"] for row in record["results"])
    assert fast["activations"] < 0.85 * stock["activations"] and stock["attention"] == 0
    assert fast["attention"] == pytest.approx(0.92 * 3 * 75_600 * 5120 * 2 / GIB)
    assert fast["denoising"] < fast["decoding"] == fast["peak"] < 11
    assert f"{fast['peak']:.1f}\n" in text and record["memory"]["basis"] in text and "in tiles" in text
    record, text = run("--model mochi --quality fast")
    assert record["memory"] is record["results"][0]["memory_gib"] is None and "not for Mochi" in text
    assert main(["estimate", "--model", "hunyuan", "--weight-bits", "nan"]) == 1

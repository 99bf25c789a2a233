"""A scheduler by name, 8-bit linears, the step cache and the VAE's precision, and the account of the seconds."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from packaging.version import Version

import radial_attn
from radial_attn.errors import InputError
from radial_attn.generation.options import Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.job import make_job
from radial_attn.generation.run import stopwatch
from tests import tiny
from tests.generation.clips import SPARSE, distance, frames_of
from tests.generation.loras import write_lora

ON_A_CPU = {"device": "cpu", "backend": "reference"}


@pytest.mark.parametrize("model", ["wan22", "hunyuan"])
def test_each_scheduler_takes_the_steps_that_distilled_models_are_trained_on(generate, model):
    videos = set()
    for name in ("euler", "lcm", "unipc", "dpmpp")[: 4 if model == "wan22" else 3]:
        result = generate("--steps 4 --flow-shift 5 --guidance 1 --dense-steps 1 --scheduler", name, model=model)
        assert result.pipes[0].scheduler.timesteps.tolist() == pytest.approx([1000, 937.5, 833.3, 625], abs=1.5)
        assert "3 of 4 sparse" in result.out
        videos.add(result.frames.tobytes())
    assert len(videos) == (4 if model == "wan22" else 3)


def test_lcm_draws_its_noise_from_the_seed_in_a_batch_too(generate):
    Path("prompts.txt").write_text("dog\ncat")
    batch = generate("--scheduler lcm", prompt="--prompt-file prompts.txt")
    assert np.array_equal(batch.videos[1], generate("--scheduler lcm").frames)


@pytest.mark.parametrize("name", ["euler", "dpmpp"])
def test_a_scheduler_restyles_a_video(generate, media, name):
    result = generate("--video clip.mp4 --strength 0.5 --steps 4 --dense-steps 0 --scheduler", name)
    assert result.status == 0 and "2 of 2 sparse" in result.out, result.err


@pytest.mark.parametrize("model", ["wan22", "hunyuan", "mochi", "cogvideox", "ltx"])
@pytest.mark.slow
def test_the_step_cache_skips_blocks_only_below_its_threshold(generate, model):
    flags = "--steps 4 --frames", "7" if model == "mochi" else "9"
    never, often = (generate(*flags, "--step-cache", threshold, model=model) for threshold in ("1e-9", "1"))
    calls = [int(re.search(r"of (\d+) calls", result.out)[1]) for result in (never, often)]
    assert calls[1] < calls[0] and 0 < distance(never, often) < 20


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_all_of_them_with_a_lora_offloading_and_sparse_attention(generate, device, format):
    write_lora("a.safetensors")
    flags = SPARSE, "--steps 4 --scheduler euler --dtype bfloat16 --lora a.safetensors --device", device
    savings = f"--{format}-linears --step-cache 1 --vae-dtype bfloat16"
    want = generate(*flags, savings)
    (pipe,) = want.pipes
    layer = pipe.transformer.blocks[0].attn1.to_v
    assert layer.base_layer.format == format and layer.base_layer.quantizes_inputs and pipe.vae.dtype == torch.bfloat16
    assert type(layer.lora_A["adapter0"].weight) is torch.nn.Parameter and "calls ran sparse" in want.out
    for offload in ("model", "group", "sequential"):
        assert distance(generate(*flags, savings, "--offload", offload), want) < 0.01


def test_the_step_cache_is_diffusers_own_and_starts_afresh_for_each_prompt(generate):
    pipe = tiny.wan()
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1))
    Path("prompts.txt").write_text("dog\ncat")
    batch = generate("--steps 4 --step-cache 1 --pattern dense", prompt="--prompt-file prompts.txt")
    assert np.array_equal(batch.videos[1], frames_of(pipe, num_inference_steps=4))


@pytest.mark.parametrize(
    ("model", "flags"), [("wan", ""), pytest.param("wan_i2v", "--image a.png", marks=pytest.mark.slow)]
)
def test_a_bfloat16_vae_gives_nearly_the_same_video(generate, media, model, flags):
    want = generate(flags, model=model)
    near, far = (distance(generate(flags, other, model=model), want) for other in ("--vae-dtype bfloat16", "--seed 1"))
    assert 0 < near < far / 2


def test_each_of_them_is_in_a_batchs_names_and_records(generate):
    Path("prompts.txt").write_text("cat")
    for flags in (
        "",
        "--scheduler euler",
        "--scheduler lcm",
        "--fp8-linears",
        "--int8-linears",
        "--step-cache 0.1",
        "--vae-dtype bfloat16",
    ):
        assert "1 made" in generate("--dtype bfloat16 --steps 1", flags, prompt="--prompt-file prompts.txt").out
    records = [json.loads(path.read_bytes()) for path in Path("videos").glob("*.json")]
    assert {record.get("vae_dtype") for record in records} == {None, "bfloat16"}
    assert all(record["seconds"].keys() == asdict(stopwatch.Seconds()).keys() for record in records)


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("mochi", "--frames 7 --scheduler euler", "runs only with its own scheduler"),
        ("hunyuan", "--scheduler dpmpp", "sets its own sigmas"),
        ("wan", "--fp8-linears", "give --dtype bfloat16"),
        ("wan", "--fp8-linears --int8-linears", "--int8-linears and --fp8-linears each choose how"),
        ("wan", "--step-cache 0", "--step-cache must be a finite number above 0"),
        ("wan", "--step-cache 5", "--step-cache must be at most 1"),
        ("hunyuan15", "--step-cache 0.1", "does not know the blocks"),
        ("wan_vace", "--step-cache 0.1", "control twice"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(generate, media, model, flags, cause):
    generate(flags, model=model).assert_refused(cause)


@pytest.mark.parametrize(("model", "flags"), [("wan", "--video clip.mp4"), ("hunyuan_i2v", "--image a.png")])
def test_the_step_cache_needs_a_pipeline_that_calls_cache_context(generate, media, model, flags):
    """These do so from diffusers 0.44 on."""
    cached = generate("--steps 4 --step-cache 1", flags, model=model)
    if Version(diffusers.__version__) < Version("0.44"):
        cached.assert_refused("does not call cache_context")
    else:
        assert 0 < distance(cached, generate("--steps 4", flags, model=model)) < 20


def test_a_modular_pipeline_is_refused_the_step_cache(generate, stand_in):
    result = generate("--step-cache 0.1 --height 64 --width 64 --frames 124", model=stand_in("minimax-h3"))
    result.assert_refused("does not call cache_context")


def test_kandinsky_is_refused_the_step_cache_that_would_fail_in_its_first_step(generate, stand_in):
    generate("--step-cache 0.1", model=stand_in("kandinsky5")).assert_refused("leave out --step-cache")


def test_several_processes_take_no_step_cache():
    with pytest.raises(InputError, match="wait for each other"):
        make_job(Options.of(step_cache=0.1, device="cpu"), Ranks(count=2))


def test_each_stage_gets_its_own_seconds(cli, saved, monkeypatch):
    """The clock moves only when one of the model's parts runs."""
    ticks = []
    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: sum(ticks))
    costs = {"UMT5EncoderModel": 1, "WanTransformer3DModel": 100, "WanDecoder3d": 10_000}
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: ticks.append(costs.get(type(module).__name__, 0))
    ):
        video = radial_attn.generate("cat", model=saved("wan22"), height=32, width=32, frames=5, steps=3, **ON_A_CPU)
    assert video.seconds == stopwatch.Seconds(encoding=2, first_step=200, later_steps=400, decoding=20_000)
    assert (video.denoising_seconds, video.total_seconds) == (600, 20_602)
    assert "denoising  600.0 s  (the first step 200.0 s)" in str(video.seconds)

"""What `distill` samples, learns and records, and the input that it refuses."""

import json
import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open

from radial_attn import InputError
from radial_attn.families import PRESETS
from radial_attn.generation import comparison
from radial_attn.generation.loading.checkpoint import open_model
from radial_attn.generation.options import Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.job import make_job
from radial_attn.training import teacher
from radial_attn.training.distillation import Distillation
from radial_attn.training.job import make_training_job
from radial_attn.training.options import DistillOptions
from radial_attn.training.prompts import read_takes
from radial_attn.training.sampling import seeded
from tests import tiny
from tests.generation.four_steps import gpu_memory_capped
from tests.training.test_finetune import LORA, weights

SIZE = {"height": 128, "width": 128, "frames": 21}  # three blocks of tokens


def distances(result):
    assert result.status == 0, result.err
    return [float(x) for x in re.search(r"held-out prompts: (\S+) before, (\S+) after", result.out).groups()]


def objective_of(folder, **options):
    given = DistillOptions.of("prompts.txt", model=folder, device="cpu", videos=1, held_out=0, **SIZE, **options)
    return Distillation(make_training_job(given, open_model(given.model), Ranks()), given, Ranks())


@pytest.mark.parametrize(
    ("model", "options", "call"),
    [
        ("wan", {"negative_prompt": "blur"}, {"guidance_scale": 5, "negative_prompt": "blur"}),
        ("wan_ti2v", {"guidance": 1}, {"guidance_scale": 1, "height": 256, "width": 256}),
        ("wan22", {"expert": 2, "guidance": 2, "guidance_2": 3}, {"guidance_scale": 2, "guidance_scale_2": 3}),
        ("hunyuan", {}, {"guidance_scale": 6}),
    ],
)
def test_the_examples_are_the_stock_pipelines_own_steps(distill, saved, monkeypatch, model, options, call):
    for side in call.keys() & SIZE.keys():
        monkeypatch.setitem(SIZE, side, call[side])
    Path("lora/cache").mkdir(parents=True)
    objective = objective_of(saved(model), sampling_steps=4, flow_shift=3, **options)
    objective.fill_cache()
    (take,), pipe, seen = objective.training, getattr(tiny, model)(), []
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, shift=3, flow_shift=3)
    step = pipe.scheduler.step
    pipe.scheduler.step = lambda *inputs, **more: seen.append(inputs) or step(*inputs, **more)
    call = {"height": 128, "width": 128, "num_frames": 21, "num_inference_steps": 4, "output_type": "latent", **call}
    pipe(take.prompt.text, generator=seeded("video", *take.key), **call)

    files, expert = objective.teacher.files(take), getattr(pipe, objective.job.expert)
    assert list(files) == ([3] if model == "wan22" else [0, 1, 2, 3])
    for number, file in files.items():
        stored, (guided, _, latents) = objective.cache.read(file), seen[number]
        assert torch.equal(stored["hidden_states"], latents)
        own, other = stored["velocities"][[0, -1]]
        assert torch.allclose(other + objective.teacher.guidance * (own - other), guided, atol=1e-5)
        assert objective.loss(take.prompt.text, file, expert) < 1e-6  # the student gets the teacher's inputs

    # An error in the negative prompt's branch alone counts as much as guidance makes of it.
    errors = iter((0, 0.1))
    loss = objective.loss(take.prompt.text, file, lambda **inputs: (expert(**inputs)[0] + next(errors),))
    multiple = {"wan": 4, "wan22": 2}.get(model, 0)
    assert loss.item() == pytest.approx(multiple * 0.1 / guided.square().mean().sqrt().item() / 2, abs=1e-5)


def test_a_long_schedule_keeps_spread_out_steps_that_vary_by_video(distill, saved):
    own = objective_of(saved("wan")).teacher
    kept = [list(own.files(take)) for take in read_takes(Path("prompts.txt"), 32, 0, Ranks())[0]]
    assert all(len(steps) == 16 and np.diff(steps).max() == 4 for steps in kept)
    assert set().union(*kept) == set(range(50))


@pytest.mark.parametrize("model", ["wan", "hunyuan"])
def test_it_comes_closer_to_dense_on_a_prompt_that_it_has_not_seen(distill, model):
    """Random weights can learn a fixed mask's error. test_examples.py has adaptive attention."""
    flags = "--pattern radial --block-size 64"
    result = distill("--steps 4 --learning-rate 0.001 --no-gradient-checkpointing", flags, model=model)
    before, after = distances(result)
    assert 0 < after < before and "does worse" not in result.err
    with safe_open(f"lora/{LORA}", "pt") as lora, safe_open("lora/state/checkpoint.safetensors", "pt") as state:
        layer = {"wan": "blocks.0.ffn.net.2", "hunyuan": "single_transformer_blocks.0.proj_mlp"}[model]
        latest, average = (state.get_tensor(f"{layer}.lora_B.default.weight/{part}") for part in ("weight", "average"))
        assert torch.equal(lora.get_tensor(f"transformer.{layer}.lora_B.weight"), average)
        assert not torch.equal(latest, average)
    assert re.search(r"(\d+) of \1 calls ran sparse", result.out) and "Sampling dense: 100%" in result.err


def test_generate_takes_the_loras_attention_and_compare_leaves_it_out_of_the_dense_video(
    distill, cli, saved, monkeypatch
):
    assert (
        "does worse than no LoRA"
        in distill("--density 0.1 --learning-rate 0.5 --videos 1 --sampling-steps 1 --guidance 1").err
    )
    with safe_open(f"lora/{LORA}", "pt") as file:
        record = json.loads(file.metadata()["radial_attn"])
    attention = {"pattern": "adaptive", "density": 0.1, "block_size": 128}
    attention |= {"dense_layers": 0, "dense_steps": 0, "dense_last_steps": 0}
    rest = {"fps": 16, "flow_shift": 3, "expert": None, "steps": 2}
    assert record == {"version": 1, "distilled": True, "attention": attention, **SIZE, **rest}

    def settings(**given):
        return vars(make_job(Options.of(model=saved("wan"), lora="lora", device="cpu", **given), Ranks()).settings)

    assert attention.items() <= settings().items() and settings()["tolerance"] is None
    assert settings(density=0.2)["density"] == 0.2 and settings(quality="fast")["density"] is None
    assert PRESETS["wan2.1-1.3b"].settings.items() <= settings(pattern="radial").items()

    videos, draw = [], comparison.comparison_video
    monkeypatch.setattr(comparison, "comparison_video", lambda *shown: videos.append(shown) or draw(*shown))
    common = "--prompt cat --device cpu --backend reference --steps 1 --guidance 1 --size 32x32x5 --model"
    assert cli("compare --no-floor --lora lora", common, saved("wan")).status == 0
    ((dense, ((name, sparse),), _),) = videos
    assert name.startswith("adaptive") and not np.array_equal(dense, sparse)
    assert np.array_equal(dense, cli("generate --pattern dense", common, saved("wan")).frames)


def test_it_resumes_to_the_last_bit_and_refuses_other_settings(distill, finetune, monkeypatch):
    assert distill("--dtype bfloat16 --steps 1").status == 0
    next(Path("lora/cache").glob("step-*")).write_bytes(b"cut")
    Path("prompts.txt").write_bytes('"a fox"\r\n\r\na dog\r\na cat\r\na dog'.encode("utf-16"))
    resumed = distill("--dtype bfloat16")
    assert "from step 1" in resumed.err and "2/2" in resumed.err.partition("Training")[0]  # one video is made again
    monkeypatch.setattr(teacher, "load_components", None)  # all is cached
    assert distances(resumed) == distances(distill("--dtype bfloat16 -o whole --cache lora/cache"))
    assert torch.equal(weights("lora"), weights("whole"))

    for flags, cause in (
        ("--density 0.1", "--density 0.05"),
        ("--guidance 2", "--guidance 5"),
        ("--negative-prompt blur", "no --negative-prompt"),
        ("--sampling-steps 3", "--sampling-steps 2"),
        ("--videos 3", "--videos 2"),
    ):
        distill("--dtype bfloat16", flags).assert_refused(cause)
    finetune().assert_refused("started with radial-attn distill")
    Path("prompts.txt").write_text("a cat\na dog\na hen")
    distill("--dtype bfloat16").assert_refused("other prompts")


def test_two_experts_share_one_sampling(distill, generate, monkeypatch):
    flags = "--sampling-steps 4 --flow-shift 3 --videos 1 --held-out 0 --steps 1 --cache cache"
    distill(flags, model="wan22").assert_refused("--expert 1")
    distill("--expert 2", model="wan22").assert_refused("none of the 2 steps")
    assert distill(flags, "--expert 1 -o 1", model="wan22").status == 0
    monkeypatch.setattr(teacher, "load_components", None)
    assert distill(flags, "--expert 2 -o 2", model="wan22").status == 0
    made = generate("--lora 1 --lora-2 2", model="wan22")
    assert made.status == 0 and "different settings" not in made.err


def test_prompts_are_held_out_whole_and_repeated_with_other_noise(tmp_path):
    (file := tmp_path / "prompts.txt").write_text("a\nb\na\nc\nb\nc")
    training, held_out, count = read_takes(file, 5, None, Ranks())
    assert count == 3 and len({take.key for take in training}) == 5
    texts = [{take.prompt.text for take in takes} for takes in (training, held_out)]
    assert [len(own) for own in texts] == [2, 1] and texts[0] | texts[1] == set("abc")
    file.write_text("a\nb\x1b\nc")
    with pytest.raises(InputError, match=r"line 2 .* control character"):
        read_takes(file, 5, None, Ranks())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--pattern dense", "another --pattern"),
        ("--density 1", "nothing to learn"),
        ("--size 128x128x1", "nothing to learn"),
        ("--dense-layers 2", "covers every layer"),
        ("--decay-factor 0.5", "does not apply"),
        ("--videos 0", "--videos must be"),
        ("--sampling-steps 0", "--sampling-steps must be"),
        ("--guidance-2 3", "takes no --guidance-2"),
        ("--held-out 3", "none of the 3 different prompts"),
        ("--prompt-file absent.txt", "absent.txt"),
    ],
)
def test_a_bad_flag_is_refused(distill, flags, cause):
    distill(flags).assert_refused(cause)
    assert not Path("lora").exists()


def test_finetune_trains_through_adaptive_attention(finetune, saved):
    flags = "--height 256 --width 256 --frames 1 --pattern adaptive --held-out 0 --steps 1"
    result = finetune(flags, "--density 0.3")
    assert "1 of 2 calls ran sparse" in result.out, result.err
    settings = make_job(Options.of(model=saved("wan"), lora="lora", device="cpu"), Ranks()).settings
    assert (settings.pattern, settings.density, settings.tolerance) == ("adaptive", 0.3, None)
    finetune(flags).assert_refused("--density 0.3")


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "flags"), [("wan", ""), ("hunyuan", ""), ("wan22", "--expert 2 --flow-shift 1")])
def test_it_resumes_on_a_gpu(distill, saved, model, flags):
    flags = flags, "--device cuda --dtype bfloat16 --size 256x256x33 --deterministic --sampling-steps 4 --cache cache"
    for run in ("--steps 1", "--steps 3", "--steps 3 -o whole"):
        assert min(distances(distill(*flags, run, model=saved(model, attention_head_dim=64)))) > 0
    assert torch.equal(weights("lora"), weights("whole"))


@pytest.mark.gpu
@pytest.mark.slow
def test_wan_1_3b_fits_a_24_gb_card(distill, cli, capsys):
    """At the model's own size, with guidance. Its text encoder, of 11 GiB, is loaded alone and is left out here."""
    pipe = tiny.wan()
    with torch.device("cuda"):
        pipe.transformer = diffusers.WanTransformer3DModel(**PRESETS["wan2.1-1.3b"].config).bfloat16().cpu()
    pipe.text_encoder = transformers.UMT5EncoderModel(
        transformers.UMT5Config(vocab_size=260, d_model=4096, num_layers=1)
    )
    pipe.save_pretrained("wan")
    with gpu_memory_capped():
        result = cli("distill --prompt-file prompts.txt --model wan --videos 1 --sampling-steps 2 --steps 3")
    with capsys.disabled():
        print(f"\n{result.out}")
    assert result.status == 0 and "480x832x81" in result.out and "180 of 180 calls ran sparse" in result.out, result.err

"""What `finetune` learns and writes, and how it carries on."""

import contextlib
import json
import multiprocessing
import os
import re
import shutil
import signal
import socket
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters

from radial_attn.cli import main
from radial_attn.training import encoding, trainer
from radial_attn.training.sampling import NoiseLevels, example_for
from tests import tiny

LORA = "pytorch_lora_weights.safetensors"
SPARSE = "--height 128 --width 128 --frames 21 --block-size 64 --dense-layers 0 --decay-factor 0.5"


def weights(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(Path(folder, LORA)).items())])


def losses(result):
    assert result.status == 0, result.err
    return [float(loss) for loss in re.search(r"Held-out loss: (\S+) before, (\S+) after", result.out).groups()]


@pytest.fixture
def trainers(monkeypatch):
    made, start = [], trainer.Trainer.__init__
    monkeypatch.setattr(trainer.Trainer, "__init__", lambda self, *parts: made.append(self) or start(self, *parts))
    return made


@pytest.mark.parametrize("model", ["wan", "hunyuan"])
def test_it_learns_a_lora_that_stock_diffusers_loads(finetune, saved, trainers, model):
    before, after = losses(finetune("--steps 8 --batch-size 2 --learning-rate 0.03", model=model))
    assert after < before

    (trained,) = trainers
    pipe = diffusers.DiffusionPipeline.from_pretrained(saved(model))
    pipe.load_lora_weights("lora", weight_name=LORA)
    seen = {}
    pipe.transformer.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    caption = Path("clips/0.txt").read_text()
    pipe(caption, height=32, width=32, num_frames=5, num_inference_steps=1, guidance_scale=1.0, output_type="latent")
    with torch.no_grad():
        assert torch.allclose(pipe.transformer(**seen)[0], trained.model(**seen)[0], atol=1e-5)
    for name, cached in load_file(trained.objective.cache.text(caption)).items():  # training saw what generation passes
        assert torch.equal(cached.float(), seen[name]), name


@pytest.mark.parametrize("model", ["wan", "hunyuan", "wan_ti2v"])
def test_the_pipeline_would_decode_cached_latents_to_what_the_vae_encoded(finetune, saved, monkeypatch, model):
    pipe, encoded, decoded = getattr(tiny, model)(), [], []
    encode = type(pipe.vae).encode
    monkeypatch.setattr(type(pipe.vae), "encode", lambda *args: encoded.append(encode(*args)) or encoded[-1])
    for name in ("1.mp4", "2.mp4"):
        Path("clips", name).unlink()
    assert finetune("--steps 1", model=model).status == 0
    (file,) = Path("lora/cache").glob("latents-*")
    decode = pipe.vae.decode
    pipe.vae.decode = lambda latents, **more: decoded.append(latents) or decode(latents, **more)
    ending = {"callback_on_step_end": lambda *_: load_file(file)}
    pipe("cat", height=32, width=32, num_frames=5, num_inference_steps=1, **ending)
    assert torch.allclose(decoded[0], encoded[0].latent_dist.mode(), atol=1e-5)


def test_a_model_that_knows_the_clip_has_no_loss(finetune, trainers):
    """The scheduler's own step, with the velocity that has no loss, must land on the clip."""
    finetune("--steps 1")
    (trained,) = trainers
    (clip,) = trained.objective.dataset.held_out
    latents, _ = trained.objective.cache.load(clip)

    def oracle(hidden_states, timestep, **_):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        scheduler.set_timesteps(sigmas=[float(timestep) / 1000])
        velocity = (hidden_states - latents) / scheduler.sigmas[0]
        landed = scheduler.step(velocity, scheduler.timesteps[0], hidden_states).prev_sample
        assert torch.allclose(landed, latents, atol=1e-5)
        return (velocity,)

    trained.model = oracle
    assert trained.held_out_loss() < 1e-9


def test_generate_takes_its_defaults_from_the_lora(finetune, generate):
    radial = finetune(SPARSE, "--fps 12 --flow-shift 4")
    assert "4 of 4 calls ran sparse" in radial.out and re.search(r"A step took [\d.]+ s", radial.out)
    dense = finetune(SPARSE, "--fps 12 --flow-shift 4 --pattern dense --cache lora/cache -o dense")
    assert "0 of 4 calls ran sparse" in dense.out and not torch.equal(weights("lora"), weights("dense"))
    with safe_open(f"lora/{LORA}", "pt") as file:
        record = json.loads(file.metadata()["radial_attn"])
    attention = {"pattern": "wan", "decay_factor": 0.5, "dense_layers": 0, "block_size": 64, "dense_steps": 0.04}
    size = {"height": 128, "width": 128, "frames": 21, "fps": 12, "flow_shift": 4}
    attention["dense_last_steps"] = 0
    assert record == {"version": 1, "attention": attention, **size, "expert": None, "steps": 2}

    def settings(*flags, size="--frames 1"):
        shutil.rmtree("videos", ignore_errors=True)
        assert generate("--guidance 1", *flags, prompt="--prompt-file clips/0.txt", size=size).status == 0
        return json.loads(next(Path("videos").glob("*.json")).read_text())

    made = settings("--lora lora", size="")
    assert attention.items() <= made["attention"].items()
    assert {"height": 128, "width": 128, "num_frames": 21}.items() <= made["arguments"].items()
    assert (made["fps"], made["scheduler"]) == (12, {"flow_shift": 4})
    overridden = settings("--lora lora --block-size 128 --dense-layers 1")["attention"]
    assert (overridden["block_size"], overridden["dense_layers"], overridden["decay_factor"]) == (128, 1, 0.5)
    assert settings("--lora dense")["attention"]["quality"] == "balanced"

    for change, cause in (({"version": 2}, "upgrade"), ({"attention": {"block_size": 7}}, "damaged radial settings")):
        save_file(load_file(f"lora/{LORA}"), "other.safetensors", {"radial_attn": json.dumps(record | change)})
        generate("--lora other.safetensors").assert_refused(cause)


def test_each_expert_trains_on_its_own_noise_levels(finetune, generate, trainers):
    finetune(model="wan22").assert_refused("--expert 1")
    for expert in "12":
        assert finetune("--cache cache --expert", expert, "-o", expert, model="wan22").status == 0
    high, low = (trained.objective.job.noise for trained in trainers)
    assert high.sigma(0) == pytest.approx(0.7) == low.sigma(1) and low.sigma(0.5) < 0.7 < high.sigma(0.5)
    assert torch.equal(trainers[1].model.proj_out.weight, tiny.wan22().transformer_2.proj_out.weight)
    assert generate("--lora 1 --lora-2 2", model="wan22").status == 0
    generate("--lora 2", model="wan22").assert_refused("give it as --lora-2")


def test_draws():
    assert NoiseLevels(3).sigma(0.5) == pytest.approx(3 * 0.5 / (1 + 2 * 0.5))  # the sampler's shift of the median
    passes = np.array([example_for(0, sample, 7) for sample in range(21)]).reshape(3, 7)
    assert (np.sort(passes) == np.arange(7)).all() and len({tuple(order) for order in passes}) == 3


def run_apart(*jobs):
    """The exit status of each (function, arguments...) in a process of its own. Slow imports are paid for once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["diffusers.pipelines.wan.pipeline_wan", "peft", "pytest"])
    processes = [context.Process(target=target, args=arguments, daemon=True) for target, *arguments in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
        process.kill()
    return [process.exitcode for process in processes]


def killed_while_saving(words, threads):
    def save(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if '"step": 4' in metadata["radial_attn"]:
            os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.set_num_threads(threads)
    safetensors.torch.save_file = save
    main(words)


def as_rank(first, words, rank, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", OMP_NUM_THREADS="1")
    with mock.patch.object(Accelerator, "end_training"):  # the second command needs the same process group
        assert main(first) == 0
    with Path(f"rank{rank}.log").open("w") as log, contextlib.redirect_stdout(log):
        sys.exit(main(words))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(finetune, monkeypatch):
    flags = SPARSE, "--steps 5 --save-every 2 --batch-size 2"
    assert run_apart((killed_while_saving, finetune.words(*flags), torch.get_num_threads())) == [-signal.SIGKILL]
    assert list(Path("lora/state").glob(".draft-*"))

    for loader in ("load_components", "load_model"):
        monkeypatch.setattr(encoding, loader, None)  # all is cached
    Path("clips").rename("moved")
    resumed = finetune(*flags, clips="moved")
    assert "from step 2" in resumed.err and not list(Path("lora").rglob(".draft-*"))
    assert losses(resumed) == losses(finetune(*flags, "-o whole --cache lora/cache", clips="moved"))
    assert torch.equal(weights("lora"), weights("whole"))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.slow
def test_two_processes_train_as_one_does(finetune, distill):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    brief = "--batch-size 2 --sampling-steps 1 --learning-rate 0.001 --no-gradient-checkpointing"
    commands = distill.words(brief, "-o two"), finetune.words("--batch-size 4 -o shared")
    assert run_apart(*((as_rank, *commands, rank, port) for rank in "01")) == [0, 0]
    assert distill(brief, "-o one").status == 0 and torch.allclose(weights("two"), weights("one"), atol=1e-4)
    alone = finetune("--batch-size 4")
    assert torch.allclose(weights("shared"), weights("lora"), atol=1e-4)
    assert losses(replace(alone, out=Path("rank0.log").read_text())) == pytest.approx(losses(alone), rel=1e-4)
    assert not Path("rank1.log").read_text()


def test_more_steps_carry_on_and_other_settings_are_refused(finetune):
    finetune()
    for flags, cause in (("--rank 3", "--rank 2"), ("--pattern dense", "--pattern wan"), ("--steps 1", "done 2 steps")):
        finetune(flags).assert_refused(cause)
    finetune(model="hunyuan").assert_refused("another model")
    for number, cached in enumerate(sorted(Path("lora/cache").iterdir())):
        cached.write_bytes(cached.read_bytes()[: -9 if number % 2 else 5])
    assert losses(finetune("--steps 3")) == losses(finetune("--steps 3 -o whole --no-gradient-checkpointing"))
    Path("lora", LORA).unlink()
    assert finetune("--steps 3").status == 0 and torch.equal(weights("lora"), weights("whole"))

    Path("clips/0.txt").write_text("another caption")
    finetune("--steps 3").assert_refused("other clips or captions")
    checkpoint = Path("lora/state/checkpoint.safetensors")
    save_file({}, checkpoint, {"radial_attn": '{"version": 2}'})
    finetune().assert_refused("upgrade")
    checkpoint.write_bytes(b"cut")
    finetune().assert_refused("cannot read the checkpoint")
    checkpoint.unlink()
    finetune().assert_refused("would be lost")


def test_zeroed_bytes_are_noticed_and_a_checkpoint_must_be_whole(finetune):
    def blanked(path):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        return data[:start] + bytes(len(data) - start)

    finetune()
    for cached in Path("lora/cache").iterdir():
        cached.write_bytes(blanked(cached))
    assert losses(finetune("--steps 3")) == losses(finetune("--steps 3 -o whole"))
    checkpoint = Path("lora/state/checkpoint.safetensors")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-16] + bytes(16))
    finetune("--steps 4").assert_refused("does not match its checksum")

    checkpoint = Path("whole/state/checkpoint.safetensors")
    with safe_open(checkpoint, "pt") as file:
        metadata = {"radial_attn": file.metadata()["radial_attn"]}
    state = {name: tensor.clone() for name, tensor in load_file(checkpoint).items()}
    del state[next(name for name in state if name.endswith("/weight"))]
    save_file(state, checkpoint, metadata)
    result = finetune("--steps 4 -o whole")
    assert result.status == 1 and result.err.splitlines()[-1].startswith("error: the checkpoint lacks part of blocks.")


def test_a_nan_stops_the_run_and_spares_the_checkpoint(finetune, monkeypatch):
    finetune()
    kept = weights("lora")
    monkeypatch.setattr(NoiseLevels, "sigma", lambda *_: float("nan"))
    failed = finetune("--steps 4 --save-every 1")
    assert failed.status == 1 and "not finite at step 3" in failed.err and torch.equal(weights("lora"), kept)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model", ["wan", "hunyuan"])
def test_bfloat16_resumes_to_the_last_bit(finetune, saved, device, model):
    flags = "--dtype bfloat16 --cache cache --held-out 0 --dense-layers 0 --device", device
    if device == "cuda":
        flags, model = (*flags, SPARSE, "--backend triton --deterministic"), saved(model, attention_head_dim=64)
    for run in ("--steps 1", "--steps 2", "--steps 2 -o whole"):
        result = finetune(*flags, run, model=model)
        assert result.status == 0, result.err
    assert ("Peak GPU memory" in result.out) == (device == "cuda")
    assert weights("lora").dtype == torch.float32 and torch.equal(weights("lora"), weights("whole"))


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["wan", "hunyuan"])
def test_compiled_blocks_learn_what_eager_ones_do(finetune, saved, model):
    flags = SPARSE, "--device cuda --backend triton --dtype bfloat16 --cache cache --steps 4"
    model = saved(model, attention_head_dim=64)
    torch.compiler.reset()
    counters.clear()
    eager, compiled = (losses(finetune(*flags, run, model=model)) for run in ("-o eager", "--compile"))
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]
    assert compiled == pytest.approx(eager, rel=0.01)
    assert torch.cosine_similarity(weights("lora"), weights("eager"), dim=0) > 0.98

"""Bad input to `generate` gets one line, before any weights load."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.generation.loras import write_lora

WEIGHTS = "model/vae/diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--steps 0", "--steps"),
        ("--steps 5000", "at most 1000"),
        ("--height -16", "--height"),
        ("--frames 0", "--frames"),
        ("--seed -1", "--seed"),
        (f"--seed {2**64}", "--seed"),
        ("--fps 0", "--fps"),
        ("--guidance nan", "--guidance"),
        ("--flow-shift inf", "--flow-shift"),
        ("--decay-factor -1", "decay_factor"),
        ("--dense-steps -2", "--dense-steps"),
        ("--dense-steps ²", "--dense-steps"),
        ("--dense-last-steps 1.5", "--dense-last-steps"),
        ("--dense-layers -1", "dense_layers"),
        ("--block-size 100", "128 or 64"),
        ("--min-recall 0.9 --decay-factor 1", "leave out decay_factor"),
        ("--min-recall 0.9 --calibration a.png", "cannot read the calibration"),
        ("--calibration a.png", "give min_recall too"),
        ("--save-calibration x.safetensors", "give --min-recall too"),
        ("--min-recall 0.9 --save-calibration output.mp4", "end the name with .safetensors"),
        ("--min-recall 0.9 --save-calibration absent/x.safetensors", "does not exist"),
        ("--far-field --backend sage", "does not take far_field"),
        ("--backend fast", "unknown backend"),
        ("--backend hopper", "'hopper' cannot run"),
        ("--use_sage_attention --backend auto", "'sage' cannot run"),
        ("--use_sage_attention", "give one of them"),
        ("--device gpu", "unknown device"),
        ("--device cuda:99", "no cuda:99"),
        ("--device meta", "cannot use meta"),
        ("--offload group", "no GPU"),
        ("--use_model_offload", "no GPU"),
        ("--use_sequence_parallel", "torchrun"),
        ("--ulysses_degree 4", "torchrun"),
        ("--height 100", "try 96x32"),
        ("--height 4096 --width 4096 --frames 1001", "over the limit of 8,000,000"),
        ("--pattern radial --height 16384 --width 16384 --frames 25", "too large to hold"),
        ("--frames 5001", "at most 4,093 frames"),
        (["--prompt", " "], "no prompt"),
        (["--prompt", "caf\udce9"], "UTF-8"),
        ("--prompt-file prompts.txt", "give one of them"),
        ("--model ./absent", "no model './absent'"),
        ("--model nobody/nothing", "could not be fetched"),
        ("--model a.png", "single file"),
        ("--model .", "model_index.json"),
        ("-o absent/x.mp4", "does not exist"),
        ("-o .", "a folder"),
        ("-o x.txt", ".mp4"),
        ("--image a.png", "takes no --image"),
        ("--image absent.png", "no such file"),
        ("--video clip.mp4 --frames 13", "has 11 frames"),
        ("--video clip.mp4 --strength 0.1", "none of the 2 steps"),
        ("--video clip.mp4 --strength 2", "at most 1"),
        ("--video clip.mp4 -o clip.mp4", "also an input"),
        ("-o x.gif --fps 240", "at most 100 frames a second"),
        ("--strength 0.5", "takes no --strength"),
        ("--guidance-2 3", "takes no --guidance-2"),
        ("--true-cfg 3", "takes no --true-cfg"),
    ],
)
def test_bad_flags(generate, media, flags, cause):
    generate(flags).assert_refused(cause)
    assert sorted(path.name for path in Path().iterdir()) == ["a.png", "b.png", "clip.mp4"]


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("wan_i2v", "", "needs --image"),
        ("wan_i2v", "--image a.png --last-image b.png", "takes no --last-image"),
        ("wan_flf2v", "--image a.png", "needs --last-image"),
        ("wan_ti2v", "--image a.png --last-image b.png", "takes no --last-image"),
        ("wan_ti2v", "--height 48", "multiples of 32"),
        ("wan22", "--video clip.mp4", "takes no --video"),
        ("wan_v2v", "", "needs --video"),
        ("mochi", "--frames 7 --steps 1", "at least 2 steps"),
        ("cogvideox", "--flow-shift 2", "no fixed shift"),
    ],
)
def test_inputs_that_do_not_suit_the_model(generate, media, model, flags, cause):
    generate(flags, model=model).assert_refused(cause)


@pytest.fixture
def copy(saved, tmp_path):
    return Path(shutil.copytree(saved("wan"), tmp_path / "model"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"transformer": ["diffusers", "FluxTransformer2DModel"]}, "WanTransformer3DModel, WanVACETransformer3DModel"),
        ({"_class_name": "WanAnimatePipeline"}, "needs face_video, pose_video"),
    ],
)
def test_an_unsupported_model_is_named(generate, copy, change, cause):
    index = copy / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    generate(model=copy).assert_refused(cause)


@pytest.mark.parametrize(
    ("command", "flags", "victim"),
    [
        ("generate", "--lora x.safetensors --min-recall 0.9 --save-calibration x.safetensors", "x.safetensors"),
        ("generate", "--lora x.safetensors -o link.mp4", "x.safetensors"),
        ("generate", f"--min-recall 0.9 --save-calibration {WEIGHTS}", WEIGHTS),
        ("generate", "--last-image b.gif -o b.gif", "b.gif"),
        ("compare", "--last-image x-recall.png -o x.mp4", "x-recall.png"),
        ("compare", "-o model/model_index.mp4", "model/model_index.json"),
    ],
)
def test_no_output_may_be_an_input(cli, saved, media, command, flags, victim):
    shutil.copytree(saved("wan_flf2v"), "model")
    write_lora("x.safetensors")
    Path("link.mp4").symlink_to("x.safetensors")
    for name in ("b.gif", "x-recall.png"):
        Image.open("b.png").save(name)
    before = Path(victim).read_bytes()
    line = "--model model --prompt cat --height 32 --width 32 --frames 5 --image a.png --last-image b.png"
    cli(command, line, flags).assert_refused("is also an input")
    assert Path(victim).read_bytes() == before


def test_a_damaged_config(generate, copy):
    (copy / "transformer" / "config.json").write_text("{")
    generate(model=copy).assert_refused("transformer/config.json")


def test_damaged_weights_end_in_one_line(generate, copy):
    next((copy / "transformer").glob("*.safetensors")).write_bytes(b"version https://git-lfs")
    result = generate(model=copy)
    assert result.status == 1 and result.err.splitlines()[-1].startswith("error: cannot load the model")


def test_a_missing_ffmpeg(generate, monkeypatch):
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "absent-ffmpeg")
    generate().assert_refused("ffmpeg cannot write")


def test_a_model_that_cannot_be_shared_among_processes(generate, monkeypatch):
    for name, value in (("RANK", "0"), ("WORLD_SIZE", "2")):
        monkeypatch.setenv(name, value)
    generate("--frames 9", model="ltx").assert_refused("run it in one process")

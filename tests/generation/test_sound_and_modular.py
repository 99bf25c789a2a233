"""`generate` on the stand-ins of LTX-2, Kandinsky 5 and MiniMax-H3, against their pipelines as diffusers loads them."""

import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import radial_attn
from radial_attn.adapters.linears.api import block_linears
from radial_attn.backends.machine import why_no_import
from radial_attn.families import PRESETS
from radial_attn.generation.loading.checkpoint import read_checkpoint
from radial_attn.generation.loading.tokenizing import load_qwen_processor
from radial_attn.generation.request.sizes import token_of
from tests.generation.clips import distance, sound_of
from tests.published import PUBLISHED, edit_json
from tests.single_files import write_gguf

SIZES = {"ltx2": (64, 64, 9), "ltx2.3": (64, 64, 9), "kandinsky5": (32, 32, 5), "minimax-h3": (32, 32, 124)}


@pytest.fixture
def run(generate, stand_in):
    def command(name, *flags, model=None):
        size = "--height {} --width {} --frames {}".format(*SIZES[name])
        return generate("--steps 3 --dense-steps 1", *flags, model=model or stand_in(name), size=size)

    return command


@pytest.mark.parametrize("name", ["ltx2", pytest.param("ltx2.3", marks=pytest.mark.slow), "minimax-h3"])
def test_the_picture_and_the_sound_are_the_stock_pipelines(cli, stand_in, name):
    size = dict(zip(("height", "width", "num_frames"), SIZES[name], strict=True))
    if name == "minimax-h3":
        pipe = PUBLISHED[name].stand_in()
        pipe.update_components(tokenizer=transformers.AutoTokenizer.from_pretrained(stand_in(name) / "tokenizer"))
    else:
        pipe = diffusers.LTX2Pipeline.from_pretrained(stand_in(name), processor=None)
    want = pipe(
        prompt="cat", generator=torch.Generator().manual_seed(0), output_type="np", num_inference_steps=3, **size
    )
    size["frames"] = size.pop("num_frames")
    video = radial_attn.generate("cat", model=name, steps=3, device="cpu", pattern="dense", **size)
    frames = want.get("videos" if name == "minimax-h3" else "frames")[0]
    assert np.abs(video.frames - frames * 255).max() < 0.6
    np.testing.assert_allclose(video.sound.samples, want.get("audio")[0].T, atol=1e-4)
    assert video.sound.rate == (32_000 if name == "minimax-h3" else 24_000)
    assert len(sound_of("output.mp4", video.sound.rate)) == pytest.approx(len(video.sound.samples), abs=2048)
    assert len(video.sound.samples) / video.sound.rate == pytest.approx(len(video.frames) / video.fps, abs=0.06)


@pytest.mark.parametrize(
    ("name", "flags", "forwards"), [("ltx2", "", 2), ("ltx2.3", "", 3), ("ltx2.3", "--guidance 1", 1)]
)
def test_ltx2_runs_no_forward_for_nothing(run, caplog, name, flags, forwards):
    result = run(name, flags, "--pattern radial")
    assert f"of {3 * 2 * forwards} calls" in result.out and "9 frames with sound" in result.out
    assert "warning" not in result.err and "non-standard module" not in caplog.text


def test_ltx2_decodes_a_size_whose_last_tile_would_be_one_latent(run):
    assert run("ltx2", "--height 480 --width 544 --frames 1 --guidance 1").frames.shape == (1, 480, 544, 3)


def test_kandinsky_hears_the_prompt_and_has_no_sound(run):
    result = run("kandinsky5", "--guidance 1")
    assert distance(result, run("kandinsky5", "--guidance 1 --prompt dog")) > 0 and "sound" not in result.out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ltx2", "kandinsky5", "minimax-h3"])
def test_a_gguf_file_a_lora_and_offloading(run, stand_in, device, name):
    model = PUBLISHED[name].stand_in().transformer
    write_gguf(model.state_dict(), "a.gguf", rename=str)
    path, layer = [(path, layer) for path, layer in block_linears(model).items() if path.endswith(("_v", "value"))][-1]
    halves = {"A": torch.ones(1, layer.in_features), "B": torch.randn(layer.out_features, 1)}
    save_file({f"transformer.{path}.lora_{half}.weight": t for half, t in halves.items()}, "a.safetensors")
    flags = "--dtype float32 --device", device, "" if name == "minimax-h3" else "--guidance 1"
    want = run(name, *flags, "--lora a.safetensors")
    without_lora = distance(run(name, *flags), want)
    for offload in ("model", "group"):
        result = run(name, *flags, "--lora a.safetensors --transformer a.gguf --offload", offload)
        assert distance(result, want) < without_lora / 2


@pytest.mark.slow
def test_minimax_h3_starts_and_ends_on_pictures_from_a_folder_as_diffusers_saves_it(run, media, copy_of):
    folder = copy_of("minimax-h3")
    (folder / "model_index.json").unlink()
    for weights in (folder / "transformer_ref").glob("*.safetensors"):
        weights.write_text("This file must not be read.")
    results = [run("minimax-h3", f"--pattern radial --image a.png --last-image {x}.png", model=folder) for x in "ab"]
    assert distance(*results) > 0 and "1 of 2 sparse" in results[0].out


def test_kandinskys_image_model_needs_its_picture(run, media, copy_of):
    folder = copy_of("kandinsky5")
    edit_json(folder / "model_index.json", _class_name="Kandinsky5I2VPipeline")
    run("kandinsky5", model=folder).assert_refused("needs --image")
    run("kandinsky5", "--image a.png --frames 13", model=folder).assert_refused("give --frames 17 or more")
    assert run("kandinsky5", "--image a.png --frames 17", model=folder).frames.shape == (17, 32, 32, 3)


def test_ltx2_starts_from_a_picture(run, media):
    assert distance(*(run("ltx2", f"--guidance 1 --image {name}.png") for name in "ab")) > 0


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("minimax-h3", "--frames 22", "makes 124 to 345 frames, not 22"),
        ("minimax-h3", "--fps 30", "makes its sound for 24 frames a second"),
        ("minimax-h3", "--guidance 3", "takes no --guidance"),
        ("minimax-h3", "--negative-prompt blur", "takes no --negative-prompt"),
        ("minimax-h3", "--offload sequential", "use --offload group"),
        ("minimax-h3", "--step-cache 0.1", "leave out --step-cache"),
        ("ltx2", "--step-cache 0.1", "leave out --step-cache"),
        ("ltx2", "--steps 1", "at least 2 steps"),
        ("ltx2", "--height 32", "at least 64 pixels"),
        ("ltx2", "--image a.png", "pip install av"),
        ("kandinsky5", "--scheduler unipc", "only with its own scheduler"),
    ],
)
def test_what_they_cannot_do_is_refused_before_any_weights_load(run, media, offload_anywhere, name, flags, cause):
    with pytest.MonkeyPatch.context() as without_av:
        without_av.setitem(sys.modules, "av", None)
        why_no_import.cache_clear()
        result = run(name, flags)
    why_no_import.cache_clear()
    result.assert_refused(cause)


def test_a_pixels_token_follows_minimax_h3s_clips(stand_in):
    preset = read_checkpoint(str(stand_in("minimax-h3"))).preset
    latents = [token_of((0, 0, frame), preset, preset.grid())[0] for frame in (0, 1, 4, 5, 16, 17, 18, 123)]
    assert latents == [0, 1, 1, 2, 4, 5, 6, PRESETS["minimax-h3"].grid().frames - 1]


@pytest.mark.parametrize(("name", "part"), [("kandinsky5", "tokenizer"), ("minimax-h3", "processor")])
def test_qwens_processor_without_videos_is_the_whole_ones_equal(stand_in, name, part):
    pytest.importorskip("torchvision")
    folder, kind = Path(stand_in(name), part), PUBLISHED[name].index[part][1]
    ours, whole = load_qwen_processor(kind, folder, True), getattr(transformers, kind).from_pretrained(folder)
    inputs = {"text": ["a <|image_pad|> cat", "b"], "images": [Image.new("RGB", (64, 64), "red")], "padding": True}
    torch.testing.assert_close(*(dict(one(**inputs, return_tensors="pt")) for one in (ours, whole)))

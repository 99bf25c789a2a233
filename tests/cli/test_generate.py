"""`generate` from end to end, on tiny real pipelines saved to disk."""

import dataclasses
import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.hunyuan_video import pipeline_hunyuan_video_image2video
from PIL import Image

import radial_attn
from radial_attn.generation.options import Offload
from radial_attn.generation.request.job import attention_settings
from radial_attn.generation.request.placement import Placement
from radial_attn.io.video_reader import Video
from radial_attn.runtime import Settings
from tests import tiny
from tests.generation.clips import frames_of

SPARSE = {"height": 128, "width": 128, "num_frames": 13}
SPARSE_FLAGS = "--height 128 --width 128 --frames 13 --block-size 64"


def test_it_equals_apply_and_dense_equals_the_stock_pipeline(generate):
    pipe = tiny.wan()
    stock = frames_of(pipe, **SPARSE)
    with radial_attn.apply(pipe, dense_steps=0, dense_layers=0, block_size=64, backend="reference"):
        expected = frames_of(pipe, **SPARSE)
    assert not np.array_equal(expected, stock)
    radial = generate(SPARSE_FLAGS, "--dense-steps 0 --dense-layers 0")
    assert np.array_equal(radial.frames, expected) and "8 of 8 calls ran sparse" in radial.out
    dense = generate(SPARSE_FLAGS, "--pattern dense")
    assert np.array_equal(dense.frames, stock) and "0 of 8 calls ran sparse" in dense.out


def test_a_clip_too_small_to_gain_says_so(generate):
    result = generate("--backend auto")
    assert result.status == 0 and "too small to gain" in result.out


def test_every_setting_of_apply_has_a_flag(options_of):
    lines = (
        "--dense-steps 0.5 --dense-last-steps 1 --dense-layers 3 --decay-factor 0.7 --pattern hunyuan "
        "--block-size 64 --backend reference --compile",
        "--density 0.3",
        "--far-field --measure --min-recall 0.9 --calibration saved",
        "--quality fast --tolerance 0.02 --warmup-density 0.4",
        "--use_sage_attention",  # the only flag that sets `quantize_dense`
    )
    seen = [attention_settings(options_of("generate", line)[1].settings) for line in lines]
    quality = Settings(far_field=True, measure=True, min_recall=0.9, calibration="saved")
    assert seen[:3] == [Settings(0.5, 1, 3, 0.7, "hunyuan", 64, "reference", True), Settings(density=0.3), quality]
    assert seen[3] == Settings(quality="fast", tolerance=0.02, warmup_density=0.4)
    assert isinstance(seen[0].dense_last_steps, int)
    for field in dataclasses.fields(Settings):
        assert any(getattr(settings, field.name) != field.default for settings in seen)


def test_the_older_spellings_mean_the_same(options_of):
    older = options_of(
        "generate --model_id m --negative_prompt n --num_frames 9 --num_inference_steps 3 --guidance_scale 2 "
        "--guidance_scale_2 4 --flow_shift 6 --output_file o.mp4 --dense_layers 1 --dense_timesteps 12 "
        "--decay_factor 0.2 --lora_checkpoint_dir d --lora_checkpoint_name f"
    )
    newer = options_of(
        "generate --model m --negative-prompt n --frames 9 --steps 3 --guidance 2 --guidance-2 4 --flow-shift 6 "
        "--output o.mp4 --dense-layers 1 --dense-steps 12 --decay-factor 0.2 --lora d --lora-name f "
        "--pattern radial"
    )
    assert older == newer != options_of("generate")
    assert options_of("generate --dense_timesteps=12")[1].settings["pattern"] == "radial"
    assert "pattern" not in options_of("generate --dense_timesteps 12 --quality fast")[1].settings
    assert options_of("generate --use_sage_attention")[1].settings.items() >= {
        ("backend", "sage"),
        ("quantize_dense", True),
    }


@pytest.mark.parametrize(
    ("flags", "shift", "arguments"),
    [
        ("", 12, {"guidance_scale": 4, "guidance_scale_2": 3}),
        ("--guidance 1", 12, {"guidance_scale": 1, "guidance_scale_2": 1}),
        (
            "--guidance 2 --guidance-2 7 --flow-shift 1.5 --seed 9 --negative-prompt dog",
            1.5,
            {"guidance_scale": 2, "guidance_scale_2": 7, "seed": 9, "negative_prompt": "dog"},
        ),
    ],
)
def test_sampling_comes_from_the_preset_unless_it_is_given(generate, flags, shift, arguments):
    pipe = tiny.wan22()
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, flow_shift=shift)
    result = generate("--steps 8 --pattern dense", flags, model="wan22")
    assert np.array_equal(result.frames, frames_of(pipe, num_inference_steps=8, **arguments))
    assert result.pipes[0].guidance_scale == arguments["guidance_scale"]
    assert result.pipes[0]._guidance_scale_2 == arguments["guidance_scale_2"]


@pytest.mark.parametrize(
    ("model", "flags", "pipeline", "frames"),
    [
        ("wan_i2v", "--image a.png", "WanImageToVideoPipeline", 5),
        ("wan_flf2v", "--image a.png --last-image b.png", "WanImageToVideoPipeline", 5),
        ("wan_ti2v", "", "WanPipeline", 5),
        ("wan_ti2v", "--image a.png", "WanImageToVideoPipeline", 5),
        ("wan", "--video clip.mp4 --strength 1", "WanVideoToVideoPipeline", 5),
        ("wan_vace", "--video clip.mp4 --image a.png", "WanVACEPipeline", 5),
        ("hunyuan", "--true-cfg 2", "HunyuanVideoPipeline", 5),
        ("hunyuan_i2v", "--image a.png", "HunyuanVideoImageToVideoPipeline", 5),
        ("hunyuan15", "--guidance 1", "HunyuanVideo15Pipeline", 5),
        ("mochi", "--frames 7", "MochiPipeline", 7),
        ("cogvideox", "--frames 9", "CogVideoXPipeline", 9),
        ("cogvideox", "--frames 9 --video clip.mp4 --strength 1", "CogVideoXVideoToVideoPipeline", 9),
        ("ltx", "--frames 9", "LTXPipeline", 9),
        ("ltx", "--frames 9 --image a.png", "LTXImageToVideoPipeline", 9),
    ],
)
def test_each_family_and_task(generate, media, monkeypatch, model, flags, pipeline, frames):
    # Older releases look for this token of Llama's, which the tiny tokenizer numbers differently.
    monkeypatch.setitem(pipeline_hunyuan_video_image2video.DEFAULT_PROMPT_TEMPLATE, "double_return_token_id", 3)
    result = generate("--dense-steps 0", flags, model=model)
    assert result.frames.shape == (frames, 32, 32, 3)
    (pipe,) = result.pipes
    assert type(pipe).__name__ == pipeline and "calls on reference" in result.out
    assert pipe.vae.use_tiling == (not model.startswith(("wan", "ltx")))
    assert not hasattr(pipe, "guider") or pipe.guider.guidance_scale == 1


def test_both_pictures_reach_the_pipeline_and_set_the_shape(generate, media):
    result = generate(
        "--image a.png --last-image b.png --pattern dense", model="wan_flf2v", size="--height 64 --frames 5"
    )
    pictures = {"image": Image.open("a.png"), "last_image": Image.open("b.png")}
    assert np.array_equal(result.frames, frames_of(tiny.wan_flf2v(), height=64, width=128, **pictures))


def test_a_video_sets_the_length_and_the_frame_rate(generate, media):
    result = generate("--video clip.mp4", size="--width 64")
    assert result.frames.shape == (9, 32, 64, 3) and "first 9 frames" in result.err
    assert Video.open(Path("output.mp4")).fps == 12


def test_frames_are_rounded_as_the_stock_pipeline_rounds_them(generate):
    result = generate("--frames 8")
    assert len(result.frames) == len(frames_of(tiny.wan(), num_frames=8)) and "8 becomes 9" in result.err


def test_a_negative_prompt_that_would_do_nothing_is_pointed_out(generate):
    assert "no effect unless --true-cfg" in generate("--negative-prompt dog", model="hunyuan").err


def test_wan_keeps_its_vae_in_float32(generate):
    (pipe,) = generate("--dtype bfloat16").pipes
    assert pipe.transformer.proj_out.weight.dtype == pipe.text_encoder.dtype == torch.bfloat16
    assert pipe.vae.dtype == torch.float32


def test_decoding_that_runs_out_of_memory_is_tried_again_in_tiles(generate, monkeypatch):
    decode = diffusers.AutoencoderKLWan._decode

    def only_in_tiles(vae, *args, **kwargs):
        if not vae.use_tiling:
            raise torch.OutOfMemoryError
        return decode(vae, *args, **kwargs)

    monkeypatch.setattr(diffusers.AutoencoderKLWan, "_decode", only_in_tiles)
    assert np.array_equal(generate().frames, generate("--tile-vae").frames)
    assert "--offload" in generate("--no-tile-vae").err


def test_nan_is_an_error_and_not_a_black_video(generate, tmp_path):
    pipe = tiny.wan()
    pipe.transformer.proj_out.bias.data.fill_(torch.nan)
    pipe.save_pretrained(tmp_path / "model")
    result = generate(model=tmp_path / "model")
    assert result.status == 1 and "produced NaN" in result.err and not Path("output.mp4").exists()


@pytest.mark.parametrize("build", [tiny.wan22, tiny.hunyuan])
@pytest.mark.parametrize("offload", [Offload.model, Offload.group])
def test_offloading_hooks_leave_the_video_as_it_is(offload, build):
    pipe = build()
    Placement(torch.device("cpu"), torch.float32, offload).move(pipe)
    assert hasattr(pipe.transformer, "_diffusers_hook" if offload is Offload.group else "_hf_hook")
    assert np.array_equal(frames_of(pipe), frames_of(build()))


@pytest.mark.gpu
def test_the_built_in_model_runs_sparse_on_a_gpu(cli):
    result = cli("generate --frames 257")  # at its own length, a tolerance gains nothing on a GPU
    assert result.frames.std() > 1 and re.search("calls on (hopper|triton)", result.out), result.out
    assert result.pipes[0].transformer.proj_out.weight.dtype == torch.bfloat16


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["wan22", "hunyuan"])
def test_offloading_on_a_gpu(generate, saved, model):
    flags = SPARSE_FLAGS, "--device cuda --backend triton --steps 6 --flow-shift 2"
    folder = saved(model, attention_head_dim=64)
    expected = generate(*flags, model=folder).frames.astype(int)
    for offload in ("--use_model_offload", "--offload group", "--offload sequential"):
        result = generate(*flags, offload, model=folder)
        assert np.abs(result.frames - expected).mean() < 1 and "calls on triton" in result.out, offload

"""The image-to-video recipe, from files in ComfyUI's layout alone, against the same weights in a diffusers folder."""

import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from radial_attn.adapters.linears.api import block_linears
from radial_attn.families import PRESETS
from tests import tiny
from tests.authors import as_authors, wan_name
from tests.generation.clips import distance
from tests.generation.four_steps import command_line, gpu_memory_capped, in_hub_cache, warnings_of
from tests.generation.weights import SCALED, TOKENIZER, stored_once
from tests.published import PUBLISHED, cache_stand_in

FILE_FLAGS = ("--transformer", "--transformer-2", "--text-encoder", "--vae")


def write_lora(model, path):
    tensors = {}
    for name, layer in block_linears(model).items():
        key = f"diffusion_model.{wan_name(name)}"
        down, up = torch.randn(64, layer.in_features) / layer.in_features**0.5, torch.randn(layer.out_features, 64) / 4
        tensors |= {f"{key}.lora_down.weight": down.half(), f"{key}.lora_up.weight": up.half()}
        tensors[f"{key}.alpha"] = torch.tensor(32.0)
    save_file(tensors, path)


@pytest.fixture
def runs(cli, tmp_path, monkeypatch):
    """Writes a pipeline both ways. Returns a function that runs the recipe on the files, or on the folder."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    given = command_line("wan2.2-4step-i2v", tmp_path)
    path = {flag: in_hub_cache(tmp_path, source) for flag, source in given.items() if source.startswith("hf://")}

    def write(pipe, *flags):
        for model, second in ((pipe.transformer, ""), (pipe.transformer_2, "-2")):
            model.load_state_dict(SCALED(model.state_dict(), path[f"--transformer{second}"], rename=wan_name))
            write_lora(model, path[f"--lora{second}"])
        text = pipe.text_encoder
        text.load_state_dict(SCALED(stored_once(text), path["--text-encoder"], more=TOKENIZER), strict=False)
        save_file(as_authors(pipe.vae), path["--vae"])
        published = cache_stand_in(PUBLISHED["wan2.2-i2v-a14b"], tmp_path, pipe, shard_size="5GB")
        folder = Path(shutil.move(published, tmp_path / "folder"))
        shutil.copytree(folder, published, ignore=shutil.ignore_patterns("*.safetensors*"))

        def run(*more, from_folder=False):
            left_out = FILE_FLAGS if from_folder else ()
            words = [word for flag, value in given.items() if flag not in left_out for word in (flag, value)]
            result = cli("generate", words, *flags, *more, ["--model", folder] if from_folder else [])
            assert result.status == 0 and not warnings_of(result), result.err
            return result

        return run

    return write


def test_the_files_give_the_folders_clip(runs, media, offload_anywhere):
    run = runs(tiny.wan22(in_channels=36), "--image a.png --device cpu --backend reference --size 32x32x5")
    result, want = run(), run(from_folder=True)
    assert distance(result, want) < distance(run("--lora-2-scale 0"), want) / 20
    (pipe,) = result.pipes
    assert (pipe.scheduler.timesteps >= 1000 * pipe.config.boundary_ratio).tolist() == [True, True, False, False]
    assert pipe.transformer_2.blocks[0].attn1.to_q.base_layer.format == "fp8"


def test_the_recipe_reads_comfyuis_own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COMFYUI_MODELS", "my models")
    given = command_line("wan2.2-4step-i2v", tmp_path)
    assert given["--vae"] == "my models/vae/wan_2.1_vae.safetensors" and "hf://" not in str(given)


@tiny.seeded
def full_width():
    """Each expert has 8 of its 40 blocks, and umt5 4 of its 24, so that both copies fit a disk."""
    pipe, config = tiny.wan22(), {**PRESETS["wan2.2-i2v-a14b"].config, "num_layers": 8}
    text = transformers.UMT5Config(vocab_size=256384, d_model=4096, d_kv=64, d_ff=10240, num_layers=4, num_heads=64)
    with torch.device("cuda"):
        pipe.transformer, pipe.transformer_2 = (diffusers.WanTransformer3DModel(**config) for _ in range(2))
        pipe.text_encoder, pipe.vae = transformers.UMT5EncoderModel(text).bfloat16(), diffusers.AutoencoderKLWan()
    for layer in (*block_linears(pipe.transformer).values(), *block_linears(pipe.transformer_2).values()):
        layer.bfloat16()
    return pipe


@pytest.mark.gpu
@pytest.mark.slow
def test_at_full_width_on_a_gpu(runs, capsys):
    stripes = np.indices((720, 1280, 3)).sum(0) // 5 % 256
    Image.fromarray(stripes.astype(np.uint8)).save("a.png")
    run = runs(full_width(), "--image a.png")
    with gpu_memory_capped():
        result, peak = run(), torch.cuda.max_memory_allocated()
    want = run(from_folder=True)
    apart, rounding, without_lora = (
        distance(other, want)
        for other in (result, run("--backend triton", from_folder=True), run("--lora-scale 0", from_folder=True))
    )
    with capsys.disabled():
        print(f"\n{result.out}Peak: {peak / 2**30:.1f} GiB. The clip's spread is {want.frames.std():.1f} of 255.")
        print(f"From the folder's clip: files {apart:.3f}, other kernel {rounding:.3f}, no LoRAs {without_lora:.3f}")
    assert result.frames.shape == (81, 720, 1280, 3)
    assert torch.cuda.get_device_capability()[0] != 9 or "hopper" in result.out
    assert apart < min(1.5 * rounding, without_lora / 5)

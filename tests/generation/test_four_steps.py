"""The recipe for Wan 2.2 in four steps, with random weights under the names of the files that it downloads."""

import diffusers
import gguf
import huggingface_hub.constants
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from radial_attn.adapters.linears.api import block_linears
from radial_attn.families import PRESETS
from tests import tiny
from tests.authors import wan_name
from tests.generation.four_steps import CAP, command_line, gpu_memory_capped, in_hub_cache, warnings_of
from tests.published import PUBLISHED, cache_stand_in
from tests.single_files import QUANTIZERS, finish_gguf, write_quantized

Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K


def random_blocks(rows, columns, kind):
    """Random bytes but for the blocks' float16 scales, which are set so that the weights are small."""
    blocks = np.random.default_rng(0).integers(0, 256, (rows, columns // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind is Q4_K:
        blocks[..., :4] = np.float16([4e-5, 3e-4]).view(np.uint8)
    else:
        blocks[..., -2:] = np.float16([1e-5]).view(np.uint8)
    return blocks.reshape(rows, -1)


def write_expert_and_lora(model, expert, lora):
    """Q4_K_M keeps some values and some of the feed-forward outputs in 6 bits. Here all of those are."""
    packed = {f"{name}.weight" for name in block_linears(model)}
    writer, factors = gguf.GGUFWriter(expert, "wan"), {}
    for name, weight in model.state_dict().items():
        key = wan_name(name)
        if name in packed:
            kind = Q6_K if key.endswith((".v.weight", "ffn.2.weight")) else Q4_K
            writer.add_tensor(key, random_blocks(*weight.shape, kind), raw_dtype=kind)
            for half, shape in (("down", (64, weight.shape[1])), ("up", (len(weight), 64))):
                factors[f"diffusion_model.{key[:-6]}lora_{half}.weight"] = (torch.randn(shape) / 100).bfloat16()
        else:
            writer.add_tensor(key, (torch.randn(weight.shape) / 50 + ("norm" in name and "weight" in name)).numpy())
    finish_gguf(writer)
    save_file(factors, lora)


@pytest.fixture
def recipe(cli, tmp_path, monkeypatch):
    """Runs the script's command line in this process, on a transformer of the given config."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    given = command_line("wan2.2-4step", tmp_path)

    def run(config, pipe, *flags):
        with torch.device("meta"):
            model = diffusers.WanTransformer3DModel(**config)
        folder = cache_stand_in(PUBLISHED["wan2.2-a14b"], tmp_path, pipe, shard_size="5GB")
        for expert in ("transformer", "transformer_2"):
            model.save_config(folder / expert)
            next((folder / expert).glob("*.safetensors")).unlink()
        write_expert_and_lora(model, tmp_path / "expert", tmp_path / "lora")
        for second in ("", "-2"):
            lora = f"hf://{given[f'--lora{second}']}/{given[f'--lora{second}-name']}"
            in_hub_cache(tmp_path, given[f"--transformer{second}"]).symlink_to(tmp_path / "expert")
            in_hub_cache(tmp_path, lora).symlink_to(tmp_path / "lora")
        result = cli("generate", [word for pair in given.items() for word in pair], *flags)
        assert result.status == 0, result.err
        return result

    return run


def test_it_gives_each_expert_two_of_the_loras_four_steps(recipe, offload_anywhere):
    config = {**tiny.wan_transformer().config, "attention_head_dim": 128, "ffn_dim": 256}
    config = {name: value for name, value in config.items() if not name.startswith("_")}
    result = recipe(config, tiny.wan22(), "--device cpu --backend reference --height 32 --width 32 --frames 5")
    (pipe,) = result.pipes
    assert pipe.scheduler.timesteps.tolist() == pytest.approx([1000, 937.5, 833.33, 625], abs=0.01)
    assert (pipe.scheduler.timesteps >= 1000 * pipe.config.boundary_ratio).tolist() == [True, True, False, False]
    for expert in (pipe.transformer, pipe.transformer_2):
        layer = expert.blocks[0].attn1.to_q
        assert layer.base_layer.weight.shape == (256, 144) and list(layer.scaling.values()) == [1]
    assert result.frames.std() > 0 and not warnings_of(result)


def with_full_size_vae():
    pipe = tiny.wan22()
    pipe.vae = diffusers.AutoencoderKLWan()
    text = transformers.UMT5Config(vocab_size=260, d_model=4096, num_layers=1)
    pipe.text_encoder = transformers.UMT5EncoderModel(text)
    return pipe


@pytest.mark.gpu
@pytest.mark.slow
def test_its_peak_memory_suits_a_24_gb_card(recipe, capsys):
    with gpu_memory_capped():
        result = recipe(PRESETS["wan2.2-a14b"].config, with_full_size_vae())
    with capsys.disabled():
        print(f"\n{result.out}Peak: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB allocated")
    assert result.frames.shape == (81, 720, 1280, 3) and torch.cuda.max_memory_reserved() <= CAP


@pytest.mark.gpu
@pytest.mark.slow
def test_from_8_bit_files_it_runs_in_11_gib(recipe, capsys, monkeypatch):
    """The GPU holds only two blocks at a time, so four of them stand for an expert's forty."""
    config = {**PRESETS["wan2.2-a14b"].config, "num_layers": 4}
    weights = diffusers.WanTransformer3DModel(**config).bfloat16().state_dict()
    monkeypatch.setitem(QUANTIZERS["int8"][1], "convrot_groupsize", 256)  # as in the published files
    for kind in ("int8", "fp8"):
        write_quantized(weights, f"{kind}.safetensors", kind)
    files = "--transformer int8.safetensors --transformer-2 fp8.safetensors"
    with gpu_memory_capped(11 * 2**30):
        result = recipe(config, with_full_size_vae(), files, "--density 0.15 --warmup-density 0.5")
    peak, reserved = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
    with capsys.disabled():
        print(f"\n{result.out}{result.err}Peak: {peak:.1f} GiB allocated, {reserved:.1f} reserved")
    assert result.frames.shape == (81, 720, 1280, 3) and reserved <= 11

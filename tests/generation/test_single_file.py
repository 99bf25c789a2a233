"""`--transformer`. The oracle is a folder that holds the weights for which the file stands."""

import json
import shutil
from functools import partial
from pathlib import Path

import gguf
import huggingface_hub.constants
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from radial_attn.generation.loading.checkpoint import read_checkpoint
from radial_attn.generation.loading.components import load_model
from radial_attn.generation.loading.weights.finder import WeightFinder
from radial_attn.generation.loading.weights.fit import Fit
from radial_attn.generation.loading.weights.model_file import ModelFile
from radial_attn.generation.loading.weights.stored import read_stored
from tests import tiny
from tests.generation.clips import SPARSE, distance
from tests.generation.loras import write_lora
from tests.published import hub_folder
from tests.single_files import finish_gguf, json_tensor, write_gguf, write_safetensors

E4M3 = torch.float8_e4m3fn
KINDS = {
    "plain.safetensors": write_safetensors,
    "prefixed.safetensors": partial(write_safetensors, prefix="model.diffusion_model."),
    "e5m2.safetensors": partial(write_safetensors, fp8=torch.float8_e5m2),
    "scaled.safetensors": partial(write_safetensors, fp8=E4M3, scale="scale_weight"),
    "newer.safetensors": partial(write_safetensors, prefix="model.diffusion_model.", fp8=E4M3, scale="weight_scale"),
    "q8.gguf": write_gguf,
    "q4.GGUF": partial(write_gguf, kind="Q4_0"),
}


def weights(seed=7, **config):
    return tiny.wan_transformer(seed=seed, **config).state_dict()


@pytest.mark.parametrize("name", KINDS)
def test_a_file_runs_as_the_weights_that_it_stands_for_and_stays_small(saved, tmp_path, name):
    oracle, checkpoint = tiny.wan_transformer(), read_checkpoint(str(saved("wan")))
    oracle.load_state_dict(KINDS[name](weights(), tmp_path / name))
    file = ModelFile.checked("transformer", (tmp_path / name,), checkpoint)
    model = file.load(checkpoint, torch.float32)
    inputs = torch.randn(1, 16, 2, 4, 4), torch.tensor([500]), torch.randn(1, 4, tiny.WIDTH)
    tolerance = 2e-3 if "gguf" in name.lower() else 1e-5  # diffusers unpacks GGUF's blocks in float16
    torch.testing.assert_close(model(*inputs).sample, oracle(*inputs).sample, atol=tolerance, rtol=0)
    weight = model.blocks[1].ffn.net[2].weight
    assert weight.element_size() == (4 if name.startswith("p") else 1)


@pytest.mark.parametrize("name", ["wan", "wan_vace", "hunyuan", "hunyuan15", "mochi", "cogvideox", "ltx"])
def test_a_file_with_diffusers_names_loads_in_the_precisions_that_a_folder_does(saved, name):
    checkpoint = read_checkpoint(str(saved(name)))
    (path,) = (saved(name) / "transformer").glob("*.safetensors")
    ours = ModelFile.checked("transformer", (path,), checkpoint).load(checkpoint, torch.bfloat16)
    theirs = load_model(checkpoint, "transformer", torch.bfloat16)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()), atol=0, rtol=0)


def test_scales_follow_the_rows_of_a_layer_that_diffusers_splits(tmp_path):
    joined, scale = torch.randn(96, 32).to(E4M3), torch.rand(96, 1)
    layer = "double_blocks.0.img_attn_qkv"
    save_file({f"{layer}.weight": joined, f"{layer}.weight_scale": scale}, tmp_path / "a.safetensors")
    read = Fit.of(read_stored([tmp_path / "a.safetensors"]).weights, WeightFinder(tiny.hunyuan_transformer())).weights
    parts = [read[f"transformer_blocks.0.attn.to_{x}.weight"].unpacked(torch.float32) for x in "qkv"]
    assert torch.equal(torch.cat(parts), joined.float() * scale)


def test_fp8_that_is_stored_as_bytes_is_read_by_the_format_in_the_header(tmp_path):
    values, header = torch.randn(4, 4).to(E4M3), json.dumps({"layers": {"a": {"format": "float8_e4m3fn"}}})
    tensors = {"a.weight": values.view(torch.uint8), "a.weight_scale": torch.tensor(3.0)}
    save_file(tensors, tmp_path / "a.safetensors", {"_quantization_metadata": header})
    read = read_stored([tmp_path / "a.safetensors"]).weights["a.weight"]
    assert torch.equal(read.unpacked(torch.float32), 3 * values.float())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scaled.safetensors", "q8.gguf"])
def test_both_experts_with_loras_offloading_and_sparse_attention(generate, device, name):
    pipe = tiny.wan22()
    pipe.transformer.load_state_dict(KINDS[name](weights(7), f"high-{name}"))
    pipe.transformer_2.load_state_dict(KINDS[name](weights(8), f"low-{name}"))
    pipe.save_pretrained("model")
    write_lora("a.safetensors")
    save_file({"diffusion_model.blocks.0.self_attn.v.diff_b": torch.ones(32)}, "b.safetensors")
    flags = SPARSE, "--flow-shift 1 --dtype float32 --device", device
    loras = "--lora a.safetensors --lora-2 a.safetensors --lora-2 b.safetensors"
    want = generate(*flags, loras, model=Path("model"))
    next(Path("model/transformer").glob("*.safetensors")).unlink()
    shutil.rmtree("model/transformer_2")
    files = f"--transformer high-{name} --transformer-2 low-{name}"
    without_loras = distance(generate(*flags, files, model=Path("model")), want)
    for offload in ("model", "group", "sequential"):
        result = generate(*flags, files, loras, "--offload", offload, model=Path("model"))
        assert distance(result, want) < without_loras / 10 and "4 of 4 calls ran sparse" in result.out
        assert "warning" not in result.err, result.err


@pytest.mark.slow
def test_gguf_compiles_beside_the_patch(generate, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    write_gguf(weights(), "a.gguf")
    flags = "--transformer a.gguf --guidance 1 --dense-steps 0 --dense-layers 0"
    compiled = generate(flags, "--compile")
    assert distance(compiled, generate(flags)) < 0.01 and ", torch.compile " in compiled.out


@pytest.mark.gpu
@pytest.mark.parametrize("offload", ["model", "group"])
@pytest.mark.parametrize("flags", ["q8.gguf", "scaled.safetensors", "scaled.safetensors --fp8-linears"])
def test_compiled_and_offloaded_on_a_gpu(generate, flags, offload):
    name = flags.split()[0]
    KINDS[name](weights(), name)
    write_lora("a.safetensors")
    line = SPARSE, "--device cuda --transformer", flags, "--lora a.safetensors"
    eager, without_lora = generate(*line), generate(*line[:-1])
    # This random model magnifies bfloat16's rounding to over a quarter of the LoRA's effect.
    assert distance(generate(*line, "--compile --offload", offload), eager) < distance(without_lora, eager) / 2


def test_fp8_linears_keep_an_fp8_files_weights(generate, device):
    KINDS["scaled.safetensors"](weights(), "a.safetensors")
    result = generate("--transformer a.safetensors --fp8-linears --dtype bfloat16 --device", device)
    layer, stored = result.pipes[0].transformer.blocks[0].attn1.to_q, load_file("a.safetensors")
    want = stored["blocks.0.self_attn.q.weight"].float() * stored["blocks.0.self_attn.q.scale_weight"]
    assert torch.equal(layer.packed.unpacked(torch.float32).cpu(), want) and layer.quantizes_inputs


def test_a_file_on_the_hub_by_its_name_or_its_page(generate, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    folder = hub_folder(tmp_path, "owner/name") / "High Noise"
    folder.mkdir()
    write_gguf(weights(), path := folder / "a.gguf")
    want = generate("--transformer", path).frames
    for source in (
        "hf://owner/name/High Noise/a.gguf",
        "https://huggingface.co/owner/name/resolve/main/High%20Noise/a.gguf?download=true",
    ):
        assert np.array_equal(generate(["--transformer", source]).frames, want)
    generate("--transformer hf://owner/name/b.gguf").assert_refused("b.gguf of 'owner/name' could not be fetched")


def test_a_batch_tells_files_apart_by_their_content(generate):
    Path("prompts.txt").write_text("cat")
    for seed, outcome in ((7, "1 made"), (7, "0 made"), (8, "1 made")):
        write_gguf(weights(seed), "a.gguf")
        assert outcome in generate("--transformer a.gguf", prompt="--prompt-file prompts.txt").out
    record = json.loads(next(Path("videos").glob("*.json")).read_bytes())
    assert [file["file"] for file in record["transformers"]] == ["a.gguf"]


def test_a_lone_or_swapped_expert_is_warned_of(generate):
    write_gguf(weights(), "Wan-LowNoise.gguf")
    result = generate("--transformer Wan-LowNoise.gguf", model="wan22")
    assert "without --transformer-2" in result.err and "--transformer-2 on the low-noise one" in result.err


def test_what_cannot_run_is_refused_before_any_weights_load(generate):
    write_gguf(weights(), "a.gguf")
    write_safetensors(weights(), "a.safetensors")
    write_gguf(weights(ffn_dim=64), "wider.gguf")
    write_gguf(weights(num_layers=1), "shorter.gguf")
    write_gguf(weights(num_layers=3), "longer.gguf")
    write_lora("lora.safetensors")
    Path("cut.gguf").write_bytes(Path("a.gguf").read_bytes()[:-99])
    Path("cut.safetensors").write_bytes(Path("a.safetensors").read_bytes()[:-99])
    Path("a.pt").write_bytes(b"")
    writer = gguf.GGUFWriter("rare.gguf", "wan")
    writer.add_tensor("head.head.weight", np.zeros((1, 66), np.uint8), raw_dtype=gguf.GGMLQuantizationType.IQ2_XXS)
    finish_gguf(writer)
    whole, layer = load_file("a.safetensors"), "blocks.0.self_attn.q"
    packed = {f"{layer}.weight": torch.zeros(32, 32, dtype=torch.int8), f"{layer}.weight_scale": torch.ones(32, 1)}
    save_file(whole | packed, "int8.safetensors")
    save_file(whole | {f"{layer}.weight_scale_inv": torch.ones(1)}, "inverse.safetensors")
    fp8 = {f"{layer}.weight": torch.zeros(32, 32).to(E4M3)}
    rotated = {f"{layer}.comfy_quant": json_tensor({"format": "float8_e4m3fn", "convrot": True})}
    save_file(whole | fp8 | rotated, "rotated.safetensors")
    save_file(whole | fp8, "nvfp4.safetensors", {"_quantization_metadata": json.dumps({"layers": {layer: "nvfp4"}})})
    save_file(whole | fp8 | {f"{layer}.weight_scale": torch.ones(32, 1, dtype=torch.uint8)}, "mxfp8.safetensors")
    save_file(whole | fp8 | {f"{layer}.weight_scale": torch.ones(1, 32)}, "columns.safetensors")
    save_file({f"{layer}.diff": torch.ones(32, 32)}, "diff.safetensors")
    halves = {f"{layer}.lora_A.weight": torch.ones(2, 32), f"{layer}.lora_B.weight": torch.ones(32, 2)}
    save_file(halves | {f"{layer}.lora_magnitude_vector": torch.ones(32)}, "dora.safetensors")
    for flags, cause in {
        "absent.gguf": "there is no file 'absent.gguf'",
        ".": "is a folder",
        "a.pt": "other formats can run code",
        "cut.gguf": "check that its download is whole",
        "cut.safetensors": "check that its download is whole",
        "wider.gguf": "is [64, 32], where the model's is [32, 32]",
        "shorter.gguf": "it lacks 27 of",
        "longer.gguf": "no place for 27 of its tensors",
        "rare.gguf": "cannot run its IQ2_XXS weights",
        "lora.safetensors": "give it as --lora",
        "int8.safetensors": "quantised in another way",
        "rotated.safetensors": "in float8_e4m3fn with convrot",
        "nvfp4.safetensors": "its blocks.0.self_attn.q, in nvfp4,",
        "mxfp8.safetensors": "quantised in another way",
        "columns.safetensors": "quantised in another way",
        "inverse.safetensors": "such as blocks.0.self_attn.q.weight_scale_inv",
        "a.gguf --transformer-2 a.gguf": "takes no --transformer-2",
        "a.gguf --fp8-linears": "would quantise GGUF weights again",
        "a.gguf --lora diff.safetensors": "which is stored in GGUF",
        "a.gguf --lora dora.safetensors": "is a DoRA",
        "a.safetensors --min-recall 0.9 --save-calibration a.safetensors": "is also an input",
    }.items():
        generate("--transformer", flags).assert_refused(cause)
    generate("--transformer a.gguf", model="mochi", size="").assert_refused("it is no MochiTransformer3DModel")
    generate("--transformer a.gguf", model="cogvideox", size="").assert_refused("it is no CogVideoXTransformer3DModel")

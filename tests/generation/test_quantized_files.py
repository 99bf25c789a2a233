"""ComfyUI's int8, fp8, MXFP8 and NVFP4 files. comfy-kitchen writes them, and says which weights they stand for."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from radial_attn.adapters.linears import api, formats
from radial_attn.adapters.linears.layer import QuantizedLinear
from radial_attn.generation.loading.checkpoint import read_checkpoint
from radial_attn.generation.loading.weights.finder import WeightFinder
from radial_attn.generation.loading.weights.fit import Fit
from radial_attn.generation.loading.weights.model_file import ModelFile
from radial_attn.generation.loading.weights.stored import read_stored
from radial_attn.generation.loading.weights.weight import FileFault
from tests import tiny
from tests.generation.clips import SPARSE, distance
from tests.generation.loras import write_lora
from tests.generation.weights import stored_once
from tests.single_files import QUANTIZERS, json_tensor, quantize, write_quantized

pytest.importorskip("comfy_kitchen")
FORMATS = ["int8", "fp8", "MXFP8", "NVFP4"]


def noise(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * torch.rand(shape[0], 1, generator=generator)


@pytest.fixture
def read(tmp_path):
    def run(tensors, metadata=None):
        save_file({name: t for name, t in tensors.items() if t is not None}, tmp_path / "a.safetensors", metadata)
        return read_stored([tmp_path / "a.safetensors"]).weights

    return run


@pytest.fixture
def load(saved, tmp_path):
    """The file `a.safetensors` as a component of the tiny Wan."""
    checkpoint = read_checkpoint(str(saved("wan")))
    return lambda name, dtype=torch.float32: ModelFile.checked(name, (tmp_path / "a.safetensors",), checkpoint).load(
        checkpoint, dtype
    )


def packed_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, QuantizedLinear)]


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_transformer_stays_packed_and_runs_as_the_weights_that_it_stands_for(load, tmp_path, kind):
    oracle = tiny.wan_transformer(seed=7)
    oracle.load_state_dict(write_quantized(oracle.state_dict(), tmp_path / "a.safetensors", kind))
    model = load("transformer")
    inputs = torch.randn(1, 16, 2, 4, 4), torch.tensor([500]), torch.randn(1, 4, tiny.WIDTH)
    want = oracle(*inputs).sample
    torch.testing.assert_close(model(*inputs).sample, want, atol=1e-5, rtol=0)
    assert [layer.weight.nbytes for layer in packed_layers(model)] == [32 * 32 // (2 if kind == "NVFP4" else 1)] * 20
    torch.save(model, tmp_path / "a.pt")
    torch.testing.assert_close(torch.load(tmp_path / "a.pt", weights_only=False)(*inputs).sample, want)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_text_encoder_stays_packed_but_for_its_embeddings_and_padded_layers(load, tmp_path, kind):
    oracle = tiny.wan().text_encoder
    oracle.load_state_dict(write_quantized(stored_once(oracle), tmp_path / "a.safetensors", kind, str), strict=False)
    model, tokens = load("text_encoder"), torch.arange(12)[None]
    torch.testing.assert_close(model(tokens)[0], oracle(tokens)[0])
    assert packed_layers(model) or kind == "MXFP8"  # which pads all of this narrow model's layers


def test_t5_keeps_in_float32_the_layer_that_would_overflow_float16(load, tmp_path):
    meant = write_quantized(stored_once(tiny.wan().text_encoder), tmp_path / "a.safetensors", "fp8", str)
    name = "encoder.block.0.layer.1.DenseReluDense.wo.weight"
    weight = load("text_encoder", torch.float16).get_parameter(name)
    torch.testing.assert_close(weight.data, meant[name].half().float())


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_joined_rows_are_split_with_their_scales(read, kind):
    tensors, meant = quantize(noise(96, 32), kind, "double_blocks.0.img_attn_qkv")
    weights = Fit.of(read(tensors), WeightFinder(tiny.hunyuan_transformer())).weights
    parts = [weights[f"transformer_blocks.0.attn.to_{x}.weight"].unpacked(torch.float32) for x in "qkv"]
    torch.testing.assert_close(torch.cat(parts), meant)


@pytest.mark.parametrize("kind", FORMATS)
def test_rows_in_any_order_across_tiles_and_pieces(read, monkeypatch, kind):
    monkeypatch.setattr(formats, "_VALUES_AT_ONCE", 1)
    tensors, meant = quantize(noise(300, 208), kind)
    rows = torch.randperm(300, generator=torch.Generator().manual_seed(0))[:270]
    weight = read(tensors)["a.weight"].without_padding((300, 208))
    torch.testing.assert_close(weight.take(rows).unpacked(torch.float32), meant[rows])


def test_a_note_may_be_nested_in_the_header_and_leave_out_the_usual_group(read):
    packed = formats.Packed.of(weight := noise(16, 512), "int8")
    note = {"format": "int8_tensorwise", "params": {"convrot": True}}
    header = {"_quantization_metadata": json.dumps({"layers": {"a": note}})}
    found = read({"a.weight": packed.values, "a.weight_scale": packed.scale.flatten()}, header)["a.weight"]
    assert (found.unpacked(torch.float32) - weight).norm() < 0.01 * weight.norm()


def test_the_rows_scales_may_lie_in_one_row(read):
    values, scales = noise(16, 32).to(torch.float8_e4m3fn), noise(1, 16)
    weight = read({"a.weight": values, "a.weight_scale": scales})["a.weight"]
    assert torch.equal(weight.unpacked(torch.float32), values.float() * scales.t())


def test_awqs_smoothing_scales_the_inputs(read):
    (tensors, meant), smoothing, inputs = quantize(noise(16, 32), "int8"), torch.rand(32) + 0.5, noise(5, 32)
    layer = QuantizedLinear(read(tensors | {"a.pre_quant_scale": smoothing})["a.weight"].packed, None)
    torch.testing.assert_close(layer(inputs), want := (inputs * smoothing) @ meant.T)
    layer.quantizes_inputs = True
    assert 0 < (layer(inputs) - want).norm() < 0.02 * want.norm()


@pytest.mark.parametrize(
    ("changes", "is_full_precision"),
    [
        ({}, False),
        ({"a.comfy_quant": json_tensor({"format": "float8_e4m3fn", "full_precision_matrix_mult": True})}, True),
        ({"a.comfy_quant": None, "scaled_fp8": torch.zeros(0)}, False),
        ({"a.comfy_quant": None, "scaled_fp8": torch.zeros(2)}, True),
        ({"a.comfy_quant": None}, True),
        ({"a.weight_scale": torch.ones(16)}, True),
    ],
)
def test_fp8_multiplies_in_fp8_where_comfyui_does(read, changes, is_full_precision):
    assert read(quantize(noise(16, 32), "fp8")[0] | changes)["a.weight"].is_full_precision == is_full_precision


def note(format, **entries):
    return {"a.comfy_quant": json_tensor({"format": format, **entries})}


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("int8", note("convrot_w4a4"), "its a, in convrot_w4a4, is quantised in another way"),
        ("int8", note("asym_w4a8_int8") | {"a.weight_s_rel": torch.ones(1)}, "in asym_w4a8_int8,"),
        ("int8", {"a.comfy_quant": json_tensor({"convrot": True, "per_row": True})}, "in a format with no name"),
        ("int8", {"a.comfy_quant": None}, "its a is quantised in another way"),
        ("int8", note("int8_tensorwise", convrot=True), "groups of 256, which is no power of 4 that divides 32"),
        ("int8", note("int8_tensorwise", convrot=True, convrot_groupsize=32), "groups of 32"),
        ("int8", {"a.weight_scale": None}, "lacks its weight_scale"),
        ("int8", {"a.weight_scale": torch.ones(32, 2)}, "has no scale for a tensor or a row"),
        ("int8", {"a.pre_quant_scale": torch.ones(3)}, "pre_quant_scale of another size"),
        ("NVFP4", {"a.weight_scale_2": None}, "lacks its weight_scale or weight_scale_2"),
        ("NVFP4", {"a.weight_scale": torch.ones(32, 2, dtype=torch.uint8)}, "has other block scales"),
        ("NVFP4", note("nvfp4", group_size=32), "has other block scales"),
        ("NVFP4", note("nvfp4", convrot=True), "in nvfp4 with convrot"),
        ("NVFP4", {"a.comfy_quant": None}, "its a is quantised in another way"),
        ("MXFP8", {"a.comfy_quant": None}, "its a is quantised in another way"),
    ],
)
def test_what_would_be_a_guess_is_refused_by_name(read, kind, changes, cause):
    with pytest.raises(FileFault, match=cause):
        read(quantize(noise(32, 32), kind)[0] | changes)


def test_only_fp8_is_read_without_comfy_kitchen(read, monkeypatch):
    monkeypatch.setattr(formats, "why_no_import", lambda module, fix: f"{module} is not installed; {fix}")
    tensors, meant = quantize(noise(32, 32), "fp8")
    torch.testing.assert_close(read(tensors)["a.weight"].unpacked(torch.float32), meant)
    with pytest.raises(FileFault, match=r"NVFP4 weights need comfy-kitchen.*pip install comfy-kitchen"):
        read(quantize(meant, "NVFP4")[0])


def test_each_layer_multiplies_as_its_file_and_the_gpu_allow(load, tmp_path, monkeypatch):
    tensors = {}
    for number, (kind, entries) in enumerate(
        [("int8", {}), ("NVFP4", {}), ("int8", {"full_precision_matrix_mult": 1})]
    ):
        tensors |= quantize(noise(32, 32), kind, f"blocks.0.attn1.to_{'qkv'[number]}", **entries)[0]
    save_file(tiny.wan_transformer().state_dict() | tensors, tmp_path / "a.safetensors")
    model = load("transformer")
    monkeypatch.setattr(api, "why_not_fast", lambda format, *_: "too old" if format == "NVFP4" else None)
    with pytest.warns(UserWarning, match="too old; those weights are unpacked"):
        api.use_own_formats([model], torch.device("cuda"), torch.bfloat16)
    assert [layer.quantizes_inputs for layer in packed_layers(model)] == [True, False, False]


def test_loras_and_offloading_on_a_packed_transformer_and_text_encoder(generate, device):
    pipe = tiny.wan()
    pipe.transformer.load_state_dict(write_quantized(pipe.transformer.state_dict(), "a.safetensors", "NVFP4"))
    text = write_quantized(stored_once(pipe.text_encoder), "t.safetensors", "int8", str)
    pipe.text_encoder.load_state_dict(text, strict=False)
    pipe.save_pretrained("model")
    write_lora("lora.safetensors")
    layer = "text_encoder.encoder.block.0.layer.0.SelfAttention.v"
    for_text = {f"{layer}.lora_A.weight": noise(2, 16), f"{layer}.lora_B.weight": 10 * noise(8, 2)}
    save_file(load_file("lora.safetensors") | for_text, "both.safetensors")
    flags = "--pattern dense --guidance 1 --dtype float32 --device", device, "--lora"
    want, other = (generate(*flags, f"{name}.safetensors", model=Path("model")) for name in ("both", "lora"))
    for offload in ("model", "group", "sequential"):
        files = "both.safetensors --transformer a.safetensors --text-encoder t.safetensors --offload"
        result = generate(*flags, files, offload)
        assert distance(result, want) < distance(other, want) / 10 and "warning" not in result.err


def test_int8_linears_take_an_fp8_file_and_no_coarser_one(generate):
    write_quantized(tiny.wan_transformer().state_dict(), "a.safetensors", "NVFP4")
    generate("--transformer a.safetensors --int8-linears").assert_refused("would quantise NVFP4 weights again")
    write_quantized(tiny.wan_transformer().state_dict(), "a.safetensors", "fp8")
    result = generate("--transformer a.safetensors --int8-linears --steps 1")
    assert {layer.format for layer in packed_layers(result.pipes[0].transformer)} == {"int8"}


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", "--compile --offload group", "--offload sequential"])
@pytest.mark.parametrize("kind", FORMATS)
def test_on_a_gpu_a_file_multiplies_in_its_format_or_says_why_not(generate, kind, flags):
    write_quantized(tiny.wan_transformer().state_dict(), "a.safetensors", kind)
    line = SPARSE, "--device cuda --transformer a.safetensors"
    want, other = generate(*line, "--dequantize"), generate(*line, "--dequantize --seed 1")
    result = generate(*line, flags)
    can = torch.cuda.get_device_capability() >= {"int8": (8, 0), "fp8": (8, 9)}.get(kind, (10, 0))
    assert {layer.quantizes_inputs for layer in packed_layers(result.pipes[0].transformer)} == {can}, result.err
    assert not any(layer.quantizes_inputs for layer in packed_layers(want.pipes[0].transformer))
    assert ("unpacked for each call" in result.err) != can and distance(result, want) < distance(other, want) / 2

"""`quantize_linears`, and the products of quantised layers."""

import copy
import pickle
from dataclasses import replace

import accelerate
import peft
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

import radial_attn
from radial_attn import InputError
from radial_attn.adapters import fp8
from radial_attn.adapters.linears import products
from radial_attn.adapters.linears.api import block_linears, quantized
from radial_attn.adapters.linears.layer import QuantizedLinear
from radial_attn.benchmark import denoising
from tests import tiny
from tests.benchmark.presets import tiny_preset

comfy_kitchen = pytest.importorskip("comfy_kitchen")
pytestmark = pytest.mark.filterwarnings("ignore:on a CPU")
both_formats = pytest.mark.parametrize("format", ["int8", "fp8"])
both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def wan(device="cpu"):
    """A model, and a function that runs it."""
    inputs = torch.randn(1, 16, 2, 4, 4).bfloat16(), torch.tensor([500]), torch.randn(1, 4, tiny.WIDTH).bfloat16()
    model = tiny.wan_transformer().to(device).bfloat16()
    return model, lambda model: model(*(x.to(device) for x in inputs)).sample.float()


def error(found, want):
    return float((found.float() - want).norm() / want.norm())


def add_lora(model, **config):
    model.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False, **config))


def names_of_quantized(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)]


@both_devices
@both_formats
def test_the_blocks_linears_alone_are_quantised_and_zeros_give_no_nan(device, format):
    model, run = wan(device)
    model.blocks[0].attn1.to_k.weight[3] = 0
    for weight in model.condition_embedder.text_embedder.parameters():
        weight.zero_()
    want = run(model)
    radial_attn.quantize_linears(model, format, device=device)
    assert names_of_quantized(model) == list(block_linears(model))
    assert 0 < error(found := run(model), want) < 0.05
    assert torch.equal(run(pickle.loads(pickle.dumps(model)).half().float().bfloat16()), run(model.half().bfloat16()))
    assert error(run(model), found) < 0.01 and model.blocks[0].attn1.to_q.weight.nbytes == 32 * 32


def test_a_pipelines_experts_are_both_changed_and_a_cpu_is_warned_of():
    pipe = tiny.wan22()
    with pytest.warns(UserWarning, match="gain no speed"):
        radial_attn.quantize_linears(pipe, device="cpu")
    assert len(names_of_quantized(pipe.transformer)) == len(names_of_quantized(pipe.transformer_2)) == 20


def test_a_cast_leaves_the_scales_as_they_are():
    layer = quantized(nn.Linear(32, 16), "int8", CPU)
    assert torch.equal(copy.deepcopy(layer).to(torch.bfloat16).packed.scale, layer.packed.scale)


@pytest.mark.parametrize(("width", "group"), [(512, 256), (192, 64), (48, 16)])
def test_the_rotation_spreads_an_outlier(width, group):
    layer, inputs = nn.Linear(width, 16), torch.randn(8, width)
    inputs[:, 5], layer.weight[:, 5] = 100, 0
    rotated = quantized(layer, "int8", CPU)
    plain = comfy_kitchen.int8_linear(inputs, *comfy_kitchen.quantize_int8_rowwise(layer.weight), layer.bias)
    assert rotated.group == group and error(rotated(inputs), layer(inputs)) < error(plain, layer(inputs))


@both_formats
def test_a_tokens_result_does_not_depend_on_how_the_tokens_are_split(format, monkeypatch):
    """Ulysses gives each GPU a share of them, and a long video's are taken in pieces."""
    layer = quantized(nn.Linear(32, 48).bfloat16(), format, CPU)
    inputs = (torch.randn(2, 9, 32) * torch.logspace(-3, 3, 9)[:, None]).bfloat16()
    whole = layer(inputs)
    monkeypatch.setattr(products, "_MOST_ELEMENTS", 4 * 48)
    assert torch.equal(torch.cat([layer(share) for share in inputs.split([0, 4, 5], 1)], 1), whole)


@pytest.mark.parametrize(("format", "use_dora"), [("int8", False), ("fp8", False), ("int8", True)])
def test_a_lora_is_the_same_before_and_after(format, use_dora):
    (before, run), after = wan(), wan()[0]
    radial_attn.quantize_linears(after, format, device="cpu")
    without = run(after)
    for model in (before, after):
        torch.manual_seed(1)
        add_lora(model, use_dora=use_dora)
        for name, weight in model.named_parameters():
            weight *= 2 if "lora_magnitude_vector" in name else 1
    want = run(before)
    radial_attn.quantize_linears(before, format, device="cpu")
    assert error(run(after), run(before)) < error(without, run(before)) / 4
    assert error(run(after), want) < error(without, want) / 2
    assert after.blocks[0].attn1.to_v.lora_A.default.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("method", ["fuse_lora", "unfuse_lora", "fuse_qkv_projections", "save_pretrained"])
def test_what_needs_the_sixteen_bit_weights_is_refused_and_changes_nothing(method, tmp_path):
    (model, run), pipe = wan(), tiny.wan()
    add_lora(model)
    if method == "unfuse_lora":
        model.fuse_lora()
    radial_attn.quantize_linears(model, device="cpu")
    want, pipe.transformer = run(model), pickle.loads(pickle.dumps(model))
    calls = {
        "fuse_lora": lambda: pipe.fuse_lora(lora_scale=0.3),
        "unfuse_lora": pipe.unfuse_lora,
        "fuse_qkv_projections": pipe.transformer.fuse_qkv_projections,
        "save_pretrained": lambda: pipe.save_pretrained(tmp_path),
    }
    with pytest.raises(InputError, match=f"^{method} needs the 16-bit weights"):
        calls[method]()
    assert torch.equal(run(pipe.transformer), want) and not list(tmp_path.glob("transformer/*"))


@both_formats
def test_a_second_call_changes_nothing_and_a_backward_pass_names_the_cause(format):
    model, run = wan()
    radial_attn.quantize_linears(model, format, device="cpu")
    want = run(model)
    radial_attn.quantize_linears(model, format, device="cpu")
    assert torch.equal(run(model), want)
    with torch.enable_grad():
        found = run(model)
        assert error(found.detach(), want) < 0.02  # with gradients, the blocks are not fused
        with pytest.raises(InputError, match="train without quantize_linears"):
            found.sum().backward()


def test_blocks_that_torch_compile_has_wrapped_are_quantised():
    model = wan()[0]
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    radial_attn.quantize_linears(model, device="cpu")
    assert names_of_quantized(model) == list(block_linears(model))


@both_devices
@both_formats
def test_it_compiles_in_one_graph_beside_the_patch(device, format):
    model, run = wan(device)
    radial_attn.quantize_linears(model, format, device=device)
    handle = radial_attn.apply(model, pattern="radial", dense_steps=0, dense_layers=0, backend="reference")
    handle.set_step(0, 1)
    want = run(model)
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(fullgraph=True, backend="inductor" if device == "cuda" else "eager")
    counters.clear()
    assert error(run(model), want) < 0.02 and counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("format", ["int8", "MXFP8", "NVFP4"])
def test_the_operators_describe_their_outputs_to_the_compiler(format):
    weight = products._trial_weight(torch.randn(32, 64), format, by_row=True)
    own, checks = (format, weight.values.view(torch.int8), weight.scale, weight.block_scales), "test_faketensor"
    torch.library.opcheck(
        torch.ops.radial_attn.unpack_weight, (*own, None, weight.group, torch.half), test_utils=checks
    )
    if format == "int8":
        arguments = torch.randn(5, 64), *own, weight.group, None
        torch.library.opcheck(torch.ops.radial_attn.quantized_linear, arguments, test_utils=checks)


@pytest.mark.parametrize(("format", "most"), [("MXFP8", 0.04), ("NVFP4", 0.15)])
def test_a_block_format_pads_the_tokens_and_hands_over_its_scales(monkeypatch, format, most):
    """No CPU has these products, so each is replaced by that of the operands which comfy-kitchen unpacks."""

    def unpacked_product(a, b, *others):
        *scales, bias, dtype = others
        unpack = getattr(comfy_kitchen, f"dequantize_{format.lower()}")
        return nn.functional.linear(unpack(a, *scales[::2], dtype), unpack(b, *scales[1::2], dtype), bias)

    monkeypatch.setattr(comfy_kitchen, f"scaled_mm_{format.lower()}", unpacked_product)
    layer = QuantizedLinear(products._trial_weight(torch.randn(32, 64), format, False), nn.Linear(1, 32).bias)
    want, layer.quantizes_inputs = layer(inputs := 50 * torch.randn(3, 7, 64)), True
    assert 0 < error(layer(inputs), want) < most and torch.equal(layer(0 * inputs)[0, 0], layer.bias)


def offloaded_by_group(model):
    model.enable_group_offload(CPU, num_blocks_per_group=1)


@pytest.mark.parametrize(
    ("change", "format", "cause"),
    [
        (id, "int4", "must be 'int8' or 'fp8'"),
        (lambda model: model.blocks[1].float(), "fp8", "need bfloat16 weights"),
        (lambda model: accelerate.cpu_offload(model, CPU), "int8", "before you turn that on"),
        (offloaded_by_group, "int8", "before you turn that on"),
        (lambda model: model.blocks[1].to(torch.float8_e4m3fn), "int8", "torch.float8_e4m3fn weights again"),
        (lambda model: delattr(model, "blocks"), "int8", "has no list of blocks"),
    ],
)
def test_what_cannot_be_quantised_is_refused_and_left_as_it_is(change, format, cause):
    change(model := wan()[0])
    with pytest.raises(InputError, match=cause):
        radial_attn.quantize_linears(model, format, device="cpu")
    assert not names_of_quantized(model)


@pytest.mark.filterwarnings("ignore:radial_attn")
def test_bench_gives_each_format_the_sixteen_bit_weights(monkeypatch):
    found = []
    monkeypatch.setattr(denoising, "why_not_fast", lambda *_: None)
    for name in (rows := ["balanced-int8-linears", "balanced-fp8", "fast-fp8"]):
        monkeypatch.setitem(denoising.VARIANTS, name, denoising.VARIANTS[name]._replace(compiled=False))
    monkeypatch.setattr(denoising, "apply", lambda model, **k: found.append(model) or radial_attn.apply(model, **k))
    result = denoising.measure_model(tiny_preset("wan2.1-14b"), rows, CPU, torch.bfloat16, id)
    assert [run.variant for run in result.runs] == ["stock", *rows] and found[1] is found[2]
    assert [model.blocks[0].attn1.to_q.format for model in found] == ["int8", "fp8", "fp8"]


def test_fp8_under_its_own_name():
    fp8.quantize_linears(model := wan()[0], CPU)
    assert model.blocks[0].attn1.to_q.format == "fp8"


@pytest.mark.parametrize(
    ("format", "arch", "cuda", "cause"),
    [
        ("int8", 75, "13.0", "of sm80 (RTX 30 series, A100) or later, not sm75"),
        ("fp8", 86, "13.0", "of sm89"),
        ("NVFP4", 90, "13.0", "of sm100"),
        ("int8", 86, "12.8", "built for CUDA 13 or later, not 12.8"),
        ("MXFP8", 120, "13.0", "CUDA kernels are not loaded"),
        ("fp8", 89, "12.8", None),
    ],
)
def test_a_slow_back_end_is_named(monkeypatch, format, arch, cuda, cause):
    monkeypatch.setattr(products, "arch_of", lambda _: arch)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(comfy_kitchen.registry, "_disabled", {"cuda"})
    fault = products.why_not_fast.__wrapped__(format, CPU, torch.bfloat16, by_row=False)
    assert cause in fault if cause else fault is None


@both_formats
@pytest.mark.parametrize("fault", ["no bias", "one row's scale"])
def test_the_trial_notices_a_wrong_product(monkeypatch, format, fault):
    def wrong(inputs, weight, bias, right=products.product):
        if fault == "no bias":
            return right(inputs, weight, None)
        return right(inputs, replace(weight, scale=weight.scale[0].repeat(len(bias), 1)), bias)

    monkeypatch.setattr(products, "product", wrong)
    assert "wrong results" in products.why_trial_fails(format, CPU, torch.bfloat16, by_row=True)


def test_a_files_fp8_is_summed_in_float32_as_in_comfyui():
    weight, inputs = products._trial_weight(torch.randn(16, 32), "fp8", by_row=False), torch.randn(3, 32).bfloat16()
    graph = make_fx(lambda inputs: products.product(inputs, weight, None))(inputs).graph
    (call,) = graph.find_nodes(op="call_function", target=torch.ops.aten._scaled_mm.default)
    assert not call.normalized_arguments(None, normalize_to_only_use_kwargs=True).kwargs["use_fast_accum"]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 77, 160_001])  # the last has more than 2**31 outputs
@pytest.mark.parametrize(("format", "most"), [("int8", 0.02), ("fp8", 0.04), ("MXFP8", 0.04), ("NVFP4", 0.15)])
@pytest.mark.parametrize("by_row", [False, True])
def test_wans_widest_layer_on_a_gpu(format, most, by_row, tokens):
    fault = products.why_not_fast(format, torch.device("cuda"), torch.bfloat16, by_row)
    if fault and "need an NVIDIA GPU" in fault:
        pytest.skip(fault)
    assert fault is None
    weight = products._trial_weight(torch.randn(13824, 5120, device="cuda"), format, by_row)
    layer = QuantizedLinear(weight, nn.Parameter(torch.randn(13824).cuda().bfloat16()))
    inputs = torch.randn(tokens, 5120, device="cuda", dtype=torch.bfloat16)
    want, layer.quantizes_inputs = layer(inputs[-64:]).float(), True
    assert error(layer(inputs)[-64:], want) < most

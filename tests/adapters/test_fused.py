"""Fused blocks compute what diffusers' do, in fewer passes, and step aside for code that they do not know.

Most tests fuse a model that is not quantised, in float32, where rounding hides no mistake.
"""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from diffusers.models.transformers import transformer_hunyuan_video, transformer_hunyuan_video15, transformer_wan
from torch.utils._python_dispatch import TorchDispatchMode

import radial_attn
from radial_attn.adapters.diffusers import chunked_layers, stock_code
from radial_attn.adapters.linears.api import quantized
from radial_attn.adapters.linears.fusing import fuse_blocks
from tests import tiny
from tests.adapters.features import first_block_cache, group_offload, load_lora, sequential_offload
from tests.adapters.oracle import SPARSE, assert_same, distance, generate, inputs_for

pytest.importorskip("comfy_kitchen")
pytestmark = pytest.mark.filterwarnings("ignore:on a CPU", "ignore:Mismatch dtype")
CPU = torch.device("cpu")
SMALL = {"frames": 2, "rows": 3, "columns": 5}
MODELS = {
    "wan": tiny.wan_transformer,
    "wan-image": functools.partial(tiny.wan_transformer, image_dim=tiny.WIDTH, added_kv_proj_dim=32),
    "wan-by-token": functools.partial(tiny.wan_transformer, cross_attn_norm=False),
    "vace": lambda: tiny.wan_vace().transformer,
    "hunyuan": tiny.hunyuan_transformer,
    "hunyuan-image": functools.partial(tiny.hunyuan_transformer, image_condition_type="token_replace"),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def build(name, device="cpu", dtype=torch.float32, **config):
    """A model whose norms have weights that matter, and a function that runs it on a batch of two."""
    torch.manual_seed(0)
    model = MODELS[name](**config)
    for path, weight in model.named_parameters():
        weight += torch.randn_like(weight) / 2 if "norm" in path and weight.dim() == 1 else 0
    inputs = inputs_for(model.to(device, dtype), **SMALL, text=(9, 20))
    inputs["timestep"] *= torch.tensor([1, 0.1], device=device)
    if name == "wan-by-token":
        inputs["timestep"] = 999 * torch.rand(2, 30, device=device)
    if name == "wan-image":
        inputs["encoder_hidden_states"] = torch.randn(2, 512, tiny.WIDTH).to(device, dtype)
        inputs["encoder_hidden_states_image"] = torch.randn(2, 3, tiny.WIDTH).to(device, dtype)
    return model, lambda model: model(**inputs).sample


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def fused_calls(run, model):
    """How many modulations and rotations comfy-kitchen makes in a forward."""
    with Operators() as seen:
        run(model)
    return seen.names.count("adaln"), seen.names.count("apply_rope1") + seen.names.count("rms_rope1")


@pytest.mark.parametrize(("name", "calls"), list(zip(MODELS, [(4, 4)] * 3 + [(4, 8), (5, 4), (1, 4)], strict=True)))
def test_fused_blocks_equal_diffusers(name, calls):
    model, run = build(name)
    want, block = run(model), (model.transformer_blocks if "hunyuan" in name else model.blocks)[0]
    signature = inspect.signature(block.forward)
    fuse_blocks(model, CPU)
    assert_same(run(model), want)
    assert inspect.signature(block.forward) == signature
    assert fused_calls(run, model) == calls


@pytest.mark.parametrize("name", ["wan", "hunyuan"])
def test_quantising_fuses_and_copies_keep_it_with_their_own_weights(name):
    model, run = build(name)
    assert fused_calls(run, model) == (0, 0)
    radial_attn.quantize_linears(model, device="cpu")
    want, copies = run(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for weight in model.parameters():
        weight.zero_()
    with torch.inference_mode():
        assert all(torch.equal(run(other), want) and min(fused_calls(run, other)) == 4 for other in copies)
    for mode in (torch.enable_grad(), torch.autocast("cpu")):
        with mode:
            assert fused_calls(run, copies[0]) == (0, 0)


@pytest.mark.parametrize(("format", "rounds"), [("int8", True), ("int8", False), ("fp8", True)])
def test_a_layer_applies_gelu(format, rounds):
    layer, inputs = quantized(torch.nn.Linear(32, 16).bfloat16(), format, CPU), torch.randn(5, 32).bfloat16()
    layer.quantizes_inputs = rounds
    assert torch.equal(layer(inputs, gelu=True), layer(torch.nn.functional.gelu(inputs, approximate="tanh")))


@pytest.mark.parametrize("name", ["wan", "hunyuan"])
def test_a_hook_on_any_layer_sees_what_it_would_in_diffusers(name):
    model, run = build(name, num_layers=1)
    radial_attn.quantize_linears(model, device="cpu")
    layers = {path: layer for path, layer in model.named_modules() if "blocks.0." in path and "refiner" not in path}
    want, seen = {}, {}

    def record(into, path):
        return layers[path].register_forward_hook(lambda _, args, out: into.update({path: (*args[:1], out)}))

    hooks = [record(want, path) for path in layers]
    with torch.enable_grad():  # which runs diffusers' code
        run(model)
    for hook in hooks:
        hook.remove()
    for path in want:
        with record(seen, path):
            run(model)
    torch.testing.assert_close(seen, want, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("name", ["wan", "hunyuan"])
def test_a_users_processor_gets_the_rotary_embedding(name):
    model, run = build(name)
    want, attention = run(model), model.blocks[0].attn1 if name == "wan" else model.transformer_blocks[0].attn
    given = []

    class Own(type(attention.processor)):
        def __call__(self, attn, states, encoder_hidden_states, attention_mask, image_rotary_emb=None):
            given.append((attn, len(image_rotary_emb)))
            return super().__call__(attn, states, encoder_hidden_states, attention_mask, image_rotary_emb)

    fuse_blocks(model, CPU)
    attention.set_processor(Own())
    assert_same(run(model), want)
    assert given == [(attention, 2)]


def test_a_block_with_other_code_runs_that(monkeypatch):
    model, run = build("wan")
    fuse_blocks(model, CPU)
    want, stock = run(model), transformer_wan.WanTransformerBlock.forward
    with monkeypatch.context() as patch:
        patch.setitem(stock_code.CHECKSUMS, "WanTransformerBlock", {0})  # as in a later diffusers
        assert fused_calls(run, model) == (0, 4)
    monkeypatch.setattr(type(model.blocks[0]), "forward", functools.wraps(stock)(lambda _, states, *others: states))
    assert distance(run(model), want) > 0.1


def test_a_later_diffusers_is_not_slower_in_silence(monkeypatch, recwarn):
    fuse_blocks(build("hunyuan-image")[0], CPU)
    assert not [warning for warning in recwarn if "unfused" in str(warning.message)]
    for name in ("WanTransformerBlock", "WanAttnProcessor"):
        monkeypatch.setitem(stock_code.CHECKSUMS, name, {0})
    with pytest.warns(UserWarning, match="changed WanAttnProcessor and WanTransformerBlock, whose arithmetic"):
        radial_attn.quantize_linears(build("wan")[0], device="cpu")


@pytest.mark.parametrize("name", stock_code.CHECKSUMS)
def test_this_diffusers_has_the_code_that_we_know(name):
    kind = (vars(transformer_wan) | vars(transformer_hunyuan_video) | vars(transformer_hunyuan_video15))[name]
    assert stock_code.checksum(getattr(kind, "forward", kind.__call__).__code__) in stock_code.CHECKSUMS[name]


@pytest.mark.parametrize("chunk_first", [True, False])
def test_chunks_are_fused_and_undoing_them_leaves_the_fusion(monkeypatch, chunk_first):
    monkeypatch.setattr(chunked_layers, "_FEWEST_TOKENS", 15)
    model, run = build("wan-by-token")
    want, undo = run(model), radial_attn.chunk_blocks(model) if chunk_first else None
    fuse_blocks(model, CPU)
    with undo or radial_attn.chunk_blocks(model):
        assert_same(run(model), want)
        assert fused_calls(run, model) == (8, 4)
    assert fused_calls(run, model) == (4, 4)


@pytest.mark.parametrize("feature", [load_lora, group_offload, sequential_offload, first_block_cache])
def test_with_the_patch_and_another_feature(feature, recwarn):
    plain, fused = tiny.wan(), tiny.wan()
    fuse_blocks(fused.transformer, CPU)
    for pipe in (plain, fused):
        feature(pipe)
        radial_attn.apply(pipe, **SPARSE)
    size = {"height": 64, "width": 96, "num_frames": 37}
    with Operators() as seen:
        found = generate(fused, **size)
    assert_same(found, generate(plain, **size), 1e-5)
    assert {"adaln", "apply_rope1"} <= set(seen.names) and not [w for w in recwarn if "radial_attn" in str(w.message)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["wan", "wan-by-token", "hunyuan"])
def test_the_cuda_kernels_err_no_more_than_diffusers(name, dtype):
    exact, run = build(name, "cuda", attention_head_dim=128)
    want, (model, run) = run(exact), build(name, "cuda", dtype, attention_head_dim=128)
    stock = run(model)
    fuse_blocks(model, model.device)
    assert min(fused_calls(run, model)) == 4 and distance(run(model), want) < 1.5 * distance(stock, want)

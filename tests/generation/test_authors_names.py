"""Every variant of every transformer, as a file and as a LoRA, under the names of its authors and of ComfyUI."""

import copy
import json
from functools import partial
from types import SimpleNamespace

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from radial_attn.errors import InputError
from radial_attn.families import PRESETS
from radial_attn.generation.loading.checkpoint import read_checkpoint
from radial_attn.generation.loading.lora.adapter import Lora, load_loras
from radial_attn.generation.loading.weights.model_file import ModelFile
from tests import tiny, tiny_newer
from tests.authors import as_authors
from tests.generation.weights import distinct
from tests.single_files import json_tensor, write_gguf, write_safetensors

FIXED_POSITIONS = {"mixins.pos_embed.freqs_sin": torch.ones(2), "transformer.position_embeddings.weight": torch.ones(2)}
NOISE_LEVELS = {"model_sampling.sigmas": torch.ones(2)}
LEARNED_POSITIONS = {"use_learned_positional_embeddings": True, "sample_width": 4, "sample_height": 4}
# By name: its transformer, keywords of `as_authors`, the prefix in its files, and tensors that come with them.
VARIANTS = {
    "wan": (tiny.wan_transformer, {}, "", {}),
    "wan-i2v": (lambda: tiny.wan_i2v().transformer, {}, "model.diffusion_model.", NOISE_LEVELS),
    "wan-flf2v": (lambda: tiny.wan_flf2v().transformer, {}, "", {}),
    "wan-5b": (partial(tiny.wan_transformer, in_channels=48, out_channels=48), {}, "model.", {}),
    "wan-vace": (lambda: tiny.wan_vace().transformer, {}, "", {}),
    "hunyuan": (partial(tiny.hunyuan_transformer, mlp_ratio=2.0), {}, "", {}),
    "hunyuan-comfyui": (tiny.hunyuan_transformer, {"comfyui": True}, "model.model.", {}),
    "hunyuan-i2v": (partial(tiny.hunyuan_transformer, image_condition_type="token_replace"), {}, "", {}),
    "hunyuan-33": (
        partial(tiny.hunyuan_transformer, in_channels=9, guidance_embeds=False, image_condition_type="latent_concat"),
        {"comfyui": True}, "diffusion_model.", {},
    ),
    "hunyuan1.5": (lambda: tiny.hunyuan15(use_meanflow=True).transformer, {}, "", {}),
    "hunyuan1.5-comfyui": (lambda: tiny.hunyuan15(use_meanflow=True).transformer, {"comfyui": True}, "", {}),
    "mochi": (lambda: tiny.mochi().transformer, {}, "", {}),
    "cogvideox": (lambda: tiny.cogvideox().transformer, {}, "model.diffusion_model.", FIXED_POSITIONS),
    "cogvideox-comfyui": (lambda: tiny.cogvideox().transformer, {"comfyui": True}, "", {}),
    "cogvideox-i2v": (lambda: tiny.cogvideox(**LEARNED_POSITIONS, sample_frames=1).transformer, {}, "", {}),
    "cogvideox1.5": (lambda: tiny.cogvideox(patch_size_t=2, ofs_embed_dim=16).transformer, {}, "", {}),
    "ltx": (lambda: tiny.ltx().transformer, {}, "model.diffusion_model.", {}),
    "ltx2": (tiny.seeded(tiny_newer.ltx2_transformer), {}, "model.diffusion_model.", {}),
    "ltx2.3": (tiny.seeded(partial(tiny_newer.ltx2_transformer, later=True)), {}, "model.diffusion_model.", {}),
    "kandinsky5": (lambda: tiny_newer.kandinsky5().transformer, {}, "", {}),
    "minimax-h3": (
        tiny_newer.minimax_h3_transformer, {}, "",
        {"rope.inv_freq": torch.ones(2), "blocks.0.attn.comfy_attention.config": json_tensor({"attention": "a"})},
    ),
}  # fmt: skip


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request):
    build, names, prefix, more = VARIANTS[request.param]
    return SimpleNamespace(model=distinct(build()), names=names, prefix=prefix, more=more)


def loaded(model, path):
    """What `--transformer` makes of a file, in a checkpoint whose transformer is like `model`."""
    folder, kind = path.parent / "model", type(model).__name__
    model.save_config(folder / "transformer")
    for name in ("model_index.json", "vae/config.json", "scheduler/scheduler_config.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps({"transformer": ["diffusers", kind]}))
    checkpoint = read_checkpoint(str(folder))
    return ModelFile.checked("transformer", (path,), checkpoint).load(checkpoint, torch.float32)


def unpacked(model):
    state = {name: tensor for name, tensor in model.state_dict().items() if not name.endswith("scale_bits")}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            state[f"{name}.weight"] = (layer(torch.eye(layer.in_features)) - layer(torch.zeros(1, layer.in_features))).T
    return state


def test_every_family_with_a_preset_is_among_the_variants():
    named = {name.split("-")[0] for name in VARIANTS}
    assert all(name.split("-")[0] in named or name.startswith("wan") for name in PRESETS)


def test_a_file_gives_the_folders_weights(variant, tmp_path):
    tensors = {**as_authors(variant.model, **variant.names), **variant.more}
    prefixed = {name if "model_sampling" in name else variant.prefix + name: t for name, t in tensors.items()}
    save_file(prefixed, tmp_path / "a.safetensors")
    model = loaded(variant.model, tmp_path / "a.safetensors")
    torch.testing.assert_close(model.state_dict(), variant.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("packing", ["fp8", "gguf"])
def test_packed_weights_are_split_and_reordered_with_their_scales(variant, tmp_path, packing):
    tensors, path = as_authors(variant.model, **variant.names), tmp_path / f"a.{packing.replace('fp8', 'safetensors')}"
    write = (
        write_gguf if packing == "gguf" else partial(write_safetensors, fp8=torch.float8_e4m3fn, scale="weight_scale")
    )
    meant = write(tensors, path, rename=str)
    got = as_authors(variant.model, unpacked(loaded(variant.model, path)), **variant.names)
    torch.testing.assert_close(got, meant, atol=1e-3 if packing == "gguf" else 1e-6, rtol=0)


def lora_of_every_layer(model, key_of, halves=("lora_A.weight", "lora_B.weight"), **names):
    """The file's tensors, and by weight what it adds. Layers of one width share their `A`, as joined ones must."""
    generator = torch.Generator().manual_seed(1)
    layers = {f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    downs = {layer.in_features: torch.randn(2, layer.in_features, generator=generator) for layer in layers.values()}
    ups = {name: torch.randn(layer.out_features, 2, generator=generator) for name, layer in layers.items()}
    whole, tensors = as_authors(model, **names), {}
    for name, up in as_authors(model, ups, **names).items():
        key = key_of(name.removesuffix(".weight"))
        tensors |= {f"{key}.{halves[0]}": downs[whole[name].shape[1]].clone(), f"{key}.{halves[1]}": up}
    return tensors, {name: up @ downs[layers[name].in_features] for name, up in ups.items()}


def merged_changes(model, path):
    model, lora = copy.deepcopy(model), Lora(path, 1.0)
    before = copy.deepcopy(model.state_dict())
    lora.check(model)
    load_loras(SimpleNamespace(transformer=model), (lora,))
    model.fuse_lora()
    after = {name.replace(".base_layer", ""): weight for name, weight in model.state_dict().items()}
    return {name: after[name] - weight for name, weight in before.items() if not torch.equal(after[name], weight)}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "key_of",
    [lambda layer: f"diffusion_model.{layer}", lambda layer: f"lora_unet_{layer.replace('.', '_')}"],
    ids=["dots", "underscores"],
)
def test_a_lora_of_every_layer_gives_the_merged_model(variant, tmp_path, key_of):
    tensors, want = lora_of_every_layer(variant.model, key_of, **variant.names)
    save_file(tensors, tmp_path / "a.safetensors")
    torch.testing.assert_close(merged_changes(variant.model, tmp_path / "a.safetensors"), want, atol=1e-5, rtol=0)


def test_diffsynths_lora_for_minimax_h3_is_head_by_head_as_in_diffusers(tmp_path):
    model, halves = (
        tiny_newer.minimax_h3_transformer(attention_head_dim=128),
        ("lora_A.default.weight", "lora_B.default.weight"),
    )
    tensors, want = lora_of_every_layer(model, str, halves, head_by_head=True)
    save_file(tensors, tmp_path / "a.safetensors")
    torch.testing.assert_close(merged_changes(model, tmp_path / "a.safetensors"), want, atol=1e-5, rtol=0)
    theirs, layer = diffusers.MiniMaxH3ModularPipeline.lora_state_dict(tensors), "transformer_blocks.1.attn.to_k"
    down, up = (theirs[f"transformer.{layer}.lora_{half}.weight"] for half in "AB")
    torch.testing.assert_close(up @ down, want[f"{layer}.weight"])


@pytest.mark.parametrize("head_by_head", [False, True])
def test_the_order_of_minimax_h3s_joined_rows_is_told_from_their_sizes(tmp_path, head_by_head):
    model = distinct(tiny_newer.minimax_h3_transformer(num_attention_heads=8))
    for name, weight in model.state_dict().items():
        if name.endswith(("to_q.weight", "to_k.weight", "to_v.weight")):  # each head, and V, have sizes of their own
            weight *= torch.linspace(0.8, 1.2, 8).repeat_interleave(16)[:, None] * (0.6 if "to_v" in name else 1)
    save_file(as_authors(model, head_by_head=head_by_head), tmp_path / "a.safetensors")
    torch.testing.assert_close(loaded(model, tmp_path / "a.safetensors").state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("build", "key", "cause"),
    [
        (tiny_newer.minimax_h3_transformer, "adaln_t_table", "a pruned MiniMax-H3"),
        (tiny_newer.minimax_h3_transformer, "blocks.0.attn.to_gate_compress.weight", "trained with VSA"),
        (tiny.wan_transformer, "blocks.0.self_attn.attn_op.local_attn.proj_l.weight", "where the model's is"),
        (tiny.wan_transformer, "ref_conv.weight", "no place for 1 of its tensors"),
        (tiny.wan_transformer, "blocks.0.attn1.to_q.weight", "twice"),
        (VARIANTS["mochi"][0], "blocks.2.mod_x.weight", "no place for 1 of its tensors"),
        (VARIANTS["ltx"][0], "guidance_vae_scale.weight", "no place for 1 of its tensors"),  # diffusers would drop it
    ],
)
def test_a_tensor_with_no_place_is_refused_by_name(tmp_path, build, key, cause):
    save_file({**as_authors(model := build()), key: torch.ones(32, 32)}, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=cause) as refusal:
        loaded(model, tmp_path / "a.safetensors")
    assert key in str(refusal.value)

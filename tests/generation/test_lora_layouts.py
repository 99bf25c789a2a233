"""The same change of weights, as each trainer writes it. The layers' names are those of the models' authors."""

import json
import math
import re
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file

from radial_attn.errors import InputError
from radial_attn.generation.loading.lora.adapter import Lora, load_loras
from tests import tiny
from tests.adapters.oracle import assert_same, forward

RANK = 2
# The authors' name for a layer, and the diffusers layers that its rows became.
WAN = {
    "blocks.0.self_attn.q": ["blocks.0.attn1.to_q"],
    "blocks.1.self_attn.o": ["blocks.1.attn1.to_out.0"],
    "blocks.1.cross_attn.k": ["blocks.1.attn2.to_k"],
    "blocks.1.cross_attn.v_img": ["blocks.1.attn2.add_v_proj"],
    "blocks.0.ffn.0": ["blocks.0.ffn.net.0.proj"],
    "blocks.0.ffn.2": ["blocks.0.ffn.net.2"],
    "time_projection.1": ["condition_embedder.time_proj"],
    "text_embedding.2": ["condition_embedder.text_embedder.linear_2"],
    "head.head": ["proj_out"],
}
VACE = {
    "vace_blocks.1.self_attn.v": ["vace_blocks.1.attn1.to_v"],
    "vace_blocks.0.after_proj": ["vace_blocks.0.proj_out"],
}
REFINER = "txt_in.individual_token_refiner.blocks.0", "context_embedder.token_refiner.refiner_blocks.0"
DOUBLE, SINGLE = "transformer_blocks.0", "single_transformer_blocks.0"
HUNYUAN = {
    "double_blocks.0.img_attn_qkv": [f"{DOUBLE}.attn.to_{x}" for x in "qkv"],
    "double_blocks.0.txt_attn_qkv": [f"{DOUBLE}.attn.add_{x}_proj" for x in "qkv"],
    "double_blocks.0.txt_attn_proj": [f"{DOUBLE}.attn.to_add_out"],
    "double_blocks.0.img_mlp.fc1": [f"{DOUBLE}.ff.net.0.proj"],
    "double_blocks.0.txt_mod.linear": [f"{DOUBLE}.norm1_context.linear"],
    "single_blocks.0.linear1": [*(f"{SINGLE}.attn.to_{x}" for x in "qkv"), f"{SINGLE}.proj_mlp"],
    "single_blocks.0.linear2": [f"{SINGLE}.proj_out"],
    "single_blocks.0.modulation.linear": [f"{SINGLE}.norm.linear"],
    f"{REFINER[0]}.self_attn_qkv": [f"{REFINER[1]}.attn.to_{x}" for x in "qkv"],
    "guidance_in.mlp.0": ["time_text_embed.guidance_embedder.linear_1"],
    "final_layer.linear": ["proj_out"],
}
COMFY = {
    "img_attn_qkv": "img_attn.qkv", "txt_attn_qkv": "txt_attn.qkv", "self_attn_qkv": "self_attn.qkv",
    "txt_attn_proj": "txt_attn.proj", "mlp.fc1": "mlp.0", "mod.linear": "mod.lin",
    "modulation.linear": "modulation.lin", "guidance_in.mlp.0": "guidance_in.in_layer",
}  # fmt: skip
MODELS = {
    "wan": (tiny.wan_i2v, WAN),
    "vace": (tiny.wan_vace, VACE),
    "hunyuan": (lambda: tiny.hunyuan(mlp_ratio=2.0), HUNYUAN),
}


def comfy(layer):
    return re.sub("|".join(map(re.escape, COMFY)), lambda found: COMFY[found[0]], layer)


# For each trainer: a layer's key, the names of its halves, and whether it stores an alpha.
AB, DOWN_UP = ("lora_A.weight", "lora_B.weight"), ("lora_down.weight", "lora_up.weight")
TRAINERS = {
    "comfyui": (lambda layer: f"diffusion_model.{comfy(layer)}", DOWN_UP, True),
    "kijai": (lambda layer: f"diffusion_model.{comfy(layer)}", DOWN_UP, False),
    "lightx2v": (lambda layer: layer, DOWN_UP, True),
    "diffusion-pipe": (lambda layer: f"diffusion_model.{layer}", AB, False),
    "diffusion-pipe-hunyuan": (lambda layer: f"transformer.{layer}", AB, False),
    "diffsynth": (lambda layer: layer, ("lora_A.default.weight", "lora_B.default.weight"), False),
    "diffsynth-prefixed": (
        lambda layer: f"pipe.dit.{layer}",
        ("lora_A.default.weight", "lora_B.default.weight"),
        False,
    ),
    "musubi": (lambda layer: f"lora_unet_{layer.replace('.', '_')}", DOWN_UP, True),
    "peft": (lambda layer: f"base_model.model.{layer}", AB, False),
}


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def changes(pipe, *loras):
    """What the LoRAs add to each of the transformer's weights, by merging them."""
    model = pipe.transformer
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    for lora in loras:
        lora.check(model)
    load_loras(pipe, loras)
    if getattr(model, "peft_config", None):
        model.fuse_lora()
    after = {name.replace(".base_layer", ""): weight for name, weight in model.state_dict().items()}
    return {name: after[name] - weight for name, weight in before.items() if not torch.equal(after[name], weight)}


def saved(folder, tensors, scale=1.0, metadata=None, name="lora"):
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / f"{name}.safetensors", metadata)
    return Lora(folder / f"{name}.safetensors", scale)


def assert_changes(got, want):
    assert got.keys() == want.keys()
    for name in want:
        torch.testing.assert_close(got[name], want[name].reshape(got[name].shape), atol=1e-5, rtol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("model", MODELS)
def test_a_trainers_file_changes_the_right_weights(tmp_path, model, trainer):
    (build, layers), (key_of, halves, has_alpha) = MODELS[model], TRAINERS[trainer]
    pipe, tensors, want = build(), {}, {}
    for number, (layer, targets) in enumerate(layers.items()):
        shapes = [pipe.transformer.get_submodule(target).weight.shape for target in targets]
        rank, rows = RANK + number % 2, [shape[0] for shape in shapes]
        down, up = noise(rank, shapes[0][1]) + number, noise(sum(rows), rank)
        tensors |= {f"{key_of(layer)}.{half}": tensor for half, tensor in zip(halves, (down, up), strict=True)}
        tensors |= {f"{key_of(layer)}.alpha": torch.tensor(number + 1)} if has_alpha else {}
        change = 0.5 * ((number + 1) / rank if has_alpha else 1) * up @ down
        want |= {f"{target}.weight": part for target, part in zip(targets, change.split(rows), strict=True)}
    assert_changes(changes(pipe, saved(tmp_path, tensors, 0.5, {"ss_network_alpha": "64"})), want)


def test_the_differences_in_an_extracted_wan_lora_are_added_at_its_strength(tmp_path):
    differences = {
        "blocks.0.self_attn.q.diff_b": ("blocks.0.attn1.to_q.bias", noise(32)),
        "blocks.0.self_attn.norm_k.diff": ("blocks.0.attn1.norm_k.weight", noise(32)),
        "blocks.1.norm3.diff": ("blocks.1.norm2.weight", noise(32)),
        "blocks.1.norm3.diff_b": ("blocks.1.norm2.bias", -noise(32)),
        "blocks.1.diff_m": ("blocks.1.scale_shift_table", noise(1, 6, 32)),
        "head.diff_m": ("scale_shift_table", noise(1, 2, 32)),
        "head.head.diff": ("proj_out.weight", noise(64, 32)),
    }
    tensors = {key: tensor for key, (_, tensor) in differences.items()}
    down, up = noise(RANK, 16, 1, 2, 2), noise(32, RANK, 1, 1, 1)
    tensors |= {"patch_embedding.lora_down.weight": down, "patch_embedding.lora_up.weight": up}
    want = {**dict(differences.values()), "patch_embedding.weight": up.flatten(1) @ down.flatten(1)}
    lora = saved(tmp_path, {f"diffusion_model.{key}": tensor for key, tensor in tensors.items()}, -2.0)
    assert_changes(changes(tiny.wan(), lora), {name: -2 * change for name, change in want.items()})


def test_hunyuans_fused_biases_are_split_and_its_last_modulation_is_swapped(tmp_path):
    down, up, bias = noise(RANK, 32), noise(64, RANK).to(torch.float8_e4m3fn), noise(96)
    tensors = {
        "final_layer.adaLN_modulation.1.lora_down.weight": down,
        "final_layer.adaLN_modulation.1.lora_up.weight": up,
        "double_blocks.0.img_attn.qkv.diff_b": bias,
        "single_blocks.0.norm.key_norm.diff": noise(16),
    }
    shift, scale = (up.float() @ down).chunk(2)
    want = {"norm_out.linear.weight": torch.cat([scale, shift]), f"{SINGLE}.attn.norm_k.weight": noise(16)}
    want |= {f"{DOUBLE}.attn.to_{x}.bias": part for x, part in zip("qkv", bias.chunk(3), strict=True)}
    assert_changes(changes(tiny.hunyuan(), saved(tmp_path, tensors)), want)


PEFT = {"r": RANK, "lora_alpha": 6, "alpha_pattern": {"attn1.to_k": 1}}
DOWN, UP = noise(RANK, 32), noise(32, RANK)
PAIR = {
    f"transformer.blocks.0.attn1.to_{x}.{half}": t.clone() for x in "qk" for half, t in zip(AB, (DOWN, UP), strict=True)
}


@pytest.mark.parametrize(
    ("place", "config", "scales"),
    [
        ("lora_adapter_metadata", {f"transformer.{name}": value for name, value in PEFT.items()}, (3, 0.5)),
        ("lora_config", {"r": RANK, "lora_alpha": 8}, (4, 4)),
        ("alpha", 1, (0.5, 0.5)),
        ("transformer.lora_alpha", 6, (3, 3)),
        ("adapter_config.json", {**PEFT, "use_rslora": True}, (6 / math.sqrt(RANK), 1 / math.sqrt(RANK))),
        ("lora_config.json", {"step": 9, "lora_params": {"lora_rank": RANK, "lora_alpha": 1}}, (0.5, 0.5)),
    ],
)
def test_alpha_from_the_metadata_or_a_file_beside(tmp_path, place, config, scales):
    beside = place.endswith(".json")
    (tmp_path / (place if beside else "lora_config.json")).write_text(json.dumps(config if beside else {"alpha": 99}))
    lora = saved(tmp_path, PAIR, metadata=None if beside else {place: json.dumps(config)})
    want = {f"blocks.0.attn1.to_{x}.weight": scale * UP @ DOWN for x, scale in zip("qk", scales, strict=True)}
    assert_changes(changes(tiny.wan(), lora), want)
    assert ("config_sha256" in lora.to_dict()) == beside


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_bias": True}])
def test_a_lora_that_diffusers_saved_gives_what_diffusers_loads(tmp_path, options):
    donor, stock, pipe = (tiny.wan() for _ in range(3))
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=["to_v", "net.2"], init_lora_weights=False, **options)
    donor.transformer.add_adapter(config)
    weights = peft.get_peft_model_state_dict(donor.transformer)
    donor.save_lora_weights(tmp_path, weights, transformer_lora_adapter_metadata=config.to_dict())
    stock.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    load_loras(pipe, (Lora(Path(tmp_path, "pytorch_lora_weights.safetensors"), 1.0),))
    assert_same(forward(pipe.transformer, frames=2), forward(stock.transformer, frames=2))


def halves(layer, down=DOWN, up=UP):
    return {f"{layer}.{half}": tensor.clone() for half, tensor in zip(AB, (down, up), strict=True)}


def test_a_bare_alpha_gives_way_to_the_layers_own(tmp_path):
    lora = saved(tmp_path, PAIR | {"transformer.blocks.0.attn1.to_q.alpha": torch.tensor(4)}, metadata={"alpha": "1"})
    want = {"blocks.0.attn1.to_q.weight": 2 * UP @ DOWN, "blocks.0.attn1.to_k.weight": UP @ DOWN}
    assert_changes(changes(tiny.wan(), lora), want)


def test_mochis_trainer_keeps_its_alphas_in_the_metadata(tmp_path):
    tensors = {"blocks.0.attn.proj_x.lora_A": DOWN, "blocks.0.attn.proj_x.lora_B": UP}
    metadata = {"kwargs": json.dumps({"qkv_proj_lora_alpha": 8, "out_proj_lora_alpha": 1})}
    want = {"transformer_blocks.0.attn1.to_out.0.weight": UP @ DOWN / RANK}
    assert_changes(changes(tiny.mochi(), saved(tmp_path, tensors, metadata=metadata)), want)


def test_an_image_to_video_lora_runs_on_a_text_model_without_its_layers_for_the_picture(tmp_path):
    extra = halves("blocks.0.cross_attn.k_img") | {"patch_embedding.diff": noise(32, 36, 1, 2, 2)}
    with pytest.warns(UserWarning, match="2 layers of the LoRA"):
        assert len(changes(tiny.wan(), saved(tmp_path, PAIR | extra))) == 2


def test_a_text_to_video_lora_changes_the_videos_channels_of_an_image_model(tmp_path):
    difference = noise(32, 16, 1, 2, 2)
    want = {"patch_embedding.weight": torch.cat([difference, torch.zeros(32, 20, 1, 2, 2)], 1)}
    assert_changes(changes(tiny.wan_i2v(), saved(tmp_path, {"patch_embedding.diff": difference})), want)


def test_a_layers_name_does_not_match_those_that_end_in_it(tmp_path):
    pipe = tiny.hunyuan()
    load_loras(pipe, (saved(tmp_path, halves("transformer.proj_out", up=noise(16, RANK))),))
    assert [name for name, part in pipe.transformer.named_modules() if hasattr(part, "lora_A")] == ["proj_out"]


@pytest.mark.parametrize(
    ("key", "part", "layer"),
    [
        ("text_encoder.layers.1.mlp.up_proj", "text_encoder", "layers.1.mlp.up_proj"),
        (
            "text_encoders.llama.transformer.model.layers.0.self_attn.q_proj",
            "text_encoder",
            "layers.0.self_attn.q_proj",
        ),
        ("lora_te2_text_model_encoder_layers_1_mlp_fc1", "text_encoder_2", "encoder.layers.1.mlp.fc1"),
    ],
)
def test_a_text_encoders_part_is_merged_into_it(tmp_path, key, part, layer):
    pipe, down, up = tiny.hunyuan(), noise(RANK, 16), noise(16, RANK) + 1
    (weight,) = (weight for name, weight in getattr(pipe, part).named_parameters() if name.endswith(f"{layer}.weight"))
    want, lora = weight + 0.5 * up @ down, saved(tmp_path, halves(key, down, up), 0.5)
    lora.check(pipe.transformer, others={part: getattr(pipe, part)})
    load_loras(pipe, (lora,))
    torch.testing.assert_close(weight, want)


@pytest.mark.parametrize(
    ("extra", "metadata", "cause"),
    [
        (halves("blocks.7.self_attn.q"), {}, "1 of its layers, such as blocks.7.self_attn.q, are not in this model"),
        (halves("vace_blocks.0.self_attn.q"), {}, "such as vace_blocks.0.self_attn.q, are not in this model"),
        (halves("text_encoder.x"), {}, "such as x, are not in this model"),
        (halves("blocks.0.to_gate_compress"), {}, "trained with VSA"),
        ({"blocks.0.attn1.proj_l.weight": UP}, {}, "trained with SLA"),
        (halves("blocks.0.self_attn.q"), {}, "several adapters for blocks.0.attn1.to_q"),
        ({"head.head.set_weight": UP}, {}, "replaces whole layers"),
        ({"blocks.0.self_attn.norm_q.diff_b": noise(32)}, {}, "which has none here"),
        ({"blocks.0.ffn.0.diff": noise(32, 8)}, {}, "other sizes"),
        ({"transformer.blocks.0.attn1.to_q.lora_magnitude_vector": noise(32)}, {}, "lacks the magnitudes"),
        ({}, {"alpha": "auto"}, "its alpha cannot be read"),
        ({}, {"lora_config": '{"init_lora_weights": "pissa"}'}, "changes the model's own weights"),
    ],
)
def test_a_lora_that_would_run_in_part_or_wrongly_is_refused(tmp_path, extra, metadata, cause):
    with pytest.raises(InputError, match=cause):
        saved(tmp_path, PAIR | extra, metadata=metadata).check(tiny.wan_transformer())

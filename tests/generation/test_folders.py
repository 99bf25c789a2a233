"""A checkpoint's folder whose files hold more, or other things, than its libraries would load."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from radial_attn.errors import InputError
from radial_attn.generation.loading.checkpoint import read_checkpoint
from radial_attn.generation.loading.components import load_model
from tests import tiny
from tests.authors import as_authors
from tests.generation.weights import SCALED, TOKENIZER, assert_weights, stored_once
from tests.single_files import json_tensor

FILES = {
    "transformer": "transformer/diffusion_pytorch_model.safetensors",
    "vae": "vae/diffusion_pytorch_model.safetensors",
    "text_encoder": "text_encoder/model.safetensors",
}


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved("wan"), tmp_path / "model"))


def load(folder, part):
    return load_model(read_checkpoint(str(folder)), part, torch.float32)


def add(folder, part, tensors):
    own = {name: tensor.clone() for name, tensor in load_file(folder / FILES[part]).items()}
    save_file(own | tensors, folder / FILES[part], {"format": "pt"})


@pytest.mark.parametrize("container", ["safetensors", "bin"])
@pytest.mark.parametrize(
    ("part", "key", "cause"),
    [
        ("transformer", "blocks.2.attn1.to_q.weight", "no place for 1 of its tensors"),
        ("vae", "decoder.alpha_out.weight", "no place for 1 of its tensors"),
        ("text_encoder", "encoder.block.1.layer.0.layer_norm.weight", "no place for 1 of its tensors"),
    ],
)
def test_a_tensor_with_no_place_is_refused_by_name(folder, container, part, key, cause):
    add(folder, part, {key: torch.ones(2)})
    if container == "bin":
        file = folder / FILES[part]
        torch.save(load_file(file), file.with_name("pytorch_model.bin") if "text" in part else file.with_suffix(".bin"))
        file.unlink()
    with pytest.raises(InputError, match=f"the {part} of .*{cause}") as refusal:
        load(folder, part)
    assert key in str(refusal.value)


def test_the_command_makes_no_video_from_a_transformer_with_a_block_too_many(generate, folder):
    save_file(tiny.wan_transformer(num_layers=3).state_dict(), folder / FILES["transformer"])
    result = generate(model=folder)
    assert (
        result.status == 1 and "no place for 27 of its tensors, such as blocks.2." in result.err and not result.videos
    )


@pytest.mark.parametrize("part", ["text_encoder", "transformer"])
def test_scaled_weights_are_unpacked(folder, part):
    more = TOKENIZER if part == "text_encoder" else {}
    meant = SCALED(stored_once(getattr(tiny.wan(seed=5), part)), folder / FILES[part], more=more)
    assert_weights(load(folder, part), meant)


@pytest.mark.parametrize("part", FILES)
def test_a_file_under_its_authors_names_loads(folder, part):
    save_file(as_authors(model := getattr(tiny.wan(seed=5), part)), folder / FILES[part])
    assert_weights(load(folder, part), stored_once(model))


def test_tensors_that_cannot_change_the_video_are_passed_over(folder):
    add(folder, "text_encoder", {**TOKENIZER, "lm_head.weight": torch.ones(2, 2)})
    add(folder, "transformer", {"blocks.0.attn2.norm_added_q.weight": torch.ones(32)})
    add(folder, "transformer", {"blocks.0.attn1.comfy_attention.config": json_tensor({"attention": "a"})})
    for part in ("text_encoder", "transformer"):
        assert_weights(load(folder, part), stored_once(getattr(tiny.wan(), part)))


def test_an_int8_text_encoder_is_refused(folder):
    layer = "encoder.block.0.layer.0.SelfAttention.q"
    add(folder, "text_encoder", {f"{layer}.weight": torch.ones(8, 16).char(), f"{layer}.weight_scale": torch.ones(())})
    with pytest.raises(InputError, match=f"{layer} is quantised in another way"):
        load(folder, "text_encoder")

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

LAYER = "blocks.0.attn1.to_v"


def write_lora(path, layer=LAYER, width=32):
    generator = torch.Generator().manual_seed(0)
    down, up = torch.randn(2, width, generator=generator), torch.randn(width, 2, generator=generator)
    Path(path).parent.mkdir(exist_ok=True)
    save_file({f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": up}, path)


def test_a_lora_changes_the_video_however_it_is_named(generate):
    write_lora("loras/style.safetensors")
    styled = generate("--lora loras/style.safetensors").frames
    assert not np.array_equal(styled, generate().frames)
    assert np.array_equal(styled, generate("--lora loras").frames)
    write_lora("loras/other.safetensors", width=8)
    assert np.array_equal(styled, generate("--lora loras --lora-name style.safetensors").frames)


def test_each_expert_gets_its_own_lora_at_the_given_scale(generate):
    write_lora("high.safetensors")
    write_lora("low.safetensors", "blocks.1.attn1.to_q")
    (pipe,) = generate("--lora high.safetensors --lora-2 low.safetensors --lora-scale 0.5", model="wan22").pipes
    for expert, layer in ((pipe.transformer, LAYER), (pipe.transformer_2, "blocks.1.attn1.to_q")):
        scales = {name: list(part.scaling.values()) for name, part in expert.named_modules() if hasattr(part, "lora_A")}
        assert scales == {layer: [0.5]}
    assert "the second takes --lora-2" in generate("--lora high.safetensors", model="wan22").err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora absent.safetensors", "no LoRA file"),
        ("--lora nobody/nothing --lora-name x.safetensors", "could not be fetched"),
        ("--lora .", "choose with --lora-name"),
        ("--lora-name wide.safetensors", "give that too"),
        ("--lora wide.safetensors", "other sizes"),
        ("--lora foreign.safetensors", "none of the model's layers"),
        ("--lora cut.safetensors", "cannot read the LoRA"),
        ("--lora pickled.bin", "not a .safetensors file"),
        ("--lora-2 wide.safetensors", "takes no --lora-2"),
    ],
)
def test_a_bad_lora_is_refused_before_weights_load(generate, flags, cause):
    write_lora("wide.safetensors", width=48)
    write_lora("foreign.safetensors", "single_transformer_blocks.0.attn.to_q")
    Path("cut.safetensors").write_bytes(Path("wide.safetensors").read_bytes()[:-9])
    Path("pickled.bin").touch()
    generate(flags).assert_refused(cause)

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.generation.loras import LAYER, write_lora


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


def strengths(model):
    """By layer, the scale of each active adapter."""
    layers = {name: part for name, part in model.named_modules() if hasattr(part, "lora_A")}
    return {name: [part.scaling[a] for a in part.active_adapters if a in part.scaling] for name, part in layers.items()}


@pytest.mark.parametrize(
    ("flags", "first", "second"),
    [
        ("--lora a --lora b", [1, 1], None),
        ("--lora a --lora-scale 0.5 --lora b --lora-scale -2", [0.5, -2], None),
        ("--lora a --lora-scale 0.5 --lora-scale 3", [3], None),
        ("--lora a --lora b --lora-2 b --lora-scale 0.5", [0.5, 0.5], [0.5]),
        ("--lora-2 a --lora-2-scale 2 --lora-2 a --lora-2-scale 4 --lora b --lora-scale 3", [3], [2, 4]),
        ("--lora both --lora-name high.safetensors --lora-2 both --lora-2-name low.safetensors", [1], [1]),
        (
            "--lora a/x.safetensors --lora both --lora-name high.safetensors --lora-name low.safetensors",
            [1, 1, 1],
            None,
        ),
    ],
)
def test_several_loras_each_with_its_strength_and_expert(generate, flags, first, second):
    for path in ("a/x", "b/x", "both/high", "both/low"):
        write_lora(f"{path}.safetensors")
    (pipe,) = generate(flags, model="wan22").pipes
    assert (strengths(pipe.transformer).get(LAYER), strengths(pipe.transformer_2).get(LAYER)) == (first, second)


def test_hunyuan_video_15_takes_a_lora_though_its_pipeline_has_no_loader(generate):
    write_lora("a.safetensors", layer := "transformer_blocks.0.attn.to_v")
    (pipe,) = generate("--lora a.safetensors --lora-scale 0.5 --steps 1", model="hunyuan15").pipes
    assert strengths(pipe.transformer) == {layer: [0.5]}


def test_two_loras_add_up(generate):
    write_lora("a.safetensors")
    twice = generate("--lora a.safetensors --lora a.safetensors --lora-scale 0.25 --lora-scale 0.5").frames.astype(int)
    near, far = (
        np.abs(twice - generate("--lora a.safetensors --lora-scale", s).frames).mean() for s in ("0.75", "0.5")
    )
    assert near < far / 10


def test_one_file_for_both_experts_and_files_whose_names_say_that_they_are_swapped(generate):
    write_lora("x_LOW_fp16.safetensors")
    one = load_file("x_LOW_fp16.safetensors")
    both = {
        key.replace("transformer.blocks.0", f"diffusion_model.transformer_{n + 1}.blocks.{n}"): tensor.clone()
        for n in range(2)
        for key, tensor in one.items()
    }
    save_file(both, "both.safetensors")
    (pipe,) = generate("--lora both.safetensors", model="wan22").pipes
    assert [*strengths(pipe.transformer), *strengths(pipe.transformer_2)] == [LAYER, "blocks.1.attn1.to_v"]
    assert "is for the low-noise expert" in generate("--lora x_LOW_fp16.safetensors", model="wan22").err
    assert "noise expert" not in generate("--lora-2 x_LOW_fp16.safetensors", model="wan22").err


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
        ("--lora-2 .", "choose with --lora-2-name"),
        ("--lora wide.safetensors --lora-name x", "1 names for 0 of those"),
        ("--lora . --lora-name wide.safetensors --lora-scale nan", "finite"),
        ("--lora wide.safetensors --lora-2 wide.safetensors --lora-scale 1 --lora-scale 2", "--lora-2-scale"),
        ("--lora-2-scale 2", "give that too"),
        ("--lora half.safetensors", "lacks its B (up) tensor"),
        ("--lora odd.safetensors", "such as 'q.low_rank_left', are in an unknown layout"),
        ("--lora lokr.safetensors", "it is LoKr"),
        ("--lora other", "states a rank of 64"),
        ("--lora-2 wide.safetensors", "takes no --lora-2"),
    ],
)
def test_a_bad_lora_is_refused_before_weights_load(generate, flags, cause):
    write_lora("wide.safetensors", width=48)
    write_lora("foreign.safetensors", "single_transformer_blocks.0.attn.to_q")
    Path("cut.safetensors").write_bytes(Path("wide.safetensors").read_bytes()[:-9])
    for name, key in (("half", f"{LAYER}.lora_A.weight"), ("odd", "q.low_rank_left"), ("lokr", f"{LAYER}.lokr_w1")):
        save_file({key: torch.ones(2, 32)}, f"{name}.safetensors")
    write_lora("other/x.safetensors")
    Path("other/adapter_config.json").write_text('{"r": 64, "lora_alpha": 32}')
    Path("pickled.bin").touch()
    generate(flags).assert_refused(cause)

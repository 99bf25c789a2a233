"""The commands on folders that are laid out as the published checkpoints are."""

import shutil
import warnings
from importlib.metadata import requires
from pathlib import Path

import diffusers
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from diffusers.pipelines.hunyuan_video import pipeline_hunyuan_video_image2video
from packaging.requirements import Requirement
from safetensors.torch import load_file, save_file

import radial_attn
from radial_attn.families import FAMILIES, PRESETS
from radial_attn.generation.options import Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.job import make_job
from tests import tiny
from tests.published import PUBLISHED, edit_json, write_json

PROMPT = "a red fox, ᚠ"

# Height, width, frames, steps, guidance, flow shift and frame rate, in the authors' scripts and READMEs.
AUTHORS = {
    "wan2.1-1.3b": (480, 832, 81, 50, 5, 5, 16),
    "wan2.1-14b": (720, 1280, 81, 50, 5, 5, 16),
    "wan2.1-i2v-14b": (720, 1280, 81, 40, 5, 5, 16),
    "wan2.1-vace-1.3b": (480, 832, 81, 50, 5, 16, 16),
    "wan2.1-vace-14b": (720, 1280, 81, 50, 5, 16, 16),
    "wan2.2-a14b": (720, 1280, 81, 40, (4, 3), 12, 16),
    "wan2.2-i2v-a14b": (720, 1280, 81, 40, (3.5, 3.5), 5, 16),
    "wan2.2-5b": (704, 1280, 121, 50, 5, 5, 24),
    "hunyuan": (720, 1280, 129, 50, 6, 7, 24),
    "hunyuan-i2v": (720, 1280, 129, 50, 6, 7, 24),
    "hunyuan1.5": (480, 848, 121, 50, 6, 5, 24),
    "mochi": (480, 848, 163, 64, 6, 1, 30),
    "cogvideox": (480, 720, 49, 50, 6, None, 8),
    "ltx": (480, 704, 121, 40, 3, 1, 25),
    "ltx2": (512, 768, 121, 40, 3, 1, 24),
    "ltx2.3": (512, 768, 121, 30, 3, 1, 24),
    "kandinsky5": (512, 768, 121, 50, 5, 5, 24),
    "minimax-h3": (768, 1344, 124, 50, 1, 12, 24),
}
FIELDS = ("height", "width", "frames", "steps", "guidance", "shift", "fps")
# Where a preset follows diffusers' own pipeline or example for that checkpoint.
DIFFUSERS = {
    "wan2.1-1.3b": {"shift": 3},
    "wan2.1-vace-1.3b": {"shift": 3},
    "wan2.1-vace-14b": {"shift": 5},
    "mochi": {"guidance": 4.5},
    "ltx": {"height": 512, "frames": 161, "steps": 50},
}


def planned(model, **flags):
    return make_job(Options.of(model=model, device="cpu", **flags), Ranks())


def true_ids(folder, text):
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    return [*sentencepiece.SentencePieceProcessor(str(folder / "spiece.model")).encode(text), 1]


def test_every_preset_has_a_stand_in():
    assert PUBLISHED.keys() == AUTHORS.keys() == PRESETS.keys()


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_runs_with_its_own_weights_and_token_ids(generate, media, stand_in, monkeypatch, name):
    # Older releases look for this token of Llama's, which the stand-in numbers differently.
    monkeypatch.setitem(pipeline_hunyuan_video_image2video.DEFAULT_PROMPT_TEMPLATE, "double_return_token_id", 3)
    folder, published = stand_in(name), PUBLISHED[name]
    result = generate("--dense-steps 0", published.flags, model=Path(name), prompt=["--prompt", PROMPT])
    assert result.frames.std() > 0 and f"on {name}:" in result.out and "drops every space" not in result.err
    (pipe,) = result.pipes
    tokenizer = getattr(pipe.tokenizer, "tokenizer", pipe.tokenizer)  # Kandinsky's is in a processor
    assert tokenizer(PROMPT).input_ids == true_ids(folder / "tokenizer", PROMPT)
    assert tokenizer.padding_side == ("left" if name.startswith("ltx2") else "right")
    assert torch.equal(
        pipe.text_encoder.get_input_embeddings().weight,
        tiny.seeded(published.stand_in)().text_encoder.get_input_embeddings().weight,
    )
    assert pipe.scheduler.config.keys() >= published.scheduler.keys()


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_agrees_with_the_published_config_and_its_authors(name):
    published, preset = PUBLISHED[name], PRESETS[name]
    assert (preset.checkpoint, preset.vae_stride) == (published.repository, published.vae_stride)
    assert {key: preset.config.get(key) for key in published.transformer} == published.transformer
    assert FAMILIES[published.index["transformer"][1]].preset_for(published.transformer, published.index).name == name
    shipped = published.scheduler.get("flow_shift", published.scheduler.get("shift"))
    assert preset.shift is None or preset.published_shift == shipped
    ours = {field: getattr(preset, field) for field in FIELDS} | {"shift": preset.shift or shipped}
    ours |= {"guidance": (preset.guidance, preset.guidance_2)} if preset.guidance_2 else {}
    assert ours == dict(zip(FIELDS, AUTHORS[name], strict=True)) | DIFFUSERS.get(name, {})


def test_only_the_33_channel_hunyuan_takes_a_guidance_of_1():
    config = {"in_channels": 33, "guidance_embeds": False, "image_condition_type": "latent_concat"}
    assert FAMILIES["HunyuanVideoTransformer3DModel"].preset_for(config).guidance == 1


@pytest.mark.parametrize(("name", "key", "authors"), [("hunyuan", "shift", 7), ("wan2.2-a14b", "flow_shift", 12)])
def test_a_distilled_checkpoint_keeps_its_own_shift(cli, copy_of, name, key, authors):
    folder = copy_of(name)
    assert planned(folder).schedule.changes == {key: authors}
    edit_json(folder / "scheduler" / "scheduler_config.json", **{key: 17.0})
    assert planned(folder).schedule.changes == {key: 17}
    assert planned(folder, flow_shift=2.0).schedule.changes == {key: 2}


def test_finetune_and_compare_read_hunyuans_prompt_whole(finetune, cli, stand_in, monkeypatch):
    folder, seen, forward = stand_in("hunyuan"), [], transformers.LlamaModel.forward
    monkeypatch.setattr(
        transformers.LlamaModel, "forward", lambda self, **inputs: seen.append(inputs) or forward(self, **inputs)
    )
    assert finetune("--steps 1", model=folder).status == 0
    assert cli("compare --prompt cat --height 32 --width 32 --frames 5 --steps 1 --model", folder).status == 0
    space = tokenizers.Tokenizer.from_file(str(folder / "tokenizer" / "tokenizer.json")).token_to_id("Ġ")
    assert [space in inputs["input_ids"] for inputs in seen] == [True] * 6


def test_apply_warns_of_a_tokenizer_that_loses_spaces(stand_in):
    folder = stand_in("hunyuan")
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    if pipe.tokenizer(PROMPT).input_ids == true_ids(folder / "tokenizer", PROMPT):
        pytest.skip("this transformers reads the tokenizer as it is saved")
    with pytest.warns(UserWarning, match="drops every space.*PreTrainedTokenizerFast"):
        radial_attn.apply(pipe)
    pipe.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, subfolder="tokenizer")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        radial_attn.apply(pipe)
    assert pipe.tokenizer(PROMPT).input_ids == true_ids(folder / "tokenizer", PROMPT)


@pytest.mark.parametrize(("dtype", "unread"), [("bfloat16", "plain"), ("float32", "bf16")])
def test_the_variant_that_suits_the_dtype_is_read(generate, copy_of, dtype, unread):
    folder = copy_of("mochi")
    files = [path for path in folder.glob("*/diffusion_pytorch_model*") if ("bf16" in path.name) == (unread == "bf16")]
    for path in files:
        path.write_text("This file must not be read.")
    assert files and generate("--frames 7 --dtype", dtype, model=folder).status == 0
    for path in files:
        path.unlink()
    other = "float32" if dtype == "bfloat16" else "bfloat16"
    assert generate("--frames 7 --dtype", other, model=folder).status == 0  # the only one that is there


@pytest.mark.parametrize(
    ("part", "weight"),
    [("text_encoder", "shared.weight"), ("transformer", "proj_out.bias"), ("vae", "post_quant_conv.weight")],
)
def test_a_weight_that_is_not_in_the_files_is_an_error(generate, saved, tmp_path, part, weight):
    folder = Path(shutil.copytree(saved("wan"), tmp_path / "model"))
    (file,) = (folder / part).glob("*.safetensors")
    kept = {
        name: tensor.clone() for name, tensor in load_file(file).items() if name != weight and "embed_tok" not in name
    }
    save_file(kept, file, {"format": "pt"})
    result = generate(model=folder)
    assert result.status == 1 and not Path("output.mp4").exists()
    assert f"error: the {part} of" in result.err and "would run with random weights" in result.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"_class_name": "WanCausalDMDPipeline"}, "has no WanCausalDMDPipeline: that class is another project's"),
        ({"_class_name": "WanFuturePipeline", "_diffusers_version": "9.0.0"}, "saved with 9.0.0; upgrade diffusers"),
    ],
)
def test_an_unknown_pipeline_class_gets_its_true_cause(generate, copy_of, change, cause):
    folder = copy_of("wan2.1-1.3b")
    edit_json(folder / "model_index.json", **change)
    generate(model=folder).assert_refused(cause)


def test_a_large_model_on_a_cpu_is_warned_of_before_any_weights_are_read(cli, copy_of):
    folder = copy_of("wan2.1-14b")
    write_json(folder / "transformer" / "config.json", PUBLISHED["wan2.1-14b"].transformer)
    with pytest.warns(UserWarning, match="wan2.1-14b will run on the CPU"):
        planned(folder)


@pytest.mark.parametrize("how", ["index", "folder"])
@pytest.mark.parametrize(("absent", "boundary"), [("transformer", 1.01), ("transformer_2", 0)])
def test_either_expert_may_be_absent_if_it_has_no_step(generate, copy_of, absent, boundary, how):
    folder = copy_of("wan2.2-a14b")
    edit_json(folder / "model_index.json", boundary_ratio=boundary)
    want = generate("--pattern radial --steps 8", model=folder).frames
    shutil.rmtree(folder / absent)
    edit_json(folder / "model_index.json", **({absent: [None, None]} if how == "index" else {}))
    result = generate("--pattern radial --steps 8", model=folder)
    assert np.array_equal(result.frames, want) and "5 of 8 sparse" in result.out
    edit_json(folder / "model_index.json", boundary_ratio=0.875)
    generate("--pattern radial --steps 8", model=folder).assert_refused(f"has no {absent}, which would take")


def test_a_plain_install_reads_spiece_files_and_leaves_triton_to_torch():
    needs = {need.name: need for need in map(Requirement, requires("radial-attn")) if "extra" not in str(need.marker)}
    assert {"sentencepiece", "protobuf"} <= needs.keys() and "triton" not in needs
    releases = ["4.57.6", "5.0.0", "5.1.0", "5.2.0", "5.3.0"]
    assert list(needs["transformers"].specifier.filter(releases)) == ["4.57.6", "5.3.0"]

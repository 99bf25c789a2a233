"""Text encoders, image encoders and VAEs as ComfyUI keeps them, and whole checkpoints in one file."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import diffusers
import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import radial_attn
from radial_attn.generation.loading.checkpoint import read_checkpoint
from radial_attn.generation.loading.components import load_model
from radial_attn.generation.loading.weights.model_file import ModelFile
from tests import tiny, tiny_newer
from tests.authors import as_authors
from tests.generation.weights import SCALED, TOKENIZER, assert_weights, distinct, stored_once
from tests.published import edit_json
from tests.single_files import write_gguf

CLIP_EXTRAS = {"text_projection.weight": torch.ones(16, 16), "logit_scale": torch.ones(())}


def umt5():
    config = transformers.UMT5Config(vocab_size=260, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    return distinct(transformers.UMT5EncoderModel(config))


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return distinct(transformers.LlamaModel(transformers.LlamaConfig(**{**tiny._LANGUAGE, **sizes})))


def under(prefix, state):
    """Releases of transformers differ in whether a model's own names have this prefix."""
    return {prefix + name.removeprefix(prefix): tensor.clone() for name, tensor in state.items()}


@pytest.fixture
def load(saved, tmp_path):
    """What the command makes of a file, in a checkpoint that has only the config of a component like `model`."""

    def run(model, path, dtype=torch.float32):
        folder, is_vae = shutil.copytree(saved("wan"), tmp_path / "model"), isinstance(model, diffusers.ModelMixin)
        name, library = ("vae", "diffusers") if is_vae else ("text_encoder", "transformers")
        shutil.rmtree(folder / name)
        (model.save_config if is_vae else model.config.save_pretrained)(folder / name)
        edit_json(folder / "model_index.json", **{name: [library, type(model).__name__]})
        checkpoint = read_checkpoint(str(folder))
        return ModelFile.checked(name, (path,), checkpoint).load(checkpoint, dtype)

    return run


@pytest.mark.parametrize("scale", ["scale_weight", "weight_scale"])
def test_comfyuis_scaled_umt5(load, tmp_path, scale):
    meant = SCALED(stored_once(model := umt5()), tmp_path / "a.safetensors", scale=scale, more=TOKENIZER)
    assert_weights(load(model, tmp_path / "a.safetensors"), meant)


def test_umt5_under_the_names_of_wans_authors(load, tmp_path):
    save_file(as_authors(model := umt5()), tmp_path / "a.safetensors")
    assert_weights(load(model, tmp_path / "a.safetensors"), stored_once(model))


def llama_cpp_names(architecture):
    return partial(gguf.get_tensor_name_map(architecture, 2).get_name, try_suffixes=(".weight",))


def test_umt5_as_gguf(load, tmp_path):
    path, names = tmp_path / "a.gguf", llama_cpp_names(gguf.MODEL_ARCH.T5ENCODER)
    meant = write_gguf(stored_once(model := umt5()), path, rename=names, writer=gguf.GGUFWriter(path, "t5encoder"))
    assert_weights(load(model, path), meant, atol=1e-3)


def test_llama_as_gguf_has_its_rotary_pairs_put_back(load, tmp_path):
    model, path = llama(), tmp_path / "a.gguf"
    state = under("model.", model.state_dict()) | {"lm_head.weight": torch.ones(260, 32)}
    for name in state:
        if heads := {"q_proj": 4, "k_proj": 2}.get(name.split(".")[-2]):
            first, second = state[name].view(heads, 2, -1, 32).unbind(1)
            state[name] = torch.stack([first, second], 2).flatten(0, 2)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    write_gguf(state, path, rename=llama_cpp_names(gguf.MODEL_ARCH.LLAMA), writer=writer)
    assert_weights(load(model, path), model.state_dict(), atol=5e-3)


def test_a_gguf_tensor_takes_back_the_shape_that_comfyuis_converter_noted(load, tmp_path):
    model, path = distinct(tiny.wan().vae), tmp_path / "a.gguf"
    state, writer = model.state_dict(), gguf.GGUFWriter(path, "wan")
    writer.add_array("comfy.gguf.orig_shape.quant_conv.weight", list(state["quant_conv.weight"].shape))
    write_gguf({**state, "quant_conv.weight": state["quant_conv.weight"].view(4, 256)}, path, rename=str, writer=writer)
    assert_weights(load(model, path), state, atol=5e-3)


HUNYUAN_VAE = partial(
    diffusers.AutoencoderKLHunyuanVideo, block_out_channels=(2, 2, 4, 4), layers_per_block=1, norm_num_groups=1
)
VAES = {
    "wan2.1": (partial(diffusers.AutoencoderKLWan, base_dim=2), False),
    "wan2.1-shallow": (lambda: tiny.wan().vae, False),
    "wan2.2": (lambda: tiny.wan_ti2v().vae, False),
    "hunyuan": (HUNYUAN_VAE, False),
    "hunyuan-comfyui": (HUNYUAN_VAE, True),
    "hunyuan1.5": (lambda: tiny.hunyuan15().vae, False),
}


@pytest.mark.parametrize("name", VAES)
def test_a_vae(load, tmp_path, name):
    build, comfyui = VAES[name]
    save_file(as_authors(model := distinct(build()), comfyui=comfyui), tmp_path / "a.safetensors")
    assert_weights(load(model, tmp_path / "a.safetensors"), model.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_text_encoder_takes_the_precisions_that_its_folder_does(saved, dtype):
    checkpoint = read_checkpoint(str(saved("wan")))
    file = ModelFile.checked("text_encoder", (saved("wan") / "text_encoder" / "model.safetensors",), checkpoint)
    ours, theirs = file.load(checkpoint, dtype), load_model(checkpoint, "text_encoder", dtype)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def without_weights(pipe):
    """Save the pipeline as `whole`, and as `bare` with its configs and tokenizers alone."""
    pipe.save_pretrained("whole")
    shutil.copytree("whole", "bare", ignore=shutil.ignore_patterns("*.safetensors"))


def assert_same_video(generate, files, *flags):
    result = generate(files, *flags, model=Path("bare"))
    assert np.array_equal(result.frames, generate(*flags, model=Path("whole")).frames) and result.frames.std() > 0
    assert "not read" not in result.err


def test_wan_from_comfyuis_files_alone(generate, media):
    pipe = tiny.wan_i2v()
    pipe.text_encoder.load_state_dict(SCALED(stored_once(pipe.text_encoder), "t.safetensors", more=TOKENIZER), False)
    save_file(as_authors(pipe.transformer), "m.safetensors")
    save_file(as_authors(pipe.vae), "v.safetensors")
    extras = {"vision_model.embeddings.position_ids": torch.arange(9), "visual_projection.weight": torch.ones(4, 16)}
    save_file(under("vision_model.", pipe.image_encoder.state_dict()) | extras, "i.safetensors")
    without_weights(pipe)
    files = "--transformer m.safetensors --text-encoder t.safetensors --image-encoder i.safetensors --vae v.safetensors"
    assert_same_video(generate, files, "--image a.png")


def test_hunyuan_from_comfyuis_files_alone(generate):
    pipe = tiny.hunyuan()
    head = {"lm_head.weight": torch.ones(260, 16)}
    pipe.text_encoder.load_state_dict(SCALED(pipe.text_encoder.state_dict(), "t.safetensors", "model.", more=head))
    save_file(under("text_model.", pipe.text_encoder_2.state_dict()) | CLIP_EXTRAS, "c.safetensors")
    save_file(under("model.model.", as_authors(pipe.transformer, comfyui=True)), "m.safetensors")
    save_file(as_authors(pipe.vae, comfyui=True), "v.safetensors")
    without_weights(pipe)
    files = (
        "--transformer m.safetensors --text-encoder t.safetensors --text-encoder-2 c.safetensors --vae v.safetensors"
    )
    assert_same_video(generate, files)
    wrong = generate("--text-encoder c.safetensors", model=Path("whole"))
    wrong.assert_refused("it is no LlamaModel")


def test_llava_comes_in_two_files(generate, media):
    llava, files = distinct(tiny.hunyuan_i2v().text_encoder).model, "--image a.png --text-encoder t.safetensors"
    save_file(under("model.", llava.language_model.state_dict()), "t.safetensors")
    projector = under("multi_modal_projector.", llava.multi_modal_projector.state_dict())
    save_file(under("vision_model.", llava.vision_tower.state_dict()) | projector, "i.safetensors")
    (pipe,) = generate(files, "--image-encoder i.safetensors", model="hunyuan_i2v").pipes
    torch.testing.assert_close(pipe.text_encoder.model.state_dict(), llava.state_dict(), atol=0, rtol=0)
    generate(files, model="hunyuan_i2v").assert_refused("llava_llama3_vision.safetensors, as --image-encoder")
    generate("--image a.png --image-encoder i.safetensors", model="hunyuan_i2v").assert_refused("--text-encoder too")


def test_a_whole_checkpoint_in_one_file_serves_each_flag(generate):
    pipe = tiny.wan()
    tensors = under("model.diffusion_model.", as_authors(pipe.transformer)) | under("vae.", as_authors(pipe.vae))
    tensors |= under("text_encoders.umt5xxl.transformer.", stored_once(pipe.text_encoder))
    save_file(tensors | under("text_encoders.", TOKENIZER), "a.safetensors")
    without_weights(pipe)
    assert_same_video(generate, "--transformer a.safetensors --text-encoder a.safetensors --vae a.safetensors")
    assert "its text_encoder and vae are not read" in generate("--transformer a.safetensors").err


def test_ltx2s_file_and_lora_reach_its_connectors(generate, stand_in):
    donor = tiny_newer.ltx2(later=True, seed=3)
    connectors = as_authors(distinct(donor.connectors))
    tensors = {name if "projection" in name else f"model.diffusion_model.{name}": t for name, t in connectors.items()}
    tensors |= under("model.diffusion_model.", as_authors(donor.transformer))
    save_file(tensors, "a.safetensors", {"config": json.dumps({"transformer": {"rope_type": "split"}})})
    layer = "text_embedding_projection.video_aggregate_embed"
    lora = {f"{layer}.lora_A.weight": torch.ones(1, 48), f"{layer}.lora_B.weight": torch.ones(32, 1)}
    save_file(lora, "lora.safetensors")
    run = partial(generate, "--guidance 1", model=stand_in("ltx2.3"), size="--size 64x64x1")
    (pipe,) = run("--transformer a.safetensors --lora lora.safetensors --lora-scale 0.5").pipes
    donor.connectors.video_text_proj_in.weight.data += 0.5
    torch.testing.assert_close(pipe.connectors.state_dict(), donor.connectors.state_dict())

    for config, cause in (
        ({"transformer": {"rope_type": "interleaved"}}, "rope_type to 'interleaved', and this model has 'split'"),
        ({"vae": {"timestep_conditioning": True}}, "sets the vae's timestep_conditioning to True"),
    ):
        save_file(tensors, "b.safetensors", {"config": json.dumps(config)})
        run("--transformer b.safetensors").assert_refused(cause)
    save_file(lora, "in-context.safetensors", {"reference_downscale_factor": "2"})
    run("--lora in-context.safetensors").assert_refused("it is an IC-LoRA")


def test_python_takes_the_files_and_a_batch_tells_them_apart(cli, saved):
    Path("prompts.txt").write_text("cat")
    options = {"model": saved("wan"), "size": "32x32x1", "steps": 1, "device": "cpu", "vae": Path("v.safetensors")}
    for seed, made in ((1, 1), (1, 0), (2, 1)):
        save_file(as_authors(tiny.wan(seed=seed).vae), "v.safetensors")
        assert len(radial_attn.generation.generate_batch("prompts.txt", **options).made) == made


def test_a_wrong_file_is_refused_before_any_weights_load(generate):
    pipe = tiny.wan()
    save_file(as_authors(pipe.vae), "v.safetensors")
    save_file(as_authors(tiny.wan_ti2v().vae), "v22.safetensors")
    save_file(under("vae.", as_authors(pipe.vae)), "bundle.safetensors")
    SCALED(stored_once(pipe.text_encoder), "t.safetensors")
    kept = {name: t for name, t in load_file("t.safetensors").items() if not re.search("scale_weight", name)}
    save_file(kept, "no-scales.safetensors")
    for flags, cause in {
        "--text-encoder v.safetensors": "it is no UMT5EncoderModel",
        "--vae t.safetensors": "it is no AutoencoderKLWan",
        "--vae v22.safetensors": "give the file of this model's AutoencoderKLWan",
        "--text-encoder bundle.safetensors": "it holds no text_encoder, but only vae",
        "--text-encoder no-scales.safetensors": "its scale is not in the file",
        "--text-encoder-2 t.safetensors": "takes no --text-encoder-2",
        "--vae absent.safetensors": "there is no file",
        "--vae v.safetensors --min-recall 0.9 --save-calibration v.safetensors": "is also an input",
    }.items():
        generate(flags).assert_refused(cause)

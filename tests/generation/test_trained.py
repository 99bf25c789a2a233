"""FastWan's and TurboDiffusion's checkpoints, as tiny ones in the same layouts."""

import math
import pickle
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors.torch import save_file
from torch._dynamo.utils import counters

import radial_attn
from radial_attn import InputError
from radial_attn.generation.loading.weights.pth_file import read_pth
from radial_attn.generation.options import Options
from radial_attn.generation.ranks import Ranks
from radial_attn.generation.request.job import make_job
from tests import tiny, trained
from tests.adapters.oracle import assert_same, forward
from tests.published import edit_json, hub_folder

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
SHAPE = 5, 6, 7
CALL = {"height": 96, "width": 112, "num_frames": 17, "guidance_scale": 1, "output_type": "latent"}
TEXT = torch.randn(1, 4, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
SMALL = "--device cpu --prompt cat --height 32 --width 32 --frames 5"


@pytest.fixture(scope="module")
def fastwan(saved, tmp_path_factory):
    folder = Path(shutil.copytree(saved("wan"), tmp_path_factory.mktemp("fastwan") / "model"))
    save_file(trained.as_fastwan(tiny.wan().transformer), folder / WEIGHTS, {"format": "pt"})
    edit_json(folder / "model_index.json", _class_name="WanDMDPipeline")
    return folder


@pytest.fixture(scope="module")
def turbo(tmp_path_factory):
    torch.save(trained.as_turbodiffusion(tiny.wan().transformer), path := tmp_path_factory.mktemp("turbo") / "a.pth")
    return path


@pytest.fixture
def sources(fastwan, turbo, saved):
    return {"vsa": {"model": fastwan}, "sla": {"model": saved("wan"), "transformer": turbo}}


@pytest.fixture
def load(sources):
    return lambda method: radial_attn.load_trained(**sources[method], dtype=torch.float32)


def planned(**options):
    return make_job(
        Options.of(device="cpu", **{"height": 32, "width": 32, "frames": 5, **options}), Ranks.from_environment()
    )


def by_formula(method, density, timesteps, sigmas, latents, generator):
    """The sampler's loop on a stock transformer, whose self-attention is replaced by the oracle."""
    model, stock, waiting = tiny.wan().transformer, F.scaled_dot_product_attention, []
    for block, layer in zip(model.blocks, trained.trained_layers(model, method), strict=True):
        block.attn1.register_forward_pre_hook(lambda _, args, layer=layer: waiting.append((layer, args[0])))

    def attention(query, key, value, **options):
        if not waiting:
            return stock(query, key, value, **options)
        (layer, states), (q, k, v) = waiting.pop(), (x.transpose(1, 2) for x in (query, key, value))
        if method == "sla":
            return trained.sla(q, k, v, layer, density).float().transpose(1, 2)
        return trained.vsa(q, k, v, layer(states).view(q.shape), SHAPE, density).float().transpose(1, 2)

    x = latents * sigmas[0]
    with torch.no_grad(), mock.patch.object(F, "scaled_dot_product_attention", attention):
        for timestep, sigma, following in zip(timesteps, sigmas, [*sigmas[1:], 0], strict=True):
            clean = x - sigma * model(x, torch.tensor([timestep]), TEXT).sample
            x = (1 - following) * clean + following * torch.randn(x.shape, generator=generator)
    return x


ANGLES = math.atan(80), 1.5, 1.4, 1.0


@pytest.mark.parametrize(
    ("method", "density", "timesteps", "sigmas"),
    [
        ("vsa", 0.2, [1000, 757, 522], [1, 28 / 37, 12 / 23]),
        ("sla", 0.1, [988, 932, 852, 608], [math.sin(t) / (math.sin(t) + math.cos(t)) for t in ANGLES]),
    ],
)
def test_a_whole_run_follows_the_authors_attention_and_sampler(load, sources, method, density, timesteps, sigmas):
    pipe, latents = load(method), torch.randn(1, 16, 5, 12, 14, generator=torch.Generator().manual_seed(1))
    handle = radial_attn.apply(pipe)
    planned(**sources[method]).schedule.share_noise(pipe.scheduler, torch.Generator().manual_seed(2))
    got = pipe(prompt_embeds=TEXT, latents=latents, num_inference_steps=len(timesteps), **CALL).frames
    assert_same(got, by_formula(method, density, timesteps, sigmas, latents, torch.Generator().manual_seed(2)), 1e-4)
    assert (handle.report().sparse_calls, handle.report().dense_calls) == (2 * len(timesteps), 0)


@pytest.mark.parametrize(("method", "steps"), [("vsa", 3), ("sla", 4)])
def test_the_command_needs_no_flag(cli, sources, method, steps):
    result = cli("generate", SMALL, [word for name, path in sources[method].items() for word in (f"--{name}", path)])
    assert result.frames.std() > 0 and "warning" not in result.err
    assert f"({method})" in result.out and f"{2 * steps} of {2 * steps} calls ran sparse" in result.out


def test_two_experts_from_an_image_start_from_more_noise(cli, media):
    pipe = tiny.wan22(in_channels=36)
    pipe.save_pretrained("model")
    edit_json(Path("model/model_index.json"), _class_name="WanImageToVideoPipeline", boundary_ratio=0.9)
    for name, model in (("A14B-high-720P.pth", pipe.transformer), ("A14B-low-720P.pth", pipe.transformer_2)):
        torch.save(trained.as_turbodiffusion(model), name)
    line = "generate", SMALL, "--model model --image a.png --transformer A14B-high-720P.pth"
    result = cli(*line, "--transformer-2 A14B-low-720P.pth")
    assert result.frames.std() > 0 and "8 of 8 calls ran sparse" in result.out and "warning" not in result.err
    assert result.pipes[0].scheduler.timesteps.tolist() == [996, 932, 852, 608]
    alone = cli(*line)
    assert alone.status == 1 and "one expert was trained with SLA and the other with dense attention" in alone.err
    with pytest.warns(UserWarning, match="is for the low-noise expert"):
        planned(model="model", image="a.png", transformer="A14B-low-720P.pth", transformer_2="A14B-low-720P.pth")


def test_the_seed_alone_decides_the_noise_of_every_step(load):
    radial_attn.apply(pipe := load("vsa"))
    call = {**CALL, "num_frames": 1, "prompt_embeds": TEXT, "num_inference_steps": 3}
    first, again, other = (pipe(generator=torch.Generator().manual_seed(n), **call).frames for n in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    with pytest.raises(InputError, match="num_inference_steps=3 and guidance_scale=1"):
        pipe(prompt_embeds=TEXT, **CALL)


def test_it_never_runs_without_its_method(load):
    model = load("vsa").transformer
    radial_attn.apply(model).remove()
    with pytest.raises(InputError, match=r"call radial_attn\.apply"):
        forward(model, frames=1)
    for setting in ({"pattern": "radial"}, {"pattern": "sla"}, {"quality": "best"}, {"dense_steps": 1}):
        with pytest.raises(InputError, match="trained with VSA"):
            radial_attn.apply(model, **setting)
    with pytest.raises(InputError, match="has no proj_l"):
        radial_attn.apply(tiny.wan_transformer(), pattern="sla")


@pytest.mark.filterwarnings("ignore:The `local_dir_use_symlinks`")
def test_apply_notices_the_weights_that_diffusers_dropped(fastwan, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    shutil.copytree(fastwan, hub_folder(tmp_path, "owner/fast"), dirs_exist_ok=True)
    alone = (WanTransformer3DModel.from_pretrained(name, subfolder="transformer") for name in (fastwan, "owner/fast"))
    for target in (WanPipeline.from_pretrained(fastwan), *alone):
        with pytest.raises(InputError, match=r"dropped its to_gate_compress weights; load it with radial_attn\.load_"):
            radial_attn.apply(target)


def test_a_saved_pipeline_keeps_its_weights_and_its_sampler(load, tmp_path):
    (pipe := load("sla")).save_pretrained(tmp_path)
    edit_json(tmp_path / "model_index.json", boundary_ratio=0.1)
    again = radial_attn.load_trained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(again.transformer.state_dict(), pipe.transformer.state_dict(), atol=0, rtol=0)
    assert type(again.scheduler) is type(pipe.scheduler) and again.config.boundary_ratio == 0.1


def test_a_pickled_pipeline_starts_from_the_same_noise(load):
    radial_attn.apply(pipe := load("sla"))
    call = {**CALL, "num_frames": 1, "prompt_embeds": TEXT, "num_inference_steps": 2}
    pipes = pipe, pickle.loads(pickle.dumps(pipe))
    assert torch.equal(*(own(generator=torch.Generator().manual_seed(0), **call).frames for own in pipes))


def rezipped(source, target, change=lambda name, content: content):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


def test_a_compressed_pth_with_transposed_storage_gives_the_same_weights(turbo, tmp_path):
    want = torch.load(turbo)
    torch.save({name: t.mT.contiguous().mT if t.dim() == 2 else t for name, t in want.items()}, tmp_path / "a.pth")
    rezipped(tmp_path / "a.pth", tmp_path / "b.pth")
    got = {name: weight.stored for name, weight in read_pth(tmp_path / "b.pth").items()}
    torch.testing.assert_close(got, want, atol=0, rtol=0)
    assert all(tensor.is_contiguous() for tensor in got.values())  # safetensors saves no other


def test_fastvideos_own_names_load(load, saved, tmp_path):
    want, state = load("sla").transformer.state_dict(), {}
    renames = "attn1.proj_l>attn1.attn_impl.proj_l attn1.to_>to_ attn1.norm_>norm_ to_out.0>to_out net.0.proj>fc_in "
    renames += "net.2>fc_out norm2>self_attn_residual_norm.norm time_embedder>time_embedder.mlp linear_1>fc_in "
    for name, tensor in want.items():
        for pair in (renames + "linear_2>fc_out time_proj>time_modulation.linear").split():
            name = name.replace(*pair.split(">"))
        state[name] = tensor
    save_file(state, file := tmp_path / "a.safetensors")
    got = radial_attn.load_trained(saved("wan"), transformer=file, dtype=torch.float32).transformer
    torch.testing.assert_close(got.state_dict(), want, atol=0, rtol=0)


@pytest.mark.parametrize("method", ["vsa", "sla"])
def test_one_graph_serves_all_layers_and_reads_nothing_on_the_host(load, method):
    torch._dynamo.reset()
    counters.clear()
    radial_attn.apply(model := load(method).transformer)
    want = forward(model, frames=5)
    for block in model.blocks:
        block.compile(backend="eager", fullgraph=True)
    assert_same(forward(model, frames=5), want)
    assert counters["stats"]["unique_graphs"] == 1


def test_the_index_decides_the_sampler_and_the_weights_decide_the_attention(fastwan, saved, tmp_path):
    def kind(**options):
        job = planned(**options)
        return job.settings.pattern, job.schedule.to_dict().get("name"), job.arguments["num_inference_steps"]

    folder = Path(shutil.copytree(fastwan, tmp_path / "model"))
    assert kind(model=saved("wan"), transformer=fastwan / WEIGHTS, scheduler="dmd") == ("vsa", "dmd", 3)
    edit_json(folder / "model_index.json", _class_name="WanPipeline")
    assert kind(model=folder) == ("vsa", None, 50)
    edit_json(folder / "model_index.json", _class_name="WanDMDPipeline")
    shutil.copy(saved("wan") / WEIGHTS, folder / WEIGHTS)
    assert kind(model=folder) == ("adaptive", "dmd", 3)


def test_a_model_on_the_hub_is_recognised_before_its_weights_are_downloaded(fastwan, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    shutil.copytree(fastwan, folder := hub_folder(tmp_path, "owner/fast"), dirs_exist_ok=True)
    (folder / WEIGHTS).unlink()
    names = mock.Mock(tensors=trained.as_fastwan(tiny.wan_transformer()))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [WEIGHTS, "vae/model.safetensors"])
    monkeypatch.setattr(
        huggingface_hub, "parse_safetensors_file_metadata", lambda _, file, **__: {WEIGHTS: names}[file]
    )
    assert planned(model="owner/fast").settings.pattern == "vsa"


def test_a_file_on_the_hub_is_recognised_once_it_is_downloaded(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    save_file(trained.as_turbodiffusion(tiny.wan_transformer()), hub_folder(tmp_path, "a/b") / "c.safetensors")
    job = planned(model=saved("wan"), transformer="hf://a/b/c.safetensors")
    assert (job.settings.pattern, job.settings.dense_steps, job.arguments["guidance_scale"]) == ("sla", 0, 1)
    assert planned(model=saved("wan"), transformer="hf://a/b/c.safetensors", density=0.01).settings.pattern == "sla"


def test_a_files_header_says_which_method_a_density_is_for_before_its_download(saved, monkeypatch):
    headers = {"sla": trained.as_turbodiffusion(tiny.wan_transformer()), "dense": tiny.wan_transformer().state_dict()}
    monkeypatch.setattr(
        huggingface_hub, "parse_safetensors_file_metadata", lambda _, f, **__: mock.Mock(tensors=headers[Path(f).stem])
    )
    for name, cause in {"sla": "could not be fetched", "dense": "density 0.01 is out of reach"}.items():
        with pytest.raises(InputError, match=cause):
            planned(model=saved("wan"), transformer=f"hf://a/b/{name}.safetensors", density=0.01)


def test_a_folder_of_bin_files_is_refused_rather_than_run_without_the_weights(fastwan, tmp_path):
    weights = Path(shutil.copytree(fastwan, tmp_path / "model"), WEIGHTS)
    torch.save(trained.as_fastwan(tiny.wan_transformer()), weights.with_suffix(".bin"))
    weights.unlink()
    with pytest.raises(InputError, match=r"trained with VSA .* \.bin files"):
        radial_attn.load_trained(tmp_path / "model")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_what_cannot_run_is_refused_by_name_before_loading(cli, fastwan, turbo, saved, media):
    whole, layer = torch.load(turbo), "blocks.0.self_attn.q"
    quantised = {f"{layer}.int8_weight": whole[f"{layer}.weight"].char(), f"{layer}.scale": torch.ones(1, 1)}
    torch.save({name: t for name, t in whole.items() if name != f"{layer}.weight"} | quantised, "quant.pth")
    torch.save({name: t for name, t in whole.items() if "1.self_attn.attn_op" not in name}, "part.pth")
    torch.save({**whole, "extra": Payload()}, "code.pth")
    torch.save([1], "list.pth")
    Path("cut.pth").write_bytes(turbo.read_bytes()[:999])
    torch.save({name: tensor.to("meta") for name, tensor in whole.items()}, "meta.pth")
    torch.save(whole, "old.pth", _use_new_zipfile_serialization=False)
    rezipped(turbo, "index.pth", lambda name, content: content[:-1] if name.endswith(".pkl") else content)
    for flags, cause in {
        "--transformer quant.pth": "give the file without -quant",
        "--transformer part.pth": "lacks 2 of the model's weights, such as blocks.1.attn1.proj_l",
        "--transformer code.pth": "could run code",
        "--transformer list.pth": "no dict of named tensors",
        "--transformer cut.pth": "check that its download is whole",
        "--transformer index.pth": "it is damaged",
        "--transformer old.pth": "since torch 1.6",
        "--transformer meta.pth": "has no values",
        f"--transformer {fastwan / WEIGHTS}": "does not say whether it was distilled",
        "--pattern vsa": "has no to_gate_compress",
    }.items():
        cli("generate", SMALL, "--model", saved("wan"), flags).assert_refused(cause)
    for flags, cause in {
        "--steps 50": "takes 3 steps",
        "--flow-shift 3": "leave out --flow-shift",
        "--pattern dense": "trained with VSA",
        "--dense-steps 1": "trained with VSA",
        "--decay-factor 0.5": "decay_factor does not apply",
        "--choices": "leave it out",
        "--video clip.mp4": "from text or an image",
    }.items():
        cli("generate", SMALL, "--model", fastwan, flags).assert_refused(cause)
    cli("compare", SMALL, "--model", fastwan).assert_refused("does not imitate it")
    for model in ("wan2.1-1.3b --pattern vsa", "FastVideo/FastWan2.1-T2V-1.3B-Diffusers", fastwan):
        cli("estimate --model", model).assert_refused("VSA")
    with pytest.raises(InputError, match="no weights of VSA or SLA"):
        radial_attn.load_trained(saved("wan"))
    assert not Path("ran").exists()


@pytest.mark.parametrize(("method", "offload"), [("vsa", "group"), ("sla", "sequential")])
def test_offloading_moves_the_trained_layers_too(cli, sources, device, method, offload):
    files = [word for name, path in sources[method].items() for word in (f"--{name}", path)]
    result = cli("generate", SMALL, files, f"--device {device} --offload {offload}")
    assert result.frames.std() > 0 and f"({method})" in result.out

"""A video is encoded while it is decoded: the same frames and the same file, and nothing left of a failure."""

import signal
import subprocess
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d
from PIL import Image

from radial_attn import RadialError, generate
from radial_attn.generation import api as generation
from radial_attn.generation.run.decoding import taking_frames, to_bytes
from radial_attn.io.video_writer import write_video
from tests import tiny

SIZE = {"height": 32, "width": 48, "frames": 9, "steps": 1, "pattern": "dense", "device": "cpu"}
LATENT_CONCAT = {"image_condition_type": "latent_concat", "in_channels": 9, "guidance_embeds": False}


@pytest.fixture(autouse=True)
def old_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.mp4").write_bytes(b"precious")


@pytest.fixture
def before_last_frames(monkeypatch):
    """Calls a function before the decoder's third call, which is its last at `SIZE`."""

    def install(function):
        forward, calls = WanDecoder3d.forward, []

        def counted(*args, **kwargs):
            calls.append(None)
            if len(calls) == 3:
                function()
            return forward(*args, **kwargs)

        monkeypatch.setattr(WanDecoder3d, "forward", counted)

    return install


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vae", [{}, {"patch_size": 2, "in_channels": 12, "out_channels": 12}], ids=["2.1", "2.2"])
def test_the_frames_are_those_that_diffusers_returns(vae, dtype, device):
    pipe = tiny.wan().to(device)
    pipe.vae = diffusers.AutoencoderKLWan.from_config(pipe.vae.config, **vae).to(device, dtype)
    pipe.vae.decoder.conv_out.weight.data *= 8  # so that some pixels are clamped

    def video(kind):
        size = {"height": 32, "width": 48, "num_frames": 9, "num_inference_steps": 1, "guidance_scale": 1}
        return pipe("cat", **size, generator=torch.Generator().manual_seed(0), output_type=kind).frames[0]

    expected, pieces = (video("np") * 255).round().astype(np.uint8), []
    with taking_frames(pipe, dtype, pieces.append):
        assert len(video("pt")) == 0
    assert [len(piece) for piece in pieces] == [1, 4, 4] and len(np.unique(expected)) > 50
    assert np.array_equal(np.concatenate(pieces), expected)
    assert np.array_equal(to_bytes(video("pt"), dtype), expected)


@pytest.mark.parametrize("suffix", [".mp4", ".gif"])
def test_the_file_is_begun_early_and_is_that_of_all_frames_at_once(suffix, before_last_frames):
    drafts = []
    before_last_frames(lambda: drafts.extend(Path().glob(f".draft-*{suffix}")))
    video = generate(output=f"a{suffix}", **SIZE)
    write_video(video.frames, whole := Path(f"whole{suffix}"), video.fps)
    assert len(drafts) == 1 and len(video.frames) == 9 and video.path.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(
    ("frames", "is_tiled", "lengths"),
    [(9, True, [9]), (25, False, [13, 12]), (29, True, [13, 12, 4]), (33, False, [13, 12, 8])],
)
def test_hunyuans_frames_are_those_that_diffusers_blends(frames, is_tiled, lengths, device):
    pipe, pieces = tiny.hunyuan().to(device), []
    if is_tiled:
        pipe.vae.enable_tiling(32, 32, tile_sample_stride_height=24, tile_sample_stride_width=24)

    def video():
        size = {"height": 32, "width": 48, "num_frames": frames, "prompt_template": tiny.HUNYUAN_TEMPLATE}
        generator = torch.Generator().manual_seed(0)
        return pipe("cat", **size, num_inference_steps=1, generator=generator, output_type="pt").frames[0]

    expected, attributes = video(), set(vars(pipe.vae))
    with taking_frames(pipe, torch.float32, pieces.append):
        assert torch.equal(video(), expected)
    assert [len(piece) for piece in pieces] == lengths and set(vars(pipe.vae)) == attributes
    assert np.array_equal(np.concatenate(pieces), to_bytes(expected, torch.float32))


@pytest.mark.parametrize(("name", "is_streamed"), [("hunyuan", True), ("kandinsky5", True), ("hunyuan-i2v", False)])
@pytest.mark.filterwarnings("ignore:the prompt is too long")
def test_other_models_files_are_those_of_all_frames_at_once(name, is_streamed, stand_in, saved, monkeypatch):
    """The last model's pipeline drops the first frames that its VAE decodes, so its file is begun again."""
    model, more = stand_in(name) if is_streamed else saved("hunyuan_i2v", **LATENT_CONCAT), {}
    if not is_streamed:
        Image.linear_gradient("L").save("a.png")
        more = {"image": "a.png"}
    begun = []
    monkeypatch.setattr(generation, "write_video", lambda *args: begun.append(args[-1]) or write_video(*args))
    video = generate("a cat", model=str(model), output="b.mp4", **{**SIZE, "frames": 29}, **more)
    write_video(video.frames, whole := Path("whole.mp4"), video.fps)
    assert video.path.read_bytes() == whole.read_bytes() and not list(Path().glob(".draft-*"))
    assert (begun != [None]) == is_streamed


def files():
    return sorted(path.name for path in Path().iterdir())


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("fail", "ending"),
    [(lambda: throw(KeyboardInterrupt), KeyboardInterrupt), (lambda: signal.raise_signal(signal.SIGTERM), SystemExit)],
)
def test_an_interrupted_decoding_leaves_no_file_and_no_process(fail, ending, before_last_frames, monkeypatch):
    start, processes, handler = subprocess.Popen.__init__, [], signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda own, *a, **k: processes.append(own) or start(own, *a, **k))
    before_last_frames(fail)
    with pytest.raises(ending):
        generate(output="a.mp4", **SIZE)
    assert files() == ["a.mp4"] and Path("a.mp4").read_bytes() == b"precious"
    assert processes[-1].returncode == -signal.SIGKILL and signal.getsignal(signal.SIGTERM) == handler


def test_nan_in_the_last_frames_leaves_no_file(before_last_frames, monkeypatch):
    before_last_frames(lambda: monkeypatch.setattr(torch.nn.SiLU, "forward", lambda _, x: x * torch.nan))
    with pytest.raises(RadialError, match="produced NaN"):
        generate(output="a.mp4", **SIZE)
    assert files() == ["a.mp4"] and Path("a.mp4").read_bytes() == b"precious"


def test_memory_that_runs_out_midway_gives_the_tiled_video(before_last_frames):
    before_last_frames(lambda: throw(torch.OutOfMemoryError))
    with pytest.warns(UserWarning, match="tried again in tiles"):
        video = generate(output="a.mp4", **{**SIZE, "width": 272})
    tiled = generate(output="tiled.mp4", **{**SIZE, "width": 272}, tile_vae=True)
    assert video.path.read_bytes() == tiled.path.read_bytes() and files() == ["a.mp4", "tiled.mp4"]


@pytest.mark.parametrize("encoder", ["false", "missing"])
def test_an_encoder_that_fails_at_once_loses_no_frame(encoder, monkeypatch):
    expected, load = generate(output="b.mp4", **SIZE).frames, generation.load_pipeline
    breaks = lambda job: monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", encoder) or load(job)  # noqa: E731
    monkeypatch.setattr(generation, "load_pipeline", breaks)
    with pytest.raises(RadialError, match="frames are safe"):
        generate(output="a.mp4", **SIZE)
    (rescued,) = Path().glob("*.npy")
    assert np.array_equal(np.load(rescued), expected)
    assert Path("a.mp4").read_bytes() == b"precious" and len(files()) == 3
